"""Strides and row-major positions of indices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from twinfer.kernels.ir.expr import INDEX_ALGEBRA, Expr
from twinfer.kernels.ir.polynomials import Terms, accumulate, cancel, multiply, terms

from_terms = INDEX_ALGEBRA.from_terms
weighted_sum = INDEX_ALGEBRA.weighted_sum


def product(factors: Iterable[Expr]) -> Expr:
    return INDEX_ALGEBRA.product(factors)


def linear(e: Expr, counter: Expr) -> tuple[Expr, Expr] | None:
    """Return the stride and the rest in e = stride * counter + rest, if neither depends on the counter."""
    stride: Terms[Expr] = {}
    rest: Terms[Expr] = {}
    for atoms, c in terms(e).items():
        others = cancel(atoms, (counter,))
        if any(counter in atom.free for atom in (atoms if others is None else others)):
            return None
        if others is None:
            rest[atoms] = c
        else:
            stride[others] = c
    return from_terms(stride), from_terms(rest)


def is_multiple(e: Expr, factor: int) -> bool:
    return all(c % factor == 0 for c in terms(e).values())


def flatten(index: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """Return the row-major position of an index."""
    parts: Terms[Expr] = {}
    for position, extent in zip(index, extents, strict=True):
        parts = accumulate(multiply(parts, terms(extent)), terms(position))
    return from_terms(INDEX_ALGEBRA.recombine({atoms: c for atoms, c in parts.items() if c}))


def unflatten(position: Expr, extents: Sequence[Expr]) -> tuple[Expr, ...]:
    """Return the index at a row-major position, which must be inside the extents."""
    index = []
    for extent in reversed(extents[1:]):
        index.append(INDEX_ALGEBRA.mod(position, extent))
        position = INDEX_ALGEBRA.floordiv(position, extent)
    return (position, *reversed(index)) if extents else ()
