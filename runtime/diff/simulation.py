"""Rewrites a graph so that the reference rounds as a healthy device of lower precision would.

Seed 0 rounds to nearest. Each other seed rounds on a grid of another scale, which gives errors of the same size that
are independent of the first, as those of a device that sums in another order are. Weights are rounded to nearest
whatever the seed, as every device does that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinfer.runtime.diff.bounds import MASK
from twinfer.runtime.diff.noise import HALVES, varying
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.op import Op, Operand, op
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.passes.pipeline import Capabilities, run_passes
from twinfer.runtime.shapes import Shape
from twinfer.runtime.traits import Trait
from twinfer.runtime.workers import ModelSource

_STEPPED = 1 / 6
"""Two roundings of one value differ by as much, in the mean square, as a step of one ULP at this share of places."""


@dataclass(frozen=True)
class Rounding:
    """One way in which a healthy device might round."""

    precision: str | None
    """With None, only the model's own f16 and bf16 layers round."""
    seed: int = 0
    everywhere: bool = False
    """Round every operand, even those that twinfer's own devices keep in f32."""
    overflows: bool = False
    """Let a value beyond the type's range become infinite. Otherwise the device is taken to keep it in f32."""
    ignores_marks: bool = False
    """With `everywhere`, round even the layers that are marked as precise."""

    def apply(self, graph: Graph) -> Graph:
        """Return the graph that computes this on the reference."""
        lowered = run_passes(graph, Capabilities(), None if self.everywhere else self.precision)
        live, rng = varying(lowered), np.random.default_rng(self.seed)
        narrow = DType[self.precision] if self.precision else None
        copies: dict[Value, Value] = {}

        def round_value(value: Value, is_live: bool) -> Value:
            assert narrow
            if value not in copies:
                scale = float(rng.uniform(0.7, 1.4)) if self.seed and is_live else 1.0
                rounding = _Round(narrow=narrow, scale=scale, overflows=self.overflows and is_live)
                copies[value] = Value(Node(value.node.name, rounding, (value,)))
            return copies[value]

        def step_value(value: Value) -> Value:
            return Value(Node(value.node.name, _Step(seed=int(rng.integers(1 << 32))), (value,)))

        def is_spared(node: Node) -> bool:
            return node.precise and not self.ignores_marks

        def is_roundable(node: Node, position: int) -> bool:
            value = node.inputs[position]
            is_data = value.node in live or bool(node.op.traits & (Trait.ALL_DATA | Trait.PRODUCT))
            return value.dtype.is_float and value.dtype.bits >= 16 and is_data and not is_spared(value.node)

        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
            if narrow and _widens_rounded(node, narrow):
                return [round_value(inputs[0].node.inputs[0], node in live)]
            if narrow and self.everywhere and node in live and not is_spared(node):
                inputs = tuple(
                    round_value(new, node.inputs[n].node in live) if is_roundable(node, n) else new
                    for n, new in enumerate(inputs)
                )
            outputs = (node if inputs == node.inputs else replace(node, inputs=inputs)).outputs
            if node not in live or not inputs or Trait.MOVES_DATA in node.op.traits or _is_inserted(node, narrow):
                return outputs
            return [step_value(value) if value.dtype in HALVES else value for value in outputs]

        return lowered.rewritten(rule)


@dataclass(frozen=True)
class RoundedModel:
    """A model source that a worker can run on the reference."""

    model: ModelSource
    rounding: Rounding

    def read(self) -> Graph:
        return self.rounding.apply(self.model.read())


def round_to(values: np.ndarray, narrow: DType, overflows: bool = False) -> np.ndarray:
    """Round floats to a narrower type and widen them again. A mask's huge values are left as they are."""
    with np.errstate(all="ignore"):
        rounded = values.astype(narrow.numpy).astype(values.dtype)
        if not np.isinf(rounded).any():
            return rounded
        return np.where(np.isinf(rounded) & ((np.abs(values) >= MASK) | (not overflows)), values, rounded)


def _is_inserted(node: Node, narrow: DType | None) -> bool:
    return isinstance(node.op, Convert) and node.dtypes[0] is narrow and node.inputs[0].dtype is DType.f32


def _widens_rounded(node: Node, narrow: DType) -> bool:
    return isinstance(node.op, Convert) and node.dtypes[0] is DType.f32 and _is_inserted(node.inputs[0].node, narrow)


@op()
class _Perturbation(Op):
    widens = False

    def shapes(self, x: Operand) -> Shape:
        return x.shape


@op()
class _Round(_Perturbation, Elementwise):
    """Rounds floats to a narrower type's grid, stretched by a scale. Values that the type holds stay exact."""

    narrow: DType
    scale: float
    overflows: bool

    def reference(self, x: np.ndarray) -> np.ndarray:
        nearest = round_to(x, self.narrow, self.overflows)
        if self.scale == 1:
            return nearest
        scaled = round_to(x * np.float32(self.scale), self.narrow) / np.float32(self.scale)
        return np.where((nearest == x) | np.isinf(nearest) | np.isinf(scaled), nearest, scaled)


@op()
class _Step(_Perturbation):
    """Moves some f16 or bf16 values by one ULP, as a device that rounds at other points than the reference does."""

    seed: int

    def reference(self, x: np.ndarray) -> np.ndarray:
        draws = np.random.default_rng(self.seed).random(x.shape, np.float32)
        steps = (draws < _STEPPED / 2).astype(np.int16) - (draws > 1 - _STEPPED / 2)
        stepped = np.asarray(x.view(np.int16) + steps).view(x.dtype)
        return np.where(np.isfinite(x) & np.isfinite(stepped) & (x != 0), stepped, x)
