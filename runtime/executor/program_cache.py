"""Keeps the lowered programs of a large partition on disk, so that a restart traces nothing.

An entry is keyed by the partition's structure and by the code that lowers it. It holds no weights: it names them by
position, with a digest of those whose values the trace depended on, such as axes and shapes.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from twinfer.kernels import cache as disk
from twinfer.runtime.boundary import Constant
from twinfer.runtime.codegen.program import LoweredProgram
from twinfer.runtime.executor.partitioning import ExecutionOrder, Partition

_FEWEST_LAYERS = 100
"""A smaller partition is traced about as quickly as it is loaded."""
_MOST_PROGRAMS = 8
_KIND: disk.Kind = "programs"


class _Entry(NamedTuple):
    consulted: list[int]
    """The trace read the values of the constants at these positions."""
    digest: bytes
    program: bytes


class ProgramCache:
    def __init__(self, partition: Partition, order: ExecutionOrder, settings: object) -> None:
        """`settings` is whatever else decides how a partition is lowered."""
        producers = (value.node.op for node in partition.nodes for value in node.inputs)
        self._constants = list(dict.fromkeys(op for op in producers if isinstance(op, Constant)))
        self._positions = {constant: n for n, constant in enumerate(self._constants)}
        # The code of a plug-in's op is not part of the key.
        is_ours = all(type(node.op).__module__.startswith("twinfer.") for node in partition.nodes)
        is_worthwhile = is_ours and len(partition.nodes) >= _FEWEST_LAYERS
        self._key = disk.key(_COMPILER, settings, self._describe(partition, order)) if is_worthwhile else None

    def load(self) -> list[LoweredProgram]:
        """Return the programs that hold for these constants, the oldest first."""
        entries = (entry for entry in self._read_entries() if entry.digest == self._digest(entry.consulted))
        return [_Unpickler(entry.program, self._constants).load() for entry in entries]

    def store(self, program: LoweredProgram, consulted: Iterable[Constant]) -> None:
        if self._key is None:
            return
        positions, file = sorted(self._positions[constant] for constant in consulted), io.BytesIO()
        with contextlib.suppress(RecursionError):  # an expression may be deeper than pickle can follow
            _Pickler(file, self._positions).dump(program)
            entries = [*self._read_entries(), _Entry(positions, self._digest(positions), file.getvalue())]
            disk.keep(_KIND, self._key, pickle.dumps(entries[-_MOST_PROGRAMS:]))

    def _read_entries(self) -> list[_Entry]:
        stored = self._key and disk.fetch(_KIND, self._key)
        return pickle.loads(stored) if stored else []  # the folder holds machine code, so it is trusted already

    def _digest(self, positions: Sequence[int]) -> bytes:
        digest = hashlib.sha256()
        for n in positions:
            digest.update(self._constants[n].data.tobytes())
        return digest.digest()

    def _describe(self, partition: Partition, order: ExecutionOrder) -> object:
        numbers = {value: n for n, value in enumerate(partition.inputs)}
        layers = []
        for node in partition.nodes:
            operands = [numbers[x] if x in numbers else -1 - self._positions[x.node.op] for x in node.inputs]  # type: ignore[index]
            numbers.update((value, n) for n, value in enumerate(node.outputs, len(numbers)))
            layers.append((node.name, type(node.op).__module__, node.op, operands))
        results = order.find_results(partition.start, partition.start + len(partition.nodes))
        # The declared shapes decide which sizes are compiled in. A program checks those itself before it is reused.
        declared = [value.node.op for value in order.inputs]
        types = [value.dtype for value in partition.inputs]
        return layers, self._constants, [numbers[value] for value in results], declared, types


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, positions: dict[Constant, int]) -> None:
        super().__init__(file)
        self._positions = positions

    def persistent_id(self, thing: Any) -> int | None:
        return self._positions.get(thing) if type(thing) is Constant else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, constants: Sequence[Constant]) -> None:
        super().__init__(io.BytesIO(content))
        self._constants = constants

    def persistent_load(self, position: int) -> Constant:
        return self._constants[position]


def _digest_compiler() -> str:
    folders = Path(__file__).parents[1], Path(disk.__file__).parent
    return disk.key(*(path.read_text("utf-8") for folder in folders for path in sorted(folder.rglob("*.py"))))


_COMPILER = _digest_compiler()
"""It is taken on import, so that it describes the code that is running."""
