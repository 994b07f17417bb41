"""Recognises quantised activations and quantised weights, in the forms that NNCF and POT write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.interpreter import HostTensor, run_reference
from twinfer.runtime.ops.elementwise.arithmetic import Multiply
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.ops.image.interpolation import Interpolate, Interpolate1, Interpolate4
from twinfer.runtime.ops.movement.joining import Concat
from twinfer.runtime.traits import Trait

_WIDEST_RANGE = 1e30
_NARROWEST_RANGE = 1e-30


class Levels(NamedTuple):
    """A quantised tensor holds `low + step * code`. Both broadcast over it."""

    low: np.ndarray
    step: np.ndarray
    steps: int
    rounding: float
    """The file holds the limits to this relative precision."""

    @property
    def is_per_tensor(self) -> bool:
        return self.low.size == self.step.size == 1

    def find_zero_point(self) -> int | None:
        """Return the code that stands for zero everywhere, as nearly as the limits can say."""
        low, step = np.broadcast_arrays(self.low, self.step)
        widest = np.abs(step).argmax()
        zero = round(float(-low.flat[widest] / step.flat[widest])) if step.flat[widest] else 0
        is_level = (np.abs(low + step * zero) <= self.rounding * self.steps * np.abs(step)).all()
        return zero if is_level and 0 <= zero <= self.steps else None


class Quantiser(NamedTuple):
    """A FakeQuantize spreads the inputs from `low` to `high` over its levels."""

    low: np.ndarray
    high: np.ndarray
    levels: Levels


class Weights(NamedTuple):
    """Weights are `scale * codes`, where the codes are i8 and the scale has their rank."""

    codes: np.ndarray
    scale: np.ndarray
    stored: Value | None = None
    """This constant holds the codes, if the file has them as they are."""


def match_levels(nodes: Sequence[Node]) -> dict[Value, Levels]:
    """Return the activations that a byte can hold: those of FakeQuantizes, and whatever only moves them."""
    found: dict[Value, Levels] = {}
    for node in nodes:
        if quantiser := match_quantiser(node):
            if read_floats(node.inputs[0]) is None and (quantiser.levels.step > 0).all():
                found[Value(node)] = quantiser.levels
        elif moved := list_moved_inputs(node):
            first, *rest = (found.get(value) for value in moved)
            if first and first.is_per_tensor and all(other and _are_same(first, other) for other in rest):
                scalar = first._replace(low=first.low.reshape(()), step=first.step.reshape(()))
                found.update((value, scalar) for value in node.outputs if value.dtype.is_float)
    return found


def list_moved_inputs(node: Node) -> Sequence[Value]:
    """Return the inputs that every float in a layer's outputs is an element of, if it can move bytes as well."""
    layer = node.op
    if isinstance(layer, Concat):
        return node.inputs
    if isinstance(layer, Interpolate | Interpolate1 | Interpolate4):
        return node.inputs[:1] if layer.mode == "nearest" and not any(layer.pads_begin + layer.pads_end) else ()
    return node.inputs[:1] if Trait.SELECTS in layer.traits and DType.u8 in layer.types else ()


def match_quantiser(node: Node) -> Quantiser | None:
    layer = node.op
    if not isinstance(layer, FakeQuantize) or layer.levels > 256 or layer.auto_broadcast != "numpy":
        return None
    limits = [found for found in map(read_floats, node.inputs[1:]) if found is not None]
    if len(limits) < 4 or not all(limit.size and (np.abs(limit) < _WIDEST_RANGE).all() for limit in limits):
        return None
    if len({limit.shape for limit in limits if limit.size > 1}) > 1 or node.dtypes[0] not in (DType.f32, DType.f16):
        return None
    low, high, out_low, out_high = (limit.astype(np.float64) for limit in limits)
    steps, rounding = layer.levels - 1, float(ml_dtypes.finfo(node.dtypes[0].numpy).eps)
    levels = Levels(out_low, (out_high - out_low) / steps, steps, rounding)
    low, high, *_ = np.broadcast_arrays(low, high, out_low, out_high)
    return Quantiser(low, high, levels) if (high - low > _NARROWEST_RANGE).all() else None


def match_weights(w: Value) -> Weights | None:
    node, layer = w.node, w.node.op
    if isinstance(layer, Convert) and node.inputs[0].dtype in (DType.f32, DType.f16):
        return match_weights(node.inputs[0]) if w.dtype is DType.f32 else None
    if Trait.REARRANGES in layer.traits:
        return _rearrange(node)
    if isinstance(layer, Multiply) and layer.auto_broadcast == "numpy":
        converted, scale = node.inputs[0].node, read_floats(node.inputs[1])
        stored = converted.inputs[0] if isinstance(converted.op, Convert) else None
        if stored is None or stored.dtype is not DType.i8 or not isinstance(stored.node.op, Constant) or scale is None:
            return None
        return _fit(stored.node.op.reference(), scale, stored)
    quantiser = match_quantiser(node)
    values = read_floats(node.inputs[0]) if quantiser else None
    zero = quantiser.levels.find_zero_point() if quantiser else None
    if quantiser is None or values is None or zero is None or np.isnan(values).any():
        return None
    low, high, levels = quantiser
    if (
        not all(_spreads(limit, values) for limit in (low, high, levels.low))
        or max(zero - 1, levels.steps - zero) > 127
    ):
        return None
    codes = np.rint((np.clip(values, low, high) - low) / (high - low) * levels.steps) - zero
    return _fit(codes.astype(np.int8), levels.step)


def read_floats(value: Value) -> np.ndarray | None:
    """Return the values of a constant, which may be kept in another type and converted."""
    node = value.node.inputs[0].node if isinstance(value.node.op, Convert) else value.node
    if not isinstance(node.op, Constant) or not value.dtype.is_float:
        return None
    return value.dtype.cast(node.op.reference()).astype(np.float32)


def _are_same(a: Levels, b: Levels) -> bool:
    return b.is_per_tensor and (a.low.item(), a.step.item(), a.steps) == (b.low.item(), b.step.item(), b.steps)


def _rearrange(node: Node) -> Weights | None:
    """Return weights that a Reshape or a Transpose moves, if each row along their first axes still has one scale."""
    found = match_weights(node.inputs[0])
    settings = [value.node.op for value in node.inputs[1:] if isinstance(value.node.op, Constant)]
    if found is None or len(settings) < len(node.inputs) - 1 or not found.codes.size:
        return None
    operands = [HostTensor(setting.reference(), setting.element_type) for setting in settings]
    spread = HostTensor(found.codes, DType.i8), HostTensor(np.broadcast_to(found.scale, found.codes.shape), DType.f64)
    try:
        codes, scale = (run_reference(node.op, [x, *operands])[0].array() for x in spread)
    except OperandError:
        return None  # it is reported when the layer runs
    for axis in range(scale.ndim):
        if (scale == (first := scale.take([0], axis))).all():
            scale = first
    return Weights(codes, scale)


def _fit(codes: np.ndarray, scale: np.ndarray, stored: Value | None = None) -> Weights | None:
    if not _spreads(scale, codes) or not np.isfinite(scale).all():
        return None
    return Weights(codes, np.array(scale, np.float64, ndmin=codes.ndim), stored)


def _spreads(small: np.ndarray, large: np.ndarray) -> bool:
    return small.ndim <= large.ndim and all(
        n in (1, size) for n, size in zip(small.shape[::-1], large.shape[::-1], strict=False)
    )
