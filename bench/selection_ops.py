"""TopK, NonMaxSuppression and DetectionOutput at the sizes of real models, beside OpenVINO's CPU plugin.

Each case is one layer on seeded inputs. Its outputs must equal OpenVINO's, and nothing may fall back to the reference.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from openvino_peer import openvino
from timing import alternate, print_table, verdict

import twinfer

LIMIT = 2
HEADER = ("layer", "twinfer ms", "OpenVINO ms", "ratio", "target")

Case = tuple[Callable[..., Any], list[np.ndarray]]
"""A case is a function from an opset and parameters to a layer, and the layer's inputs."""


def draw_distinct(rng: np.random.Generator, *shape: int, power: float = 1) -> np.ndarray:
    """Return scores without ties at the top, which OpenVINO breaks its own way. A high power makes most low."""
    size = int(np.prod(shape))
    return ((rng.permutation(size) / size) ** power).astype(np.float32).reshape(shape)


def draw_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.random((count, 2), np.float32)
    return np.hstack([corners, corners + 0.01 + 0.1 * rng.random((count, 2), np.float32)])


def make_top_k(shape: tuple[int, ...], axis: int, count: int, rng: np.random.Generator) -> Case:
    return lambda ops, x: ops.topk(x, count, axis, "max", "value"), [draw_distinct(rng, *shape)]


def make_nms(boxes: int, classes: int, most: int, lowest: float, power: float, sigma: float, rng: Any) -> Case:
    def build(ops: Any, *inputs: Any) -> Any:
        thresholds = (ops.constant(np.float32(x)) for x in (0.5, lowest, sigma))
        return ops.non_max_suppression(*inputs, ops.constant(most), *thresholds)

    return build, [640 * draw_boxes(rng, boxes)[None], draw_distinct(rng, 1, classes, boxes, power=power)]


def make_detection_output(priors: int, classes: int, top_k: int, keep: int, power: float, rng: Any) -> Case:
    attributes = {
        "top_k": top_k,
        "keep_top_k": [keep],
        "nms_threshold": 0.45,
        "confidence_threshold": 0.01,
        "normalized": True,
        "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
    }
    anchors = np.stack([draw_boxes(rng, priors).ravel(), np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), priors)])[None]
    inputs = [rng.standard_normal((1, 4 * priors), np.float32), draw_distinct(rng, 1, priors * classes, power=power)]
    return lambda ops, *given: ops.detection_output(*given, attributes), [*inputs, anchors]


CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    "TopK, 3 of 192 channels at 136×240": partial(make_top_k, (1, 192, 136, 240), 1, 3),
    "TopK, 1 of 21 channels at 512×512": partial(make_top_k, (1, 21, 512, 512), 1, 1),
    "TopK, 8 of 64 experts for 2,048 tokens": partial(make_top_k, (2048, 64), 1, 8),
    "TopK, 20 of 1,024 neighbours for 1,024 points": partial(make_top_k, (1024, 1024), 1, 20),
    "TopK, 50 of 151,936 tokens": partial(make_top_k, (1, 151936), 1, 50),
    "TopK, 300 of 24,000 queries": partial(make_top_k, (1, 24000), 1, 300),
    "TopK, 2,000 of 182,400 anchors": partial(make_top_k, (1, 182400), 1, 2000),
    "TopK, all of 50,257 tokens": partial(make_top_k, (1, 50257), 1, 50257),
    "NMS, 12,000 boxes, no cap": partial(make_nms, 12000, 1, 1 << 30, 0.5, 1, 0),
    "NMS, 1,000 boxes, 100 kept": partial(make_nms, 1000, 1, 100, 0.05, 1, 0),
    "NMS, 8,400 boxes of 80 classes, few candidates": partial(make_nms, 8400, 80, 100, 0.25, 2000, 0),
    "NMS, 8,400 boxes of 80 classes, many": partial(make_nms, 8400, 80, 300, 0.001, 100, 0),
    "Soft-NMS, 5,000 boxes, 200 kept": partial(make_nms, 5000, 1, 200, 0.05, 1, 0.5),
    "DetectionOutput, 8,732 priors of 21 classes": partial(make_detection_output, 8732, 21, 400, 200, 20),
    "DetectionOutput, the same, few candidates": partial(make_detection_output, 8732, 21, 400, 200, 2000),
    "DetectionOutput, 1,917 priors of 91 classes": partial(make_detection_output, 1917, 91, 100, 100, 20),
    "DetectionOutput, 12,996 priors of 2 classes": partial(make_detection_output, 12996, 2, 400, 200, 20),
}


def measure(name: str, folder: Path) -> list[str]:
    from openvino import opset13

    build, arrays = CASES[name](np.random.default_rng(0))
    parameters = [opset13.parameter(array.shape, np.float32) for array in arrays]
    graph = openvino.Model(build(opset13, *parameters).outputs(), parameters)
    openvino.save_model(graph, xml := folder / "model.xml", compress_to_fp16=False)
    model = twinfer.load(xml, "CPU")
    feed = {port.name: array for port, array in zip(model.inputs, arrays, strict=True)}
    request = openvino.Core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    calls = {
        "ours": lambda: model(feed),
        "theirs": lambda: request.infer(arrays, share_inputs=True, share_outputs=True),
    }
    for ours, theirs in zip(calls["ours"]().values(), calls["theirs"]().to_tuple(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4 if ours.dtype.kind == "f" else 0, atol=1e-6, err_msg=name)
    if model.fallback_layers:
        raise SystemExit(f"{name}: the layer fell back to the reference")
    times = alternate(calls, rounds=5, burst=5)
    ratio = times["ours"] / times["theirs"]
    return [name, *(f"{1e3 * seconds:.2f}" for seconds in times.values()), f"{ratio:.2f}", verdict(ratio, LIMIT)]


def measure_all(names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield measure(name, Path(folder))


def report(names: Sequence[str] = tuple(CASES)) -> None:
    print_table("Selection and detection layers", HEADER, measure_all(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="run only the cases whose names hold this")
    word = parser.parse_args().word
    report([name for name in CASES if word in name])


if __name__ == "__main__":
    main()
