"""What a diff's reader must know beside the verdict: how much a match proves, and who is to blame for a mismatch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import noise
from twinfer.runtime.diff.bounds import RUINED, Noise
from twinfer.runtime.diff.report import DeviceResult
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph
from twinfer.runtime.wording import count_of


def doubt_baseline(baseline: DeviceResult, levels: Mapping[str, float]) -> Iterator[str]:
    """Yield why matching this baseline proves little. `levels` are of the outputs that are held to the default."""
    for name, array in baseline.outputs.items():
        is_float = DType.of(array).is_float
        if array.size == 0:
            yield f"the baseline's {name!r} is empty, so a match proves little"
        elif is_float and not np.isfinite(array).any():
            yield f"the baseline's {name!r} is all NaN or infinite, so a match proves little"
        elif is_float and array.size > 1 and not array.any():
            yield f"the baseline's {name!r} is all zeros, so a match proves little"
        elif is_float and levels.get(name, 0) >= noise.QUANTISED:
            yield f"{name!r} comes through quantised layers, whose noise can hide a fault; triage looks closer"


def doubt_device(result: DeviceResult) -> Iterator[str]:
    """Yield how a device's run was not what was asked for, and where rounding weakens its verdict."""
    asked = DeviceId.parse(result.device).precision or "f32"
    if result.precision and asked not in (result.precision, "default"):
        yield f"{result.device} really computed in {result.precision}, and was judged as that"
    if 0 < result.mismatched_repeats < result.repeats:
        yield f"{result.device} is flaky: it was wrong on {result.mismatched_repeats} of {result.repeats} runs"
    elif result.varies:
        yield f"{result.device} gave different outputs on two runs of the same inputs"
    if result.fallback_layers:
        yield f"the reference computed {count_of(result.fallback_layers, 'layer')} in place of {result.device}"
    for comparison in result.comparisons:
        name, healthy, bound = comparison.output, comparison.healthy_error, result.bounds[comparison.output]
        if healthy and healthy > RUINED / 2:
            ending = "so a match proves little" if comparison.match else "and triage names the layers that cause it"
            yield f"honest rounding alone leaves {name!r} {healthy:.0%} wrong on {result.device}, {ending}"
        elif isinstance(bound, Noise) and noise.narrow_type(bound.level) and comparison.relative_error:
            yield f"rounding could not be measured at {name!r}, so {result.device} was held to a fixed bound"
        elif isinstance(bound, Noise) and comparison.match and (comparison.relative_l2 or 0) > RUINED:
            yield (
                f"{name!r} is {comparison.relative_l2:.0%} off on {result.device}, but is so small that errors up to "
                f"{bound.floor:.1g} count as rounding; a tolerance of your own compares them"
            )


def holds_nothing(graph: Graph, inputs: list[np.ndarray], outputs: Mapping[str, np.ndarray]) -> bool:
    """Tell whether these inputs leave no value to compare: every output is NaN, or is empty because of their values."""
    if any(x.size and not (DType.of(x).is_float and np.isnan(x).all()) for x in outputs.values()):
        return False
    inferred = infer(graph, [array.shape for array in inputs])
    shapes = (inferred.declared(port.value) for port in graph.outputs if port.name in outputs)
    return not any(shape and 0 in shape for shape in shapes)
