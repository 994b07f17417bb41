"""Seeded cases at reduced precision, along a sequence and on flaky devices, and healthy ones of each kind.

Whether a case does real damage is settled here by plain L2 errors, and not by the bounds that are being scored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from building import layer
from triage_cases import ROWS, WIDTH, Network, Planted, Rng, anywhere
from twinfer_fickle import Quirk
from twinfer_planted import Plant, PlantedExecutable

from twinfer.runtime.boundary import constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Value

STEPS, REPEAT = 16, 60
_REAL_DAMAGE = 3
"""A planted fault counts if it makes this many times the error that the healthy device has."""
_RUINED, _USABLE = 0.3, 0.1


def _measure_error(graph: Graph, inputs: list[np.ndarray], precision: str, *plants: Plant) -> float:
    (right,) = PlantedExecutable(graph, []).run(inputs).outputs
    (actual,) = PlantedExecutable(graph, plants, precision).run(inputs).outputs
    return float(np.nan_to_num(np.linalg.norm(actual - right) / np.linalg.norm(right), nan=np.inf))


def _build_residual(rng: Rng) -> tuple[Graph, list[np.ndarray]]:
    net = Network(rng)
    net.blocks()
    return net.finish()


def _plant_under_rounding(precision: str, rng: Rng) -> Planted | None:
    graph, inputs = _build_residual(rng)
    case = anywhere(graph, inputs, rng, fused=False)
    assert case and isinstance(case.plant, Plant)
    healthy = _measure_error(graph, inputs, precision)
    if healthy > _USABLE or _measure_error(graph, inputs, precision, case.plant) < _REAL_DAMAGE * healthy:
        return None
    return replace(case, device=f"PLANTED@{precision}")


def _scale(x: Value, factor: float, name: str) -> Value:
    return layer("Multiply", x, constant(f"{name} factor", factor, DType.f32), name=name)


def _overflow(x: Value, rng: Rng) -> tuple[str, Value]:
    gain = 10 ** rng.uniform(5, 6)
    return "f16", _scale(_scale(x, gain, "culprit"), 2 / gain, "reader")


def _large_angle(x: Value, rng: Rng) -> tuple[str, Value]:
    return "bf16", layer("Sin", _scale(x, 10 ** rng.uniform(2.7, 3.3), "culprit"), name="reader")


def _cancellation(x: Value, rng: Rng) -> tuple[str, Value]:
    offset = constant("offset", 10 ** rng.uniform(2.7, 3.3), DType.f32)
    return "bf16", layer("Subtract", layer("Add", x, offset, name="culprit"), offset, name="reader")


def _ruin(rng: Rng) -> Planted | None:
    net = Network(rng)
    net.blocks()
    side = layer("MatMul", net.input(rng.standard_normal((ROWS, WIDTH)), DType.f32), net.weight(WIDTH, WIDTH))
    precision, value = (_overflow, _large_angle, _cancellation)[rng.integers(3)](side, rng)
    net.join(value)
    net.blocks()
    graph, inputs = net.finish()
    if _measure_error(graph, inputs, precision) < _RUINED:
        return None
    return Planted(graph, inputs, None, f"PLANTED@{precision}", sensitive=("culprit", side.node.name, "reader"))


def _build_decoder(rng: Rng) -> tuple[Graph, int]:
    """Return a network of two to four attentions, each with a cache that grows by one row a step, and their number."""
    net = Network(rng)
    net.feeds.clear()
    net.x, sinks = net.input(np.zeros((1, WIDTH)), DType.f32), []
    for n in range(count := int(rng.integers(2, 5))):
        variable = {"variable_id": f"cache{n}", "variable_type": DType.f32, "variable_shape": (Extent(), WIDTH)}
        past = layer("ReadValue", constant("empty", np.zeros((0, WIDTH)), DType.f32), **variable)
        cache = layer("Concat", past, layer("MatMul", net.x, net.weight(WIDTH, WIDTH)), axis=0, name=f"append{n}")
        sinks.append(layer("Assign", cache, variable_id=f"cache{n}").node)
        scores = layer("MatMul", _scale(net.x, 0.25, f"query{n}"), cache, transpose_b=True, name=f"scores{n}")
        net.join(layer("MatMul", layer("Softmax", scores, axis=1, name=f"softmax{n}"), cache))
        net.x = layer("MVN", net.x, [1], normalize_variance=True, eps=1e-5, eps_mode="inside_sqrt")
    return replace(net.finish()[0], sinks=tuple(sinks)), count


def _plant_in_sequence(suffix: str, rng: Rng) -> Planted:
    graph, count = _build_decoder(rng)
    name, axis = (("append", 0), ("scores", 1), ("softmax", 1))[rng.integers(3)]
    step = int(rng.integers(2, STEPS - 2))
    quirk = Quirk(f"{name}{rng.integers(count)}", float(rng.choice([0.5, 1.5])), longer_than=(axis, step))
    return Planted(graph, [], quirk, f"FICKLE{suffix}", steps=STEPS, first_step=step)


def _plant_flaky(rng: Rng) -> Planted:
    graph, inputs = _build_residual(rng)
    # A norm takes the scale out of the sum before it, so a fault there would do no damage.
    layers = [node.name for node in graph.nodes if node.op.type_name in ("MatMul", "Tanh", "MVN")]
    quirk = Quirk(str(rng.choice(layers)), chance=float(rng.uniform(0.1, 0.5)))
    return Planted(graph, inputs, quirk, "FICKLE", repeat=REPEAT)


def _leave_healthy(device: str, repeat: int, rng: Rng) -> Planted | None:
    graph, inputs = _build_residual(rng)
    if _measure_error(graph, inputs, "bf16") > _USABLE:
        return None
    return Planted(graph, inputs, None, device, repeat=repeat)


def _leave_decoder_healthy(device: str, rng: Rng) -> Planted:
    return Planted(_build_decoder(rng)[0], [], None, device, steps=STEPS)


Families = dict[str, tuple[int, Callable[[Rng], Planted | None]]]

CONDITIONS: Families = {
    "one layer, at f16": (20, partial(_plant_under_rounding, "f16")),
    "one layer, at bf16": (20, partial(_plant_under_rounding, "bf16")),
    "ruined by honest rounding": (12, _ruin),
    "wrong once a cache is long": (12, partial(_plant_in_sequence, "")),
    "wrong once a cache is long, at f16": (8, partial(_plant_in_sequence, "@f16")),
    "wrong on 10% to 50% of runs": (12, _plant_flaky),
}

HEALTHY: Families = {
    **{
        f"residual network on {device}": (20, partial(_leave_healthy, device, 1))
        for device in ("PLANTED@f16", "PLANTED@bf16", "CPU@f16", "CPU@bf16", "OV:CPU@bf16")
    },
    **{
        f"{STEPS} steps of a decoder on {device}": (10, partial(_leave_decoder_healthy, device))
        for device in ("CPU", "CPU@bf16", "OV:CPU", "OV:CPU@bf16")
    },
    **{f"{REPEAT} repeats on {device}": (10, partial(_leave_healthy, device, REPEAT)) for device in ("CPU", "OV:CPU")},
}
