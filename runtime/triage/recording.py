"""The reference's value of every layer in each call, of which little is in memory at any time.

Activations go to a temporary file. Weights, and large values that are only other values moved about, such as a cache
with one more token, are computed again when they are asked for.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.boundary import Constant, Parameter, parameter
from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import ReferenceDevice, ReferenceMachine
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.control.state import ReadValue
from twinfer.runtime.passes.pipeline import Capabilities, run_passes
from twinfer.runtime.traits import Trait

IN_MEMORY = 64 << 20
"""A recording of fewer bytes than this never reaches the disk."""

_WORTH_RECOMPUTING = 1 << 14
"""A moved value of more elements than this is not stored."""


def find_fixed(graph: Graph) -> set[Node]:
    """Return the constants, and the layers that depend on nothing else."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        if node.op.foldable and not isinstance(node.op, Parameter) and all(v.node in fixed for v in node.inputs):
            fixed.add(node)
    return fixed


class _Spool:
    """A spool keeps arrays in a file that has no name, and that goes with the last call that uses it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY, prefix="twinfer-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, array: np.ndarray) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(array, self._file, pickle.HIGHEST_PROTOCOL)
        return offset

    def read(self, offset: int) -> np.ndarray:
        self._file.seek(offset)
        return pickle.load(self._file)


class RecordedCall:
    """Indexing it by any value of the graph gives what that was in the call."""

    def __init__(self, spool: _Spool, offsets: dict[Value, int], order: dict[Node, int]) -> None:
        self._spool, self._offsets, self._order = spool, offsets, order

    def __getitem__(self, value: Value) -> np.ndarray:
        if value in self._offsets:
            return self._spool.read(self._offsets[value])
        return value.node.op.reference() if isinstance(value.node.op, Constant) else self._recompute(value)

    def _recompute(self, wanted: Value) -> np.ndarray:
        layers, fed, pending = set[Node](), dict[Value, np.ndarray](), [wanted]
        while pending:
            if (value := pending.pop()) in self._offsets:
                fed[value] = self[value]
            elif value.node not in layers:
                layers.add(value.node)
                pending += value.node.inputs
        made = {value: parameter(value.node.name, value.dtype, array.shape) for value, array in fed.items()}
        ports = tuple(Port(str(n), stand_in) for n, stand_in in enumerate(made.values()))
        for node in sorted(layers, key=self._order.__getitem__):
            rebuilt = replace(node, inputs=tuple(made[value] for value in node.inputs))
            made.update(zip(node.outputs, rebuilt.outputs, strict=True))
        graph = Graph(ports, (Port("y", made[wanted]),))
        return ReferenceDevice().compile(graph).run(list(fed.values())).outputs[0]


def record_calls(
    graph: Graph, calls: Sequence[Sequence[np.ndarray]], fixed: Container[Node], deadline: float | None
) -> list[RecordedCall]:
    """Make the calls on the reference, with one state. `fixed` is what `find_fixed` gives."""
    values = [value for node in graph.nodes if node not in fixed for value in node.outputs]
    exposed = replace(graph, outputs=tuple(Port(str(n), value) for n, value in enumerate(values)))
    lowered, originals = run_passes(exposed, Capabilities(), None), defaultdict[Value, list[Value]](list)
    for port, value in zip(lowered.outputs, values, strict=True):
        originals[port.value].append(value)
    spool, state, order, recorded = _Spool(), State(), {node: n for n, node in enumerate(graph.nodes)}, []
    for inputs in calls:
        machine, offsets = ReferenceMachine(state, deadline), dict[Value, int]()
        for computed, held in machine.walk(lowered, machine.inputs_of(lowered, inputs)):
            for value in originals.get(computed, ()):
                if np.prod(held.shape) <= _WORTH_RECOMPUTING or not _only_moves(value.node):
                    offsets[value] = spool.add(held.array())
        recorded.append(RecordedCall(spool, offsets, order))
    return recorded


def _only_moves(node: Node) -> bool:
    return Trait.MOVES_DATA in node.op.traits and not isinstance(node.op, ReadValue)
