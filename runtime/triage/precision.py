"""Finds the layers whose honest rounding ruins an output, by rounding in the reference. No device is at fault there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from twinfer.runtime.diff.bounds import MASK, RUINED, measure_damage
from twinfer.runtime.diff.noise import varying
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import ControlFlowOp, Graph, Node, Value
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.ddmin import ddmin
from twinfer.runtime.triage.recording import RecordedCall
from twinfer.runtime.triage.result import Fault
from twinfer.runtime.triage.trials import BudgetError, Failure

_LIKENESS = 2.5
"""Simulated rounding explains a device's error if it does at least one part in this many of the damage."""
_MENDED = RUINED / 4
_MOST_RUNS = 80


def mark_precise(graph: Graph, names: Collection[str]) -> Graph:
    """Return the graph with these layers marked to be kept in f32, in its bodies too."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, ControlFlowOp):
            op = op.with_bodies(lambda body: mark_precise(body, names))
        elif node.name not in names:
            return None
        return replace(node, op=op, inputs=inputs, precise=node.precise or node.name in names).outputs

    return graph.rewritten(rule)


@dataclass
class Ruin:
    """An output that a device leaves useless at reduced precision."""

    case: ReferenceCase
    precision: str
    call: int
    output: int
    damage: float
    """The device's relative error is this, or infinite if numbers were lost to NaN or infinity."""

    @staticmethod
    def of(failure: Failure | None) -> Ruin | None:
        """Return the worst ruined output of a failure, or None if it has none."""
        if not failure or not failure.precision or not failure.mismatches:
            return None
        damage, call, output = max((measure_damage(*failure.sides(m)), m.call, m.output) for m in failure.mismatches)
        return Ruin(failure.case, failure.precision, call, output, damage) if damage > RUINED else None

    def blame(self, check: Callable[[], None], is_sole_suspect: bool) -> Fault | None:
        """Return a fault that names a few layers to keep in f32, or None if rounding does not do this damage.

        Unless rounding is the sole suspect, it must ruin the output even where twinfer's devices keep f32.
        `check` raises BudgetError to end the search, which then gives the layers that it has got down to.
        """
        least = min(self.damage, 1) / _LIKENESS if is_sole_suspect else RUINED
        for everywhere in (False, True) if is_sole_suspect else (False,):
            rounding = Rounding(self.precision, everywhere=everywhere, overflows=True)
            if (simulated := self._simulate(rounding, [])) >= least:
                return self._search(rounding, simulated, check)
        return None

    def _search(self, rounding: Rounding, simulated: float, check: Callable[[], None]) -> Fault | None:
        live, target = varying(self.case.graph), min(_MENDED, simulated / 4)
        # The last layers are dropped first, so that the one that makes a bad value is kept before its reader.
        kept = [node for node in reversed(self.case.layers) if node in live]
        mended, runs = self._simulate(rounding, kept), 0
        if mended > target:
            return None

        def mends(layers: list[Node]) -> bool:
            nonlocal kept, mended, runs
            check()
            runs += 1
            if not layers or runs > _MOST_RUNS or (damage := self._simulate(rounding, layers)) > target:
                return False
            kept, mended = layers, damage
            return True

        with contextlib.suppress(BudgetError):
            ddmin(kept, mends)
        return self._describe(kept[::-1], simulated, mended)

    def _simulate(self, rounding: Rounding, kept: Sequence[Node]) -> float:
        call = self.case.calls[self.call]
        outputs = self.case.simulate(self.call, mark_precise(self.case.graph, {node.name for node in kept}), rounding)
        return math.nan if outputs is None else measure_damage(outputs[self.output], call.expected[self.output])

    def _describe(self, layers: Sequence[Node], simulated: float, mended: float) -> Fault:
        name = self.case.graph.outputs[self.output].name
        return Fault(
            "precision",
            [node.name for node in layers],
            [f"{node.op.type_name}-{node.op.version}" for node in layers],
            "overflow" if math.isinf(simulated) else "rounding",
            f"{self.precision} is too coarse for this model: the device leaves {name!r} {_word(self.damage)}, and "
            f"honest rounding in the reference leaves it {_word(simulated)}. With these layers kept in f32, that "
            f"falls to {mended:.1%}.",
            "The reference was rounded as a healthy device would round, so this shows no fault in the device.",
            needs=["reduced precision"],
        )


def _word(damage: float) -> str:
    return "with NaNs or infinities" if math.isinf(damage) else f"{damage:.0%} wrong"


def find_first_overflow(layers: Sequence[Node], values: RecordedCall, precision: str) -> str | None:
    """Return the first of these layers, or of those that feed them, whose right values the precision cannot hold."""
    limit = float(ml_dtypes.finfo(DType[precision].numpy).max)
    for value in (value for node in layers for value in (*node.inputs, *node.outputs)):
        if value.dtype.is_float and value.node.inputs:
            size = np.abs(values[value].astype(np.float64))
            if ((size > limit) & (size < MASK)).any():
                return value.node.name
    return None
