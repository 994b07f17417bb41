"""Finds input shapes that a model accepts, from the conditions that shape inference had to assume."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import Expr
from twinfer.kernels.ir.functions import binary
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, walk
from twinfer.runtime.analysis.shape_inference import Inferred, infer
from twinfer.runtime.analysis.signature import admits, input_shape
from twinfer.runtime.diff.roles import InputRoles
from twinfer.runtime.graph import DeclaredShape, Extent, Graph
from twinfer.runtime.shapes import Size
from twinfer.runtime.traits import Trait

Shapes = list[tuple[int, ...]]


class Start(NamedTuple):
    """An attempt begins from these sizes, and changes them until the model's conditions hold."""

    length: int
    side: int
    """An image has this height and width."""
    batch: int | None = None


_STARTS = (Start(16, 32), Start(8, 224), Start(4, 64), Start(3, 3), Start(2, 2), Start(1, 1))
_RANKS = (2, 4, 1, 3, 0, 5)
_SIZES = tuple(dict.fromkeys([*range(32, 513, 32), *range(8, 4097, 8), *range(1, 1025)]))
"""Round sizes come first: of the lengths that a strided layer maps alike, the model was made for the round one."""
_SMALLEST_MAP = 3


def candidates(graph: Graph, fixed: Mapping[int, tuple[int, ...]], only: Start | None = None) -> Iterator[Shapes]:
    """Yield shapes for all inputs, likeliest first. Those at the positions in `fixed` are kept."""
    inferred = infer(graph)
    declared = [input_shape(port) for port in graph.inputs]
    solver = _Solver(graph, inferred, declared, fixed)
    seen: list[Shapes] = []
    beams = InputRoles(graph).beams
    for start, rank in itertools.product([only] if only else _STARTS, _RANKS if None in declared else _RANKS[:1]):
        guess = _guess([(Extent(),) * rank if shape is None else shape for shape in declared], fixed, start, beams)
        for shapes in (solver.solve(guess), guess):
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _guess(
    declared: Sequence[tuple[int | Extent, ...]],
    fixed: Mapping[int, tuple[int, ...]],
    start: Start,
    beams: Collection[int],
) -> Shapes:
    length, side = start.length, start.side
    batch = start.batch or (1 if any(len(shape) > 2 for shape in declared) else min(2, length))

    def size(dim: int | Extent, axis: int, rank: int, is_beam: bool) -> int:
        if not isinstance(dim, Extent):
            return dim
        alike = (shape[axis] for shape in fixed.values() if len(shape) == rank or (axis == 0 and shape))
        is_batch = axis == 0 and (rank > 1 or is_beam)
        wanted = next(alike, batch if is_batch else side if rank == 4 and axis > 1 else length)
        return max(dim.low, wanted if dim.high is None else min(wanted, dim.high))

    return [
        fixed[n] if n in fixed else tuple(size(dim, axis, len(shape), n in beams) for axis, dim in enumerate(shape))
        for n, shape in enumerate(declared)
    ]


class _Solver:
    def __init__(
        self, graph: Graph, inferred: Inferred, declared: Sequence[DeclaredShape], fixed: Mapping[int, object]
    ) -> None:
        self._places: dict[Expr, tuple[int, int]] = {}
        self._free: dict[Expr, int | Extent] = {}
        for n, (port, bounds) in enumerate(zip(graph.inputs, declared, strict=True)):
            for axis, dim in enumerate(inferred.shape(port.value) or ()):
                if isinstance(dim, Size) and bounds:
                    self._places[dim.expr] = n, axis
                    if n not in fixed:
                        self._free[dim.expr] = bounds[axis]
        self._conditions: dict[Expr, list[Expr]] = {}
        """Each condition maps to its symbols, in the order of the inputs."""
        for condition in _conditions(graph, inferred, set(self._places)) if self._free else ():
            symbols = {e for e in walk([condition]) if e.op is Opcode.SYMBOL}
            if symbols and symbols <= self._places.keys():
                self._conditions[condition] = [symbol for symbol in self._places if symbol in symbols]

    def solve(self, shapes: Shapes) -> Shapes:
        """Change sizes to meet each condition in order, where that breaks none that has been met."""
        sizes = {symbol: shapes[n][axis] for symbol, (n, axis) in self._places.items()}
        met: list[Expr] = []
        hopeless = 0
        for condition, symbols in self._conditions.items():
            found = next((trial for trial in self._trials(sizes, symbols) if _hold([condition, *met], trial)), None)
            if found is not None:
                sizes = found
                met.append(condition)
            elif (hopeless := hopeless + 1) > 8:
                break
        mended = [list(shape) for shape in shapes]
        for symbol, (n, axis) in self._places.items():
            mended[n][axis] = sizes[symbol]
        return [tuple(shape) for shape in mended]

    def _trials(self, sizes: dict[Expr, int], symbols: Sequence[Expr]) -> Iterator[dict[Expr, int]]:
        yield sizes
        free = [symbol for symbol in symbols if symbol in self._free]
        # Sizes that are equal now are probably meant to be, as an image's sides are.
        peers = [[other for other in self._free if sizes[other] == sizes[symbol]] for symbol in reversed(free)]
        near = [[other for other in group if other in free] for group in peers]
        groups = list(dict.fromkeys(map(tuple, [*near, *peers, *([symbol] for symbol in reversed(free))])))
        for values in ([sizes[symbol] for symbol in symbols], _SIZES):
            for group, value in itertools.product(groups, values):
                if all(admits(self._free[symbol], value) for symbol in group):
                    yield sizes | dict.fromkeys(group, value)


def _conditions(graph: Graph, inferred: Inferred, inputs: set[Expr]) -> Iterator[Expr]:
    """Yield what the model needs, then what makes a better test: no chance broadcast, and no 1×1 feature map."""
    meanings: dict[Expr, Expr] = {}
    links = []
    for a, b in inferred.scope.linked:
        if b.op is Opcode.SYMBOL and b not in inputs and b not in meanings:
            meanings[b] = Rewriter(meanings)(a)
        else:
            links.append(binary(Opcode.EQ, a, b))
    roomy = [
        binary(Opcode.LE, _SMALLEST_MAP, dim.expr)
        for node in graph.nodes
        if Trait.PRODUCT in node.op.traits and hasattr(node.op, "strides")
        for dim in (inferred.shape(node.outputs[0]) or ())[2:]
        if isinstance(dim, Size)
    ]
    return map(Rewriter(meanings), [*inferred.scope.assumed, *links, *roomy])


def _hold(conditions: Sequence[Expr], sizes: Mapping[Expr, int]) -> bool:
    known = dict(sizes)
    with contextlib.suppress(ArithmeticError):
        return all(evaluate(condition, known) for condition in conditions)
    return False
