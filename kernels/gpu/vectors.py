"""Finds loads or stores of neighbouring elements that one aligned vector access can serve."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import Expr, Scalar
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.ir.opcodes import Opcode

_WIDEST_BYTES = 16


class Access(NamedTuple):
    buffer: Buffer
    offset: Expr
    mask: Expr


def find_runs(accesses: Sequence[Access]) -> Iterator[list[int]]:
    """Yield each position in the list once, in groups whose offsets run on from a multiple of the group's size."""
    families: dict[tuple[Buffer, Expr, Expr], dict[int, int]] = defaultdict(dict)
    for position, (buffer, offset, mask) in enumerate(accesses):
        terms = polynomials.terms(offset)
        shift = terms.pop((), 0)
        if families[buffer, indices.from_terms(terms), mask].setdefault(shift, position) != position:
            yield [position]
    for (buffer, base, _), members in families.items():
        while members:
            first = min(members)
            count = _longest_run(buffer.type, base + first, [shift - first for shift in members])
            yield [members.pop(first + step) for step in range(count)]


def choose_width(extent: Expr, most: int) -> int:
    """Return how many neighbouring elements a work item can take at once, up to a power of two."""
    while not indices.is_multiple(extent, most):
        most //= 2
    return most


def is_whole_vector(elements: Sequence[Expr]) -> bool:
    """Tell whether these are the loads, in order, of one aligned vector of the widest kind."""
    if any(e.op is not Opcode.LOAD or e.value.nibbles for e in elements):
        return False
    runs = find_runs([Access(e.value, *e.args[:2]) for e in elements])
    return list(runs) == [list(range(_WIDEST_BYTES // elements[0].type.numpy.itemsize))]


def _longest_run(scalar: Scalar, start: Expr, steps: Sequence[int]) -> int:
    size = scalar.numpy.itemsize
    count = _WIDEST_BYTES // size
    while count > 1 and count * size >= 4:
        if indices.is_multiple(start, count) and set(range(count)) <= set(steps):
            return count
        count //= 2
    return 1


class Vector(NamedTuple):
    """Narrow elements travel in 32-bit words, which compilers keep whole where they would split a `ushort8`."""

    scalar: Scalar
    element_name: str
    length: int

    @property
    def _per_word(self) -> int:
        return max(4 // self.scalar.numpy.itemsize, 1)

    @property
    def name(self) -> str:
        words = self.length // self._per_word
        return f"{self.element_name if self._per_word == 1 else 'uint'}{words if words > 1 else ''}"

    def element(self, vector: str, position: int) -> str:
        word, part = divmod(position, self._per_word)
        text = f"{vector}.{'xyzw'[word]}" if self.length > self._per_word else vector
        return text if self._per_word == 1 else f"({self.element_name})({text} >> {part * 32 // self._per_word})"

    def join(self, elements: Sequence[str]) -> str:
        if (step := self._per_word) > 1:
            unsigned = "ushort" if step == 2 else "uchar"
            parts = [f"(uint)({unsigned}){text} << {n % step * 32 // step}" for n, text in enumerate(elements)]
            elements = [" | ".join(parts[n : n + step]) for n in range(0, len(parts), step)]
        return f"make_{self.name}({', '.join(elements)})" if len(elements) > 1 else f"({elements[0]})"

    @property
    def zero(self) -> str:
        words = self.length // self._per_word
        return f"make_{self.name}({', '.join('0' * words)})" if words > 1 else "0"
