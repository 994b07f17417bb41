"""The Fourier transform as kernels. A signal's last two axes are its length and (real, imaginary)."""

from __future__ import annotations

import math

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr, Like, Scalar
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.shapes import Dim

_LONGEST_DIRECT = 64
_LARGEST_RADIX = 32


def transform(k: Builder, x: Tensor, sign: int) -> Tensor:
    """Return the sum over j of x[j] * exp(sign * 2 pi i * j * m / n), for each m. Any length takes O(n log n) steps."""
    n = x.shape[-2]
    if n <= _LONGEST_DIRECT:
        return _transform_directly(k, x, sign)
    radix = max(d for d in range(1, _LARGEST_RADIX + 1) if n % d == 0) if isinstance(n, int) else 1
    return _transform_by_radix(k, x, sign, radix) if radix > 1 else _transform_by_chirp(k, x, sign)


def _twiddle(turns: Like, n: Dim, part: Like, scalar: Scalar) -> Expr:
    """Return part 0 or 1 of the twiddle factor exp(2 pi i * turns / n). Part -1 is minus part 1.

    Whole quarter turns are taken off in integers, so the angle is small and exact however long the signal.
    """
    quarters = 4 * (fn.as_expr(turns) % n)
    nearest = (quarters + n // 2) // n
    angle = (quarters - nearest * n).to(scalar) / n * (math.pi / 2)
    quadrant = (nearest - part) % 4
    value = fn.where((quadrant % 2).eq(0), fn.cos(angle), -fn.sin(angle))
    return fn.where(quadrant < 2, value, -value)


def _rotate(x: Tensor, at: Index, part: Expr, turns: Expr, n: Dim, where: Like = True) -> Expr:
    """Return the real or the imaginary part of x[at] * exp(2 pi i * turns / n)."""
    real, imaginary = (x.at(*at, own, where=where) * _twiddle(turns, n, part - own, x.scalar) for own in (0, 1))
    return real + imaginary


def _transform_directly(k: Builder, x: Tensor, sign: int) -> Tensor:
    n = x.shape[-2]

    def element(i: Index) -> Expr:
        *batch, m, part = i
        return k.dot((n, 2), lambda r: x.at(*batch, *r), lambda r: _twiddle(sign * r[0] * m, n, part - r[1], x.scalar))

    return k.map(x.shape, element)


def _transform_by_radix(k: Builder, x: Tensor, sign: int, radix: int) -> Tensor:
    """Take one Cooley-Tukey step: short transforms, a twiddle, and transforms of what is left."""
    *batch, n, _ = x.shape
    rest = n // radix
    short = _transform_directly(
        k, k.map((*batch, rest, radix, 2), lambda i: x.at(*i[:-3], i[-2] * rest + i[-3], i[-1])), sign
    )

    def apply_twiddle(i: Index) -> Expr:
        *outer, m, j, part = i
        return _rotate(short, (*outer, j, m), part, sign * j * m, n)

    done = transform(k, k.map((*batch, radix, rest, 2), apply_twiddle), sign)
    return k.map(x.shape, lambda i: done.at(*i[:-2], i[-2] % radix, i[-2] // radix, i[-1]))


def _transform_by_chirp(k: Builder, x: Tensor, sign: int) -> Tensor:
    """Transform by Bluestein's convolution at a power of two, so one program serves every length up to half of that."""
    *batch, n, _ = x.shape
    size = _LONGEST_DIRECT
    while size < 2 * n - 1:
        size *= 2

    def apply_chirp(source: Tensor, i: Index) -> Expr:
        return _rotate(source, i[:-1], i[-1], sign * i[-2] * i[-2], 2 * n, where=i[-2] < n)

    def filter_tap(i: Index) -> Expr:
        distance = fn.minimum(i[0], size - i[0])
        return _twiddle(-sign * distance * distance, 2 * n, i[1], x.scalar) / size

    signal = transform(k, k.map((*batch, size, 2), lambda i: apply_chirp(x, i)), -1)
    taps = transform(k, k.map((size, 2), filter_tap), -1)

    def apply_filter(i: Index) -> Expr:
        (a, b), (c, d) = (
            [source.at(*at, part) for part in (0, 1)] for source, at in ((signal, i[:-1]), (taps, i[-2:-1]))
        )
        return fn.where(i[-1].eq(0), a * c - b * d, a * d + b * c)

    convolved = transform(k, k.map(signal.shape, apply_filter), 1)
    return k.map(x.shape, lambda i: apply_chirp(convolved, i))


def of_real(k: Builder, x: Tensor) -> Tensor:
    """Return the half of a real signal's spectrum that the other half mirrors. The signal has no axis of parts."""
    whole = transform(k, k.map((*x.shape, 2), lambda i: x.at(*i[:-1], where=i[-1].eq(0))), -1)
    return k.map((*x.shape[:-1], x.shape[-1] // 2 + 1, 2), lambda i: whole.at(*i))


def to_real(k: Builder, half: Tensor, n: Dim) -> Tensor:
    """Return the real signal of length n that has this half spectrum. Frequencies that are not given are zero."""

    def mirror(i: Index) -> Expr:
        *batch, m, part = i
        source = fn.minimum(m, n - m)
        value = half.at(*batch, source, part, where=source < half.shape[-2])
        return fn.where((source < m) & part.eq(1), -value, value)

    whole = transform(k, k.map((*half.shape[:-2], n, 2), mirror), 1)
    return k.map(whole.shape[:-1], lambda i: whole.at(*i, 0) / n)
