"""The runtimes that are compared. Each is imported only when used, so that a process measures just one."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from workloads import Feed

Engine = Callable[[Feed], np.ndarray]
OURS, PEER, ONNX = "twinfer", "OpenVINO", "ONNX Runtime"


def load_twinfer(xml: Path, threads: int, device: str = "CPU") -> Engine:
    os.environ["TWINFER_THREADS"] = str(threads)
    import twinfer

    model = twinfer.load(xml, device)

    def run(feed: Feed) -> np.ndarray:
        (output,) = model(feed).values()
        if model.fallback_layers:
            raise SystemExit(f"{xml}: {model.fallback_layers} layers ran on the reference")
        return output

    return run


def _openvino(xml: Path, threads: int) -> Engine:
    import openvino_peer

    return openvino_peer.load(xml, threads)


def _onnx_runtime(xml: Path, threads: int) -> Engine:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(xml.with_suffix(".onnx"), options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})[0]


ENGINES = {OURS: load_twinfer, PEER: _openvino, ONNX: _onnx_runtime}
