"""OpenVINO's CPU plugin, with its telemetry off."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from workloads import Feed

# OpenVINO and NNCF both fall back to a stub when this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ["NNCF_CI"] = "1"
openvino = importlib.import_module("openvino")


def read_default_precision() -> str:
    """Return the precision that the plugin computes in unless it is told another: bf16 on a processor that has it."""
    return str(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def load(xml: Path, threads: int, precision: str = "f32") -> Callable[[Feed], np.ndarray]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    request = openvino.Core().compile_model(xml, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]
