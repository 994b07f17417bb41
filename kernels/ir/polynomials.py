"""Simplifies index arithmetic as polynomials, so that views cancel out and strides can be read off.

A POLY has monomials as args, and (constant, *coefficients) as value. A monomial is an atom, or the
PRODUCT of several. An atom is any other INDEX expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Generic, TypeVar

from twinfer.kernels.ir.nodes import ExprNode
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.scalars import BOOL, INDEX

E = TypeVar("E", bound=ExprNode)

Terms = dict[tuple[E, ...], int]
"""Terms map the atoms of each monomial to its coefficient. The constant is under ()."""

_order = attrgetter("order")
# These are tested for every term, and looking a member up on its enum costs more than the test.
_POLY, _PRODUCT, _MOD = Opcode.POLY, Opcode.PRODUCT, Opcode.MOD
_DIVISIONS = (Opcode.FLOORDIV, Opcode.MOD)


def terms(e: E) -> Terms[E]:
    """Return a new dictionary of the terms that add up to an index."""
    if e.op is _POLY:
        found = {(m.args if m.op is _PRODUCT else (m,)): c for m, c in zip(e.args, e.value[1:], strict=True)}
        if e.value[0]:
            found[()] = e.value[0]
        return found
    if e.is_const:
        return {(): e.value} if e.value else {}
    return {e.args if e.op is _PRODUCT else (e,): 1}


def accumulate(into: Terms[E], parts: Terms[E], scale: int = 1) -> Terms[E]:
    """Add a multiple of some terms to others in place, and return the sum."""
    for atoms, c in parts.items():
        into[atoms] = into.get(atoms, 0) + c * scale
    return into


def multiply(a: Terms[E], b: Terms[E]) -> Terms[E]:
    result: Terms[E] = {}
    for left, c in a.items():
        for right, d in b.items():
            atoms = tuple(sorted(left + right, key=_order)) if left and right else left or right
            result[atoms] = result.get(atoms, 0) + c * d
    return result


def cancel(atoms: tuple[E, ...], factors: tuple[E, ...]) -> tuple[E, ...] | None:
    """Divide a monomial by some atoms. Return None if it lacks any of them."""
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _count_divisions(parts: Terms[E]) -> int:
    return len({atom for atoms, c in parts.items() if c for atom in atoms if atom.op in _DIVISIONS})


class IndexAlgebra(Generic[E]):
    """The algebra does arithmetic on indices, and builds its results with the constructors that it is given."""

    def __init__(self, node: Callable[..., E], const: Callable[..., E]) -> None:
        self._node, self._const = node, const
        self._zero, self._one = const(0), const(1)

    def from_terms(self, parts: Terms[E]) -> E:
        constant = parts.get((), 0)
        pairs = [(self._monomial(atoms), c) for atoms, c in parts.items() if c and atoms]
        if not pairs:
            return self._const(constant)
        if len(pairs) == 1 and pairs[0][1] == 1 and not constant:
            return pairs[0][0]
        pairs.sort(key=lambda pair: pair[0].order)
        low: float = constant
        high: float = constant
        for monomial, c in pairs:
            low += c * (monomial.low if c > 0 else monomial.high)
            high += c * (monomial.high if c > 0 else monomial.low)
        return self._node(_POLY, INDEX, tuple([m for m, _ in pairs]), (constant, *[c for _, c in pairs]), low, high)

    def weighted_sum(self, constant: int, pairs: Iterable[tuple[E, int]]) -> E:
        parts: Terms[E] = {(): constant}
        for e, c in pairs:
            accumulate(parts, terms(e), c)
        return self.from_terms(self.recombine(parts))

    def add(self, a: E, b: E) -> E:
        return a if b is self._zero else b if a is self._zero else self.weighted_sum(0, ((a, 1), (b, 1)))

    def sub(self, a: E, b: E) -> E:
        return a if b is self._zero else self.weighted_sum(0, ((a, 1), (b, -1)))

    def mul(self, a: E, b: E) -> E:
        return a if b is self._one else b if a is self._one else self.from_terms(multiply(terms(a), terms(b)))

    def product(self, factors: Iterable[E]) -> E:
        parts: Terms[E] = {(): 1}
        for factor in factors:
            parts = multiply(parts, terms(factor))
        return self.from_terms(parts)

    def floordiv(self, x: E, d: E) -> E:
        """Divide, rounding down. A divisor that is not a literal must be positive."""
        const, zero = self._const, self._zero
        if d.is_const and d.value <= 1:
            return x if d is self._one else zero if d is zero else self.floordiv(self.sub(zero, x), const(-d.value))
        quotient, x = self._divide(x, d)
        if x is zero or (x.low >= 0 and self._is_less(x, d)):
            return quotient
        if not d.is_const:
            bounds = (0, x.high) if x.low >= 0 else ()
            return self.add(quotient, self._node(Opcode.FLOORDIV, INDEX, (x, d), None, *bounds))
        if split := self._split_common_factor(x, d.value):
            factor, coarse, _ = split
            return self.add(quotient, self.floordiv(coarse, const(d.value // factor)))
        shift = terms(x).get((), 0)
        inner = self.sub(x, const(shift))
        if inner.op is Opcode.FLOORDIV and (first := inner.args[1]).is_const:
            dividend = self.add(inner.args[0], const(shift * first.value))
            return self.add(quotient, self.floordiv(dividend, const(first.value * d.value)))
        low, high = (bound if math.isinf(bound) else bound // d.value for bound in (x.low, x.high))
        rest = const(low) if low == high else self._node(Opcode.FLOORDIV, INDEX, (x, d), None, low, high)
        return self.add(quotient, rest)

    def mod(self, x: E, d: E) -> E:
        """Return what `floordiv` leaves over."""
        if d.is_const and d.value <= 1:
            return self._zero if d.value >= 0 else self.sub(x, self.mul(self.floordiv(x, d), d))
        _, x = self._divide(x, d)
        if x is self._zero or (x.low >= 0 and self._is_less(x, d)):
            return x
        if d.is_const:
            if split := self._split_common_factor(x, d.value):
                factor, coarse, fine = split
                return self.add(self.mul(self.mod(coarse, self._const(d.value // factor)), self._const(factor)), fine)
            if x.op is _MOD and x.args[1].is_const and x.args[1].value % d.value == 0:
                return self.mod(x.args[0], d)
        return self._node(_MOD, INDEX, (x, d), None, 0, max(d.high - 1, 0))

    def less(self, a: E, b: E) -> E:
        gap = self.sub(a, b)
        if self._is_negative(gap):
            return self._const(True, BOOL)
        if self._is_negative(self.sub(self._const(-1), gap)):
            return self._const(False, BOOL)
        return self._node(Opcode.LT, BOOL, (a, b))

    def less_or_equal(self, a: E, b: E) -> E:
        return self.less(a, self.add(b, self._one))

    def equal(self, a: E, b: E) -> E:
        gap = self.sub(a, b)
        if gap is self._zero:
            return self._const(True, BOOL)
        if gap.low > 0 or gap.high < 0:
            return self._const(False, BOOL)
        return self._node(Opcode.EQ, BOOL, (a, b) if a.order < b.order else (b, a))

    def extremum(self, op: Opcode, a: E, b: E) -> E:
        """Return the MIN or the MAX of two indices."""
        for small, large in ((a, b), (b, a)):
            if self._is_negative(self.sub(self.sub(small, large), self._one)):
                return small if op is Opcode.MIN else large
        pick = min if op is Opcode.MIN else max
        args = (a, b) if a.order < b.order else (b, a)
        return self._node(op, INDEX, args, None, pick(a.low, b.low), pick(a.high, b.high))

    def recombine(self, parts: Terms[E]) -> Terms[E]:
        """Turn (x // d) * d + x % d back into x, wherever that leaves fewer divisions."""
        for remainder in dict.fromkeys(atom for atoms in parts for atom in atoms if atom.op is _MOD):
            x, d = remainder.args
            expansion = accumulate(terms(x), multiply(terms(self.floordiv(x, d)), terms(d)), -1)
            trial: Terms[E] = {}
            for atoms, c in parts.items():
                rest = cancel(atoms, (remainder,))
                accumulate(trial, {atoms: c} if rest is None else multiply({rest: c}, expansion))
            if _count_divisions(trial) < _count_divisions(parts):
                return self.recombine({atoms: c for atoms, c in trial.items() if c})
        return parts

    def _monomial(self, atoms: tuple[E, ...]) -> E:
        if len(atoms) == 1:
            return atoms[0]
        if any(atom.low < 0 for atom in atoms):
            return self._node(_PRODUCT, INDEX, atoms)
        high = math.inf if any(atom.high == math.inf for atom in atoms) else math.prod(atom.high for atom in atoms)
        return self._node(_PRODUCT, INDEX, atoms, None, math.prod(atom.low for atom in atoms), high)

    def _divide(self, x: E, d: E) -> tuple[E, E]:
        """Return some q and r with x = q * d + r, moving as many terms as possible into q."""
        divisor, rest = terms(d), terms(x)
        if d.is_const:
            quotient = {atoms: c // d.value for atoms, c in rest.items() if not atoms or c % d.value == 0}
            return self.from_terms(quotient), self.from_terms(accumulate(rest, quotient, -d.value))
        lead = max(divisor, key=len)
        quotient = {}
        for atoms in sorted(rest, key=len, reverse=True):
            factor = cancel(atoms, lead)
            if factor is not None and rest[atoms] and rest[atoms] % divisor[lead] == 0:
                quotient[factor] = rest[atoms] // divisor[lead]
                accumulate(rest, multiply({factor: quotient[factor]}, divisor), -1)
        if sum(map(bool, rest.values())) >= len(terms(x)):
            return self._zero, x
        return self.from_terms(quotient), self.from_terms(rest)

    def _split_common_factor(self, x: E, d: int) -> tuple[int, E, E] | None:
        """Write x as factor * coarse + fine, where the factor divides d and 0 <= fine < factor."""
        factors = {math.gcd(c, d) for atoms, c in terms(x).items() if atoms} - {1, d}
        for factor in sorted(factors, reverse=True):
            coarse, fine = self._divide(x, self._const(factor))
            if fine.low >= 0 and fine.high < factor:
                return factor, coarse, fine
        return None

    def _bound_atom(self, atom: E) -> E:
        """Return an upper bound of an atom, in terms of sizes where it has one."""
        if atom.op is Opcode.VAR and atom.args:
            return self.sub(atom.extent, self._one)
        if atom.op is _MOD and atom.free:
            return self.sub(atom.args[1], self._one)
        if atom.op is Opcode.FLOORDIV and atom.free and atom.args[1].is_closed:
            exact, rest = self._divide(self.add(self._bound_above(atom.args[0]), self._one), atom.args[1])
            return self.sub(exact, self._one) if rest is self._zero else atom
        return atom

    def _bound_above(self, e: E) -> E:
        parts: Terms[E] = {}
        for atoms, c in terms(e).items():
            if any(atom.free for atom in atoms) and all(atom.low >= 0 for atom in atoms):
                if c > 0:
                    accumulate(parts, terms(self.product(map(self._bound_atom, atoms))), c)
            else:
                accumulate(parts, {atoms: c})
        return self.from_terms(parts)

    def _is_negative(self, e: E) -> bool:
        return e.high < 0 or (e.low < 0 and bool(e.free) and bool(e.holds) and self._bound_above(e).high < 0)

    def _is_less(self, a: E, b: E) -> bool:
        return a.high < b.low or (not b.is_const and self._is_negative(self.sub(a, b)))
