"""Arranges a kernel's axes into the loops that either back end runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import DOT, LOOP, ONE, Expr, bound_by, node, var
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, accesses, substituter, walk


@dataclass(frozen=True)
class Nest:
    """A nest divides its kernel's axes into `rows` and then `inner`. One of the two may be empty."""

    kernel: Kernel
    rows: tuple[Expr, ...]
    """The reductions depend on these axes."""
    inner: tuple[Expr, ...]
    """The reductions' results are reused along these axes, as in softmax. With no reductions, all axes are inner."""
    reductions: tuple[Expr, ...]
    """These outermost reduces depend on `rows` alone. One may hold others, found with `find_hoistable`."""


def loop_nest(kernel: Kernel) -> Nest:
    """Arrange a kernel's loops. Dots become reduces, and counters that run on from one another are merged."""
    kernel = _merge_reduce_counters(expand_dots(kernel))
    if not kernel.axes:
        kernel = replace(kernel, axes=(kernel.fresh_counter(ONE),))
    rows = _row_axes(kernel)
    ordered = replace(kernel, axes=(*rows, *(axis for axis in kernel.axes if axis not in rows)))
    for position in reversed(range(1, len(ordered.axes))):
        if position != len(rows):
            trial, _ = ordered.merge_axes(ordered.axes[position - 1 : position + 1])
            if _count_divisions(trial.roots) <= _count_divisions(ordered.roots):
                ordered = trial
    rows = _row_axes(ordered)
    return Nest(ordered, rows, tuple(axis for axis in ordered.axes if axis not in rows), _reductions(ordered))


def expand_dots(kernel: Kernel) -> Kernel:
    return kernel.map_roots(Rewriter(rule=_as_reduce, enter=lambda e: e.holds & DOT))


def find_hoistable(roots: Iterable[Expr], bound: Collection[Expr]) -> list[Expr]:
    """Return the loops in these expressions that need no counter or carry but the bound ones, innermost first."""
    found: dict[Expr, None] = {}

    def visit(e: Expr) -> None:
        for loop in _find_outermost(e.args):
            if loop not in found:
                visit(loop)
                found[loop] = None

    for outer in _find_outermost(roots):
        visit(outer)
        found[outer] = None
    return [loop for loop in found if loop.free <= set(bound)]


def is_contiguous(body: Expr, counter: Expr) -> bool:
    """Tell whether some load moves with the counter, and all that do take neighbouring elements."""
    strides = [indices.linear(e.args[0], counter) for e in accesses(body) if counter in e.args[0].free]
    return bool(strides) and all(stride is not None and stride[0] is ONE for stride in strides)


def _find_outermost(roots: Iterable[Expr]) -> list[Expr]:
    found: list[Expr] = []

    def enter(e: Expr) -> bool:
        if bound_by(e) and e not in found:
            found.append(e)
        return bool(e.holds & LOOP) and not bound_by(e)

    for _ in walk(roots, enter):
        pass
    return found


def _reductions(kernel: Kernel) -> tuple[Expr, ...]:
    return () if kernel.serial else tuple(e for e in _find_outermost(kernel.roots) if e.op is Opcode.REDUCE)


def _row_axes(kernel: Kernel) -> tuple[Expr, ...]:
    return tuple(axis for axis in kernel.axes if any(axis in e.free for e in _reductions(kernel)))


def _as_reduce(e: Expr) -> Expr:
    return (
        node(Opcode.REDUCE, e.type, (fn.combine("prod", *e.args[:2]), *e.args[2:]), "sum") if e.op is Opcode.DOT else e
    )


def _merge_reduce_counters(kernel: Kernel) -> Kernel:
    next_number = kernel.fresh_counter(ONE).value

    def merge(e: Expr) -> Expr:
        nonlocal next_number
        while e.op is Opcode.REDUCE and len(e.args) > 2:
            body, *outer, first, second = e.args
            extents = [first.extent, second.extent]
            joint = var(next_number, indices.product(extents))
            trial = substituter(dict(zip((first, second), indices.unflatten(joint, extents), strict=True)))(body)
            if _count_divisions([trial]) > _count_divisions([body]):
                break
            next_number += 1
            e = node(Opcode.REDUCE, e.type, (trial, *outer, joint), e.value)
        return e

    return kernel.map_roots(Rewriter(rule=merge, enter=lambda e: e.holds & LOOP))


def _count_divisions(roots: Iterable[Expr]) -> int:
    return sum(e.op in (Opcode.FLOORDIV, Opcode.MOD) for e in walk(roots, lambda e: e.free))
