"""Index arithmetic, kept as polynomials so that views cancel out and strides can be read off.

A `poly` has monomials as args, and (constant, *coefficients) as value. A monomial is an atom, or the
`product` of several. An atom is any other INDEX expression.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from twinfer.kernels.ir.expr import BOOL, FALSE, INDEX, ONE, TRUE, ZERO, Expr, const, node

Terms = dict[tuple[Expr, ...], int]
"""Coefficients by the atoms that they multiply. The constant is under ()."""

_order = attrgetter("order")


def terms(e: Expr) -> Terms:
    if e.op == "poly":
        found = {(m.args if m.op == "product" else (m,)): c for m, c in zip(e.args, e.value[1:], strict=True)}
        if e.value[0]:
            found[()] = e.value[0]
        return found
    if e.op == "const":
        return {(): e.value} if e.value else {}
    return {e.args if e.op == "product" else (e,): 1}


def from_terms(parts: Terms) -> Expr:
    constant = parts.get((), 0)
    pairs = [(_monomial(atoms), c) for atoms, c in parts.items() if c and atoms]
    if not pairs:
        return const(constant)
    if len(pairs) == 1 and pairs[0][1] == 1 and not constant:
        return pairs[0][0]
    pairs.sort(key=lambda pair: pair[0].order)
    low: float = constant
    high: float = constant
    for monomial, c in pairs:
        low += c * (monomial.low if c > 0 else monomial.high)
        high += c * (monomial.high if c > 0 else monomial.low)
    return node("poly", INDEX, tuple([m for m, _ in pairs]), (constant, *[c for _, c in pairs]), low, high)


def _monomial(atoms: tuple[Expr, ...]) -> Expr:
    if len(atoms) == 1:
        return atoms[0]
    if any(atom.low < 0 for atom in atoms):
        return node("product", INDEX, atoms)
    high = math.inf if any(atom.high == math.inf for atom in atoms) else math.prod(atom.high for atom in atoms)
    return node("product", INDEX, atoms, None, math.prod(atom.low for atom in atoms), high)


def _accumulate(into: Terms, parts: Terms, scale: int = 1) -> Terms:
    for atoms, c in parts.items():
        into[atoms] = into.get(atoms, 0) + c * scale
    return into


def _times(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for left, c in a.items():
        for right, d in b.items():
            atoms = tuple(sorted(left + right, key=_order)) if left and right else left or right
            result[atoms] = result.get(atoms, 0) + c * d
    return result


def weighted_sum(constant: int, pairs: Iterable[tuple[Expr, int]]) -> Expr:
    parts: Terms = {(): constant}
    for e, c in pairs:
        _accumulate(parts, terms(e), c)
    return from_terms(_recombined(parts))


def add(a: Expr, b: Expr) -> Expr:
    return a if b is ZERO else b if a is ZERO else weighted_sum(0, ((a, 1), (b, 1)))


def sub(a: Expr, b: Expr) -> Expr:
    return a if b is ZERO else weighted_sum(0, ((a, 1), (b, -1)))


def mul(a: Expr, b: Expr) -> Expr:
    return a if b is ONE else b if a is ONE else from_terms(_times(terms(a), terms(b)))


def product(factors: Iterable[Expr]) -> Expr:
    parts: Terms = {(): 1}
    for factor in factors:
        parts = _times(parts, terms(factor))
    return from_terms(parts)


def _recombined(parts: Terms) -> Terms:
    """Turn (x // d) * d + x % d back into x, wherever that leaves fewer divisions."""
    for remainder in dict.fromkeys(atom for atoms in parts for atom in atoms if atom.op == "mod"):
        x, d = remainder.args
        expansion = _accumulate(terms(x), _times(terms(floordiv(x, d)), terms(d)), -1)
        trial: Terms = {}
        for atoms, c in parts.items():
            rest = _without(atoms, (remainder,))
            _accumulate(trial, {atoms: c} if rest is None else _times({rest: c}, expansion))
        if _divisions(trial) < _divisions(parts):
            return _recombined({atoms: c for atoms, c in trial.items() if c})
    return parts


def _divisions(parts: Terms) -> int:
    return len({atom for atoms, c in parts.items() if c for atom in atoms if atom.op in ("floordiv", "mod")})


def _without(atoms: tuple[Expr, ...], factors: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _divide(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """Some q and r with x = q * d + r, moving as many terms as it can into q."""
    divisor, rest = terms(d), terms(x)
    if d.is_const:
        quotient = {atoms: c // d.value for atoms, c in rest.items() if not atoms or c % d.value == 0}
        return from_terms(quotient), from_terms(_accumulate(rest, quotient, -d.value))
    lead = max(divisor, key=len)
    quotient = {}
    for atoms in sorted(rest, key=len, reverse=True):
        factor = _without(atoms, lead)
        if factor is not None and rest[atoms] and rest[atoms] % divisor[lead] == 0:
            quotient[factor] = rest[atoms] // divisor[lead]
            _accumulate(rest, _times({factor: quotient[factor]}, divisor), -1)
    if sum(map(bool, rest.values())) >= len(terms(x)):
        return ZERO, x
    return from_terms(quotient), from_terms(rest)


def _common_factor(x: Expr, d: int) -> tuple[int, Expr, Expr] | None:
    """Write x as g * coarse + fine, where g divides d and 0 <= fine < g."""
    parts = terms(x)
    for g in sorted({math.gcd(c, d) for atoms, c in parts.items() if atoms} - {1, d}, reverse=True):
        coarse, fine = _divide(x, const(g))
        if fine.low >= 0 and fine.high < g:
            return g, coarse, fine
    return None


def floordiv(x: Expr, d: Expr) -> Expr:
    """Rounds down. A divisor that is not a literal must be positive."""
    if d.is_const and d.value <= 1:
        return x if d is ONE else ZERO if d is ZERO else floordiv(sub(ZERO, x), const(-d.value))
    quotient, x = _divide(x, d)
    if x is ZERO or (x.low >= 0 and _is_less(x, d)):
        return quotient
    if not d.is_const:
        return add(quotient, node("floordiv", INDEX, (x, d), None, *((0, x.high) if x.low >= 0 else ())))
    if split := _common_factor(x, d.value):
        return add(quotient, floordiv(split[1], const(d.value // split[0])))
    shift = terms(x).get((), 0)
    inner = sub(x, const(shift))
    if inner.op == "floordiv" and (first := inner.args[1]).is_const:
        return add(quotient, floordiv(add(inner.args[0], const(shift * first.value)), const(first.value * d.value)))
    low, high = (bound if math.isinf(bound) else bound // d.value for bound in (x.low, x.high))
    return add(quotient, const(low) if low == high else node("floordiv", INDEX, (x, d), None, low, high))


def mod(x: Expr, d: Expr) -> Expr:
    """What `floordiv` leaves over."""
    if d.is_const and d.value <= 1:
        return ZERO if d.value >= 0 else sub(x, mul(floordiv(x, d), d))
    _, x = _divide(x, d)
    if x is ZERO or (x.low >= 0 and _is_less(x, d)):
        return x
    if d.is_const:
        if split := _common_factor(x, d.value):
            g, coarse, fine = split
            return add(mul(mod(coarse, const(d.value // g)), const(g)), fine)
        if x.op == "mod" and x.args[1].is_const and x.args[1].value % d.value == 0:
            return mod(x.args[0], d)
    return node("mod", INDEX, (x, d), None, 0, max(d.high - 1, 0))


def _ceiling(atom: Expr) -> Expr:
    """An upper bound, in terms of sizes where the atom has one."""
    if atom.op == "var" and atom.args:
        return sub(atom.extent, ONE)
    if atom.op == "mod" and atom.free:
        return sub(atom.args[1], ONE)
    if atom.op == "floordiv" and atom.free and atom.args[1].is_closed:
        exact, rest = _divide(add(_upper(atom.args[0]), ONE), atom.args[1])
        return sub(exact, ONE) if rest is ZERO else atom
    return atom


def _upper(e: Expr) -> Expr:
    parts: Terms = {}
    for atoms, c in terms(e).items():
        if any(atom.free for atom in atoms) and all(atom.low >= 0 for atom in atoms):
            if c > 0:
                _accumulate(parts, terms(product(map(_ceiling, atoms))), c)
        else:
            _accumulate(parts, {atoms: c})
    return from_terms(parts)


def _is_negative(e: Expr) -> bool:
    return e.high < 0 or (e.low < 0 and bool(e.free) and bool(e.holds) and _upper(e).high < 0)


def _is_less(a: Expr, b: Expr) -> bool:
    return a.high < b.low or (not b.is_const and _is_negative(sub(a, b)))


def less(a: Expr, b: Expr) -> Expr:
    gap = sub(a, b)
    if _is_negative(gap):
        return TRUE
    if _is_negative(sub(const(-1), gap)):
        return FALSE
    return node("lt", BOOL, (a, b))


def equal(a: Expr, b: Expr) -> Expr:
    gap = sub(a, b)
    if gap is ZERO:
        return TRUE
    if gap.low > 0 or gap.high < 0:
        return FALSE
    return node("eq", BOOL, (a, b) if a.order < b.order else (b, a))


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """`op` is "min" or "max"."""
    for small, large in ((a, b), (b, a)):
        if _is_negative(sub(sub(small, large), ONE)):
            return small if op == "min" else large
    pick = min if op == "min" else max
    return node(op, INDEX, (a, b) if a.order < b.order else (b, a), None, pick(a.low, b.low), pick(a.high, b.high))


def linear(e: Expr, counter: Expr) -> tuple[Expr, Expr] | None:
    """The stride and the rest in e = stride * counter + rest, if neither depends on the counter."""
    stride: Terms = {}
    rest: Terms = {}
    for atoms, c in terms(e).items():
        others = _without(atoms, (counter,))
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
    """The row-major position of an index."""
    parts: Terms = {}
    for position, extent in zip(index, extents, strict=True):
        parts = _accumulate(_times(parts, terms(extent)), terms(position))
    return from_terms(_recombined({atoms: c for atoms, c in parts.items() if c}))


def unflatten(position: Expr, extents: Sequence[Expr]) -> tuple[Expr, ...]:
    """The index at a row-major position, which must be inside the extents."""
    index = []
    for extent in reversed(extents[1:]):
        index.append(mod(position, extent))
        position = floordiv(position, extent)
    return (position, *reversed(index)) if extents else ()
