"""What is known of OpenVINO's plugin options without loading OpenVINO."""

from __future__ import annotations

import re
from collections.abc import Mapping

PRECISION = "INFERENCE_PRECISION_HINT"

_EXACT = {PRECISION: "f32"}
_EXACT_ON_CPU = _EXACT | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}

_TUNING = frozenset(
    {PRECISION, "EXECUTION_MODE_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "ACTIVATIONS_SCALE_FACTOR"}
    | {"KV_CACHE_PRECISION", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION", "KEY_CACHE_GROUP_SIZE"}
    | {"VALUE_CACHE_GROUP_SIZE", "LP_TRANSFORMS_MODE", "SNIPPETS_MODE", "CPU_DENORMALS_OPTIMIZATION"}
    | {"CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE", "GPU_DISABLE_WINOGRAD_CONVOLUTION", "GPU_ENABLE_SDPA_OPTIMIZATION"}
    | {"GPU_ENABLE_LOOP_UNROLLING", "PERFORMANCE_HINT", "PERFORMANCE_HINT_NUM_REQUESTS", "NUM_STREAMS"}
    | {"INFERENCE_NUM_THREADS", "ENABLE_CPU_PINNING", "ENABLE_HYPER_THREADING", "SCHEDULING_CORE_TYPE"}
)
_PLAIN_VALUE = re.compile(r"[A-Za-z]\w{0,31}|-?\d{1,20}(\.\d{1,12})?", re.ASCII)
_COUNTS = ("NUM_STREAMS", "INFERENCE_NUM_THREADS", "PERFORMANCE_HINT_NUM_REQUESTS")
_LARGEST_COUNT = 256


def configuration(plugin: str, precision: str | None, options: Mapping[str, str]) -> dict[str, str]:
    """Return what the plugin is given. Without a suffix, whatever trades accuracy for speed is off unless asked for."""
    if precision:
        return ({} if precision == "default" else {PRECISION: precision}) | dict(options)
    return (_EXACT_ON_CPU if plugin == "CPU" else _EXACT) | dict(options)


def list_defaults(plugin: str, precision: str | None, options: Mapping[str, str]) -> list[str]:
    """Return the keys of the configuration that nobody asked for, which an older release may not know."""
    return [] if precision else [key for key in configuration(plugin, None, {}) if key not in options]


def remedies(plugin: str) -> list[dict[str, str]]:
    """Return the settings that may mend wrong outputs, with those that cost the least speed first."""
    if plugin == "CPU":
        own = {"KV_CACHE_PRECISION": "f32", "SNIPPETS_MODE": "DISABLE"}
    else:
        own = {
            "KV_CACHE_PRECISION": "f16",
            "GPU_DISABLE_WINOGRAD_CONVOLUTION": "YES",
            "GPU_ENABLE_SDPA_OPTIMIZATION": "NO",
            "ACTIVATIONS_SCALE_FACTOR": "8",
        }
    settings = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", **own, "LP_TRANSFORMS_MODE": "NO", PRECISION: "f32"}
    return [*({key: value} for key, value in settings.items()), _EXACT_ON_CPU if plugin == "CPU" else _EXACT]


def is_tuning(key: str, value: str) -> bool:
    """Return whether the option only tunes arithmetic or threads. No such option can name a path."""
    if key not in _TUNING or not _PLAIN_VALUE.fullmatch(value):
        return False
    return key not in _COUNTS or value[0].isalpha() or float(value) <= _LARGEST_COUNT
