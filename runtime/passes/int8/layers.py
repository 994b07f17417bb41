"""The layers that the int8 pass writes. Each is a standard op, lowered in a quicker way that its place allows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U8, U32, Expr
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.runtime.boundary import constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Computed, Index, Tensor
from twinfer.runtime.op import Op, op
from twinfer.runtime.ops.elementwise.activation import Clamp
from twinfer.runtime.ops.elementwise.arithmetic import Add, Multiply, Subtract
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.unary import Abs, Round
from twinfer.runtime.ops.generation.ranges import Range
from twinfer.runtime.ops.movement.padding import Pad
from twinfer.runtime.ops.movement.reshaping import ShapeOf, Squeeze
from twinfer.runtime.ops.reduction.reduce import Axes, ReduceMax
from twinfer.runtime.traits import Trait

_ROUNDER = 2.0**23
"""Adding it to a small number that is not negative leaves the nearest whole one in the low bits."""


@op(name="Convert")
class _Widen(Convert):
    """It turns bytes into floats inside whichever kernel reads them."""

    foldable = False

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.unstored(k.convert(x, self.destination_type))


@op(name="Subtract")
class _Centre(Subtract):
    """It takes the zero point off widened bytes inside whichever kernel reads them."""

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        return k.unstored(super().lower(k, *operands))


@op(name="Pad")
class _Frame(Pad):
    """It pads widened bytes inside whichever kernel reads them."""

    def lower(self, k: Builder, x: Tensor, begin: Tensor, end: Tensor, value: Tensor | None = None) -> Tensor:
        return k.unstored(super().lower(k, x, begin, end, value))


@op(name="Add")
class _AddToProduct(Add):
    """It makes one multiply-add with the Multiply before it."""

    def lower(self, k: Builder, *operands: Tensor) -> Tensor:
        product, term = operands
        shape = self.shapes(product, term)
        spread, terms = k.broadcast(product, shape), k.broadcast(term, shape)

        def element(i: Index) -> Expr:
            body = product.instance(i) if isinstance(product, Computed) and spread is product else spread.at(*i)
            factors = body.args if body.op is Opcode.MUL else (body, 1)
            return fn.fma(factors[0], factors[1], terms.at(*i))

        return k.map(shape, element)


@op(name="Round")
class _RoundToByte(Round):
    """It rounds numbers from 0 to 255 by way of a byte, so that converting them to bytes costs nothing more."""

    def lower(self, k: Builder, x: Tensor) -> Tensor:
        return k.elementwise(lambda v: fn.bitcast(v + _ROUNDER, U32).to(U8).to(F32), x)


@op(name="ReduceMax")
class _ReduceMagnitudes(ReduceMax):
    """It compares magnitudes by their bits, among which NaN is the greatest, and lets threads share the rows."""

    def lower_reduction(self, k: Builder, x: Tensor, axes: Axes) -> Tensor:
        bits = k.elementwise(lambda v: fn.bitcast(v, U32), x)
        rows = k.reduce_axes("max", bits, axes[-1:])
        return k.elementwise(lambda v: fn.bitcast(v, F32), k.reduce_axes("max", rows, axes[:-1]))


def apply(name: str, layer: Op, *inputs: Value) -> Value:
    return Value(Node(name, layer, inputs))


def quantise(name: str, x: Value, low: np.ndarray, high: np.ndarray, steps: int) -> Value:
    """Return the number of each element's nearest level, as a byte."""
    counted = scale(name, x, steps / (high - low), -low * steps / (high - low))
    whole = apply(name, _RoundToByte(mode="half_to_even"), apply(name, Clamp(min=0.0, max=float(steps)), counted))
    return apply(name, Convert(destination_type=DType.u8), whole)


def scale(name: str, x: Value, factor: np.ndarray, shift: np.ndarray) -> Value:
    scaled = apply(name, Multiply(), x, constant(name, factor, DType.f32))
    is_idle = not np.any(shift) and np.size(shift) <= np.size(factor) and np.ndim(shift) <= np.ndim(factor)
    return scaled if is_idle else apply(name, _AddToProduct(), scaled, constant(name, shift, DType.f32))


def widen(name: str, codes: Value) -> Value:
    return apply(name, _Widen(destination_type=DType.f32), codes)


def centre(name: str, widened: Value, zero: np.ndarray) -> Value:
    return apply(name, _Centre(), widened, constant(name, zero, DType.f32)) if np.any(zero) else widened


def pad(name: str, widened: Value, pads: Sequence[tuple[int, int]], zero: int) -> Value:
    """Pad the spatial axes with the code of zero."""
    begin, end = (constant(name, [0, 0, *side]) for side in zip(*pads, strict=True))
    return apply(name, _Frame(), widened, begin, end, constant(name, zero, DType.f32))


def reads_bytes(node: Node) -> bool:
    """Tell whether a layer is a product, as this pass writes it, of widened bytes."""
    return Trait.PRODUCT in node.op.traits and isinstance(node.inputs[0].node.op, _Widen | _Centre | _Frame)


def watch_for_nan(x: Value) -> Value:
    """Return the greatest magnitude in a tensor of any rank, which is NaN if any element is."""
    name = x.node.name
    rank = apply(name, Squeeze(), apply(name, ShapeOf(), apply(name, ShapeOf(), x)))
    axes = apply(name, Range(output_type=DType.i64), constant(name, 0), rank, constant(name, 1))
    return apply(name, _ReduceMagnitudes(), apply(name, Abs(), x), axes)
