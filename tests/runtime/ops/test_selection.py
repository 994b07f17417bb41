"""TopK, NMS and DetectionOutput at sizes that take every level of their kernels, and Interpolate's run-time scales."""

import math

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.deadline import Deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError, TwinferError
from twinfer.runtime.executor.program import Program
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.detection import suppression_steps

ANY = Extent()
DEVICES = ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def graph_of(inputs, first_output):
    return model(inputs, *first_output.node.outputs)


def check(executable, graph, inputs):
    outcome = executable.run(inputs)
    assert outcome.fallback_layers == 0
    assert_agree(graph, outcome.outputs, run("REF", graph, inputs).outputs)
    return outcome.outputs


def draw_boxes(rng, *shape):
    """Whole coordinates make every IoU the same in f32 and f64, and many of them exactly a half."""
    corners = rng.integers(0, 60, (*shape, 2))
    return np.concatenate([corners, corners + rng.integers(0, 12, corners.shape)], -1)


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("dtype", [DType.f32, *map(sweep, (DType.u8, DType.u32, DType.i64, DType.u64, DType.f64))])
def test_top_k_is_stable_at_any_length_and_count(name, dtype):
    x, count = parameter("x", dtype, (2, ANY)), parameter("count", DType.i64, ())
    graph = graph_of([x, count], layer("TopK", x, count, axis=1, mode="max", sort="value"))
    executable, rng = device(name).compile(graph), np.random.default_rng(0)
    edges = [np.nan, np.inf, -np.inf, 0.0, -0.0] if dtype.is_float else dtype.limits
    values = np.concatenate([np.array(edges, dtype.numpy), np.arange(50, dtype=dtype.numpy)])
    kernels = set()
    for length, wanted in ((700, 40), (1, 1), (33, 33), (512, 1), (513, 600), (8193, 2000), (70_001, 3000)):
        check(executable, graph, [rng.choice(values, (2, length)), np.array(wanted)])
        kernels.add(len(executable.sources()))
    assert len(kernels) == 1, "a new length or count was compiled"
    check(executable, graph, [rng.choice(values, (2, 4099)), np.array(4099)])


def nms_graph(dtype=DType.f32, **attributes):
    inputs = [parameter("boxes", dtype, (ANY, ANY, 4)), parameter("scores", dtype, (ANY, ANY, ANY))]
    inputs += [parameter("most", DType.i64, ()), *(parameter(x, DType.f32, ()) for x in ("iou", "lowest", "sigma"))]
    inputs = inputs if attributes.get("version", 9) >= 5 else inputs[:-1]
    return graph_of(inputs, layer("NonMaxSuppression", *inputs, **attributes))


def draw_nms_inputs(rng, graph, shape, most, *thresholds):
    dtype = graph.inputs[0].value.dtype
    boxes, scores = draw_boxes(rng, shape[0], shape[2]), rng.integers(-200, 200, shape) / 256
    return [dtype.cast(boxes), dtype.cast(scores), np.array(most), *map(np.float32, thresholds)][: len(graph.inputs)]


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize(
    "attributes",
    [
        {"version": 9},
        sweep({"version": 5, "box_encoding": "center", "sort_result_descending": False, "dtype": DType.f16}),
        sweep({"version": 3}),
        sweep({"version": 4, "dtype": DType.f64}),
    ],
)
def test_nms_keeps_what_the_reference_keeps(name, attributes, monkeypatch):
    monkeypatch.setattr(suppression_steps, "_MEASURES_A_LAUNCH", 1 << 18)
    graph, rng = nms_graph(**attributes), np.random.default_rng(0)
    executable = device(name).compile(graph)
    for shape, most, iou, lowest in (
        ((1, 1, 900), 2**40, 0.5, -1),
        ((2, 20, 900), 40, 0.25, 0.5),
        ((2, 20, 900), 40, 0.25, 2),
        ((1, 2, 33), 32, 1, -1),
        ((3, 1, 1), 5, 0, -1),
        ((1, 3, 40), 5, math.nan, 0),
        ((1, 3, 40), -1, 0.5, 0),
    ):
        check(executable, graph, draw_nms_inputs(rng, graph, shape, most, iou, lowest, 0))


@pytest.mark.sweep
@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("version", [5, 9])
def test_soft_nms_keeps_what_the_reference_keeps(name, version, monkeypatch):
    monkeypatch.setattr(suppression_steps, "_MEASURES_A_LAUNCH", 1 << 16)
    graph, rng = nms_graph(DType.f64, version=version), np.random.default_rng(0)
    executable = device(name).compile(graph)
    for shape, most, lowest in (((1, 2, 300), 2**40, 0.125), ((2, 1, 200), 70, 0), ((1, 1, 100), 100, -0.5)):
        inputs = draw_nms_inputs(rng, graph, shape, most, 0.5, lowest, 0.25)
        inputs[1] += rng.random(shape) / 1000  # or rounding would decide between equal products
        check(executable, graph, inputs)


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("sigma", [0, sweep(0.05)])
def test_nms_looks_past_its_shortlist_when_one_row_uses_that_up(name, sigma):
    """The best boxes of the second class are copies of one. Their number goes from under 4 × 5 to over it."""
    graph, rng = nms_graph(DType.f64, version=9), np.random.default_rng(0)
    executable = device(name).compile(graph)
    for copies in (*range(14, 23), 70):
        inputs = draw_nms_inputs(rng, graph, (1, 2, 100), 5, 0.5, 0, sigma)
        inputs[0][0] = np.arange(100)[:, None] * 2 + [0, 0, 1, 1]
        inputs[0][0, :copies] = inputs[0][0, 0]
        inputs[1][0] = np.linspace(0.1, 0.9, 100), np.linspace(0.9, 0.1, 100)
        check(executable, graph, inputs)
        selected = executable.run(inputs).outputs[0]
        assert selected[selected[:, 1] == 1, 2].tolist() == [0, *range(copies, copies + 4)]


def test_nms_stops_between_its_launches_when_its_caller_leaves(monkeypatch):
    graph, launches, launch = nms_graph(version=9), [], Program.run
    inputs = draw_nms_inputs(np.random.default_rng(0), graph, (1, 1, 500), 500, 0.5, -1, 0)
    monkeypatch.setattr(suppression_steps, "_MEASURES_A_LAUNCH", 1000)
    monkeypatch.setattr(Program, "run", lambda *args: launches.append(1) or launch(*args))
    with pytest.raises(DeadlineError):
        device("CPU").compile(graph).run(inputs, deadline=Deadline(math.inf, lambda: len(launches) >= 3))
    assert len(launches) == 3


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize(
    ("priors", "attributes"),
    [
        (700, {"top_k": 150, "keep_top_k": (100,), "confidence_threshold": 0.25}),
        sweep(ANY, {"top_k": 150, "keep_top_k": (100,), "decrease_label_id": True}),
        sweep(ANY, {"top_k": 5, "keep_top_k": (-1,), "background_label_id": 2}),
        sweep(700, {"keep_top_k": (-1,), "confidence_threshold": 0.5}),
        sweep(700, {"top_k": 3, "keep_top_k": (100,)}),
        sweep(700, {"keep_top_k": (0,)}),
    ],
)
def test_detection_output_breaks_ties_as_the_reference_does(name, priors, attributes):
    rng, scale = np.random.default_rng(0), lambda n: ANY if priors is ANY else n * priors
    shapes = {"deltas": (2, scale(4)), "scores": (2, scale(5)), "priors": (1, 1, scale(4))}
    inputs = [parameter(key, DType.f32, shape) for key, shape in shapes.items()]
    settings = {"nms_threshold": 0.25, "normalized": True, "variance_encoded_in_target": True}
    graph = model(inputs, layer("DetectionOutput", *inputs, **settings, **attributes))
    scores = rng.integers(0, 16, (2, 3500)) / 16
    scores[:, ::97] = np.nan
    arrays = rng.integers(-3, 3, (2, 2800)) / 64, scores, draw_boxes(rng, 700).reshape(1, 1, -1) / 64
    check(device(name).compile(graph), graph, [np.float32(array) for array in arrays])


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("mode", ["linear_onnx", *map(sweep, ("nearest", "cubic", "linear", "bilinear_pillow"))])
@pytest.mark.parametrize("source", ["input", sweep("view"), "shape"])
def test_a_new_scale_compiles_nothing(name, mode, source):
    x, given = parameter("x", DType.f32, (1, 2, ANY, ANY)), parameter("scales", DType.f32, (2,))
    axes = constant("axes", [2, 3])
    sizes = layer("Convert", layer("Gather", layer("ShapeOf", x), axes, 0), destination_type=DType.f32)
    scales = {
        "input": given,
        "view": layer("Reshape", given, constant("flat", [-1]), special_zero=False),
        "shape": layer("Divide", constant("wanted", [30, 41], DType.f32), sizes),
    }[source]
    graph = model([x, given], layer("Interpolate", x, scales, axes, mode=mode, shape_calculation_mode="scales"))
    executable, rng, kernels = device(name).compile(graph), np.random.default_rng(0), set()
    for side, pair in ((8, [2.0001, 1.6]), (9, [2, 3]), (13, [1.333333, 2.7182817]), (7, [4 / 3, 1.5])):
        check(executable, graph, [rng.random((1, 2, side, side + 1), np.float32), np.float32(pair)])
        kernels.add(len(executable.sources()))
    assert len(kernels) == 1
    if source != "shape":
        with pytest.raises(TwinferError, match="finite and not negative, but one is nan"):
            executable.run([np.ones((1, 2, 4, 4), np.float32), np.float32([2, np.nan])])
