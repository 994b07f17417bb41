"""These functions resample one axis of a tensor, as Interpolate's lowerings do.

Every coordinate is a ratio of integers, so each device picks the same pixels whatever its floats round to.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.lowering.builder import Builder, placed
from twinfer.runtime.lowering.tensors import Index, Tensor
from twinfer.runtime.shapes import Dim, ceil_div, choose, greatest


class AxisResize(NamedTuple):
    """One axis goes from `length` to `size` elements, at a scale of `up / down`."""

    axis: int
    length: Dim
    size: Dim
    up: Dim
    down: Dim
    transform: str

    def locate_source(self, n: Expr) -> tuple[Expr, Dim]:
        """Return the input coordinate of an output element, as a numerator and a denominator."""
        if self.transform == "align_corners":
            return n * (self.length - 1), greatest(self.size - 1, 1)
        if self.transform == "asymmetric":
            return n * self.down, self.up
        centre = (2 * n + 1) * self.down
        if self.transform == "tf_half_pixel_for_nn":
            return centre, 2 * self.up
        if self.transform == "pytorch_half_pixel":
            return fn.where(self.size > 1, centre - self.up, 0), 2 * self.up
        return centre - self.up, 2 * self.up

    def build(self, k: Builder, x: Tensor, element: Callable[[Expr, Callable[[Expr], Expr]], Expr]) -> Tensor:
        """Map `element(n, pixel)`, where `pixel` reads along this axis and repeats its edges."""

        def at(i: Index) -> Expr:
            return element(i[self.axis], lambda j: x.at(*placed(i, [self.axis], [fn.clamp(j, 0, self.length - 1)])))

        return k.map(placed(x.shape, [self.axis], [self.size]), at, x.dtype)


def resample_nearest(k: Builder, x: Tensor, resize: AxisResize, rounding: str) -> Tensor:
    def element(n: Expr, pixel: Callable[[Expr], Expr]) -> Expr:
        numerator, denominator = resize.locate_source(n)
        bias = {
            "floor": 0,
            "ceil": denominator - 1,
            "round_prefer_floor": (denominator - 1) // 2,
            "round_prefer_ceil": denominator // 2,
            "simple": choose(resize.up < resize.down, denominator - 1, 0),
        }[rounding]
        return pixel((numerator + bias) // denominator)

    return resize.build(k, x, element)


def resample_blend(k: Builder, x: Tensor, resize: AxisResize, cube: float | None) -> Tensor:
    """Blend the two nearest pixels or, given a cubic's coefficient, the four nearest."""

    def element(n: Expr, pixel: Callable[[Expr], Expr]) -> Expr:
        numerator, denominator = resize.locate_source(n)
        left = numerator // denominator
        t = (numerator % denominator).to(x.scalar) / denominator
        if cube is None:
            return pixel(left) * (1 - t) + pixel(left + 1) * t
        return reduce(Expr.__add__, (pixel(left + j) * w for j, w in enumerate(compute_cubic_weights(t, cube), -1)))

    return resize.build(k, x, element)


def resample_filtered(
    k: Builder, x: Tensor, resize: AxisResize, kind: str, width: tuple[Dim, Dim], cube: float
) -> Tensor:
    """Take a weighted mean of the pixels that exist, under a filter widened by `width[0] / width[1]`."""
    wide, narrow = width
    reach = ceil_div(wide * (2 if kind == "cubic" else 1), narrow)

    def tap(n: Expr, r: Expr) -> Expr:
        numerator, denominator = resize.locate_source(n)
        return numerator // denominator - reach + 1 + r

    def weight(i: Index) -> Expr:
        numerator, denominator = resize.locate_source(i[0])
        j = tap(*i)
        distance = abs(numerator - j * denominator) * narrow
        unit = fn.as_expr(denominator * wide)
        if kind == "cubic":
            t = distance.to(x.scalar) / unit.to(x.scalar)
            value = fn.where(
                distance < unit, _evaluate_inner_cubic(t, cube), _evaluate_outer_cubic(fn.minimum(t - 1, 1), cube)
            )
        elif kind == "area":
            other = denominator * narrow
            value = fn.clamp(unit + other - 2 * distance, 0, 2 * fn.minimum(unit, other)).to(x.scalar)
        else:
            value = fn.maximum(unit - distance, 0).to(x.scalar)
        return fn.where(fn.inside(j, resize.length), value, 0)

    raw = k.map((resize.size, 2 * reach), weight)
    weights = k.elementwise(lambda w, total: fn.where(total.eq(0), 0, w / total), raw, k.reduce_axes("sum", raw, [1]))

    def element(n: Expr, pixel: Callable[[Expr], Expr]) -> Expr:
        def term(r: Index) -> Expr:
            w = weights.at(n, *r)
            return fn.where(w.eq(0), 0, w * pixel(tap(n, *r)))

        return k.reduce("sum", [2 * reach], term)

    return resize.build(k, x, element)


def _evaluate_inner_cubic(t: Expr, a: float) -> Expr:
    """Return the cubic filter at a distance of t, up to 1."""
    return ((a + 2) * t - (a + 3)) * t * t + 1


def _evaluate_outer_cubic(t: Expr, a: float) -> Expr:
    """Return the cubic filter at a distance of 1 + t."""
    return a * t * (t - 1) * (t - 1)


def compute_cubic_weights(t: Expr, a: float) -> list[Expr]:
    """Return the weights of four pixels in a row, at a point t past the second."""
    return [
        _evaluate_outer_cubic(t, a),
        _evaluate_inner_cubic(t, a),
        _evaluate_inner_cubic(1 - t, a),
        _evaluate_outer_cubic(1 - t, a),
    ]
