"""Takes the tests for padding out of a convolution's pixels, where they are not needed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices, polynomials
from twinfer.kernels.ir.expr import FALSE, INDEX, MEMORY, TRUE, Expr
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, walk

_Terms = frozenset[tuple[tuple[Expr, ...], int]]


class Assumptions:
    """They take as true every comparison in some expressions that depends on one counter alone."""

    def __init__(self, roots: Iterable[Expr], counter: Expr) -> None:
        self._gaps: dict[_Terms, int] = {}
        for test in filter(_compares_indices, walk(roots)):
            if test.free == {counter} and not test.holds & MEMORY:
                terms, gap = _split_gap(test)
                self._gaps[terms] = max(gap, self._gaps.get(terms, gap))
        self.condition = fn.every(indices.from_terms(dict(terms)) + gap < 0 for terms, gap in self._gaps.items())
        self.simplify = Rewriter(rule=self._decide, enter=lambda e: counter in e.free)
        """This replaces the comparisons that follow from the condition."""

    def _decide(self, e: Expr) -> Expr:
        if not _compares_indices(e):
            return e
        terms, gap = _split_gap(e)
        return TRUE if gap <= self._gaps.get(terms, -math.inf) else e


def drop_padding_choice(pixel: Expr) -> Expr:
    """Return the pixel with no select around it, if its masked loads give the padding's zero by themselves."""
    if pixel.op is not Opcode.SELECT:
        return pixel
    inside, value, padding = pixel.args
    return value if Rewriter({inside: FALSE})(value) is padding else pixel


def _compares_indices(e: Expr) -> bool:
    return e.op is Opcode.LT and e.args[0].type is INDEX


def _split_gap(test: Expr) -> tuple[_Terms, int]:
    """Return the terms and the literal whose sum is negative just when the comparison holds."""
    terms = polynomials.terms(test.args[0] - test.args[1])
    gap = terms.pop((), 0)
    return frozenset(terms.items()), gap
