"""Serving options give the shapes and the numbers that OpenVINO's PrePostProcessor, reshape and set_batch give."""

import numpy as np
import pytest
from building import layer, model
from running import run
from stock_openvino import core

from twinfer.runtime.adaptation.adapt import adapt
from twinfer.runtime.adaptation.options import GraphOptions
from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.boundary import Parameter, constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.control.bodies import Body
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Span
from twinfer.runtime.ops.registry import versions_of

F32 = DType.f32
MEANS = {"mean": [123.675, 116.28, 103.53], "scale": [58.395, 57.12, 57.375]}
COLOURS = {"NV12": "NV12_SINGLE_PLANE", "NV12_2": "NV12_TWO_PLANES", "I420": "I420_SINGLE_PLANE"}
COLOURS |= {"I420_3": "I420_THREE_PLANES"}
TYPES = {"uint8": "u8", "fp32": "f32", "fp16": "f16", "int32": "i32"}


def given(shape, layout=None, dtype=F32, name="x"):
    return Value(Node(name, Parameter(element_type=dtype, shape=shape, layout=layout)))


def negated(shape=(1, 3, 4, 6), layout=None, dtype=F32):
    x = given(shape, layout, dtype)
    return model([x], layer("Negative", x))


def weights(*shape):
    return constant(f"weights{shape}", np.random.default_rng(0).standard_normal(shape), F32)


def openvino_adapted(xml, options):
    """Make the calls that OpenVINO Model Server makes for these options."""
    theirs = core().read_model(xml)
    import openvino as ov

    steps = ov.preprocess.PrePostProcessor(theirs)
    layouts = options.layout if isinstance(options.layout, dict) else {"x": options.layout}
    for port in (*theirs.inputs, *theirs.outputs):
        is_input = port in theirs.inputs
        side = steps.input(port.any_name) if is_input else steps.output(port.any_name)
        if text := layouts.get(port.any_name):
            side.tensor().set_layout(ov.Layout(text.split(":")[0]))
            side.model().set_layout(ov.Layout(text.split(":")[-1]))
        elif is_input and port.node.layout.empty and len(port.partial_shape):
            side.model().set_layout(ov.Layout("N..."))
    if options.color_format:
        sent, taken = (getattr(ov.preprocess.ColorFormat, COLOURS.get(c, c)) for c in options.color_format.split(":"))
        steps.input().tensor().set_color_format(sent)
        steps.input().preprocess().convert_color(taken)
    if options.precision:
        sent, taken = (getattr(ov.Type, TYPES[name]) for name in options.precision.split(":"))
        steps.input().tensor().set_element_type(sent)
        steps.input().preprocess().convert_element_type(taken)
    for key in ("mean", "scale"):
        if numbers := getattr(options, key):
            getattr(steps.input().preprocess(), key)(numbers if len(numbers) > 1 else float(numbers[0]))
    theirs = steps.build()
    if options.shape:
        theirs.reshape(ov.PartialShape(options.shape.strip("()")))
    elif options.batch_size:
        ov.set_batch(theirs, options.batch_size)
    return core().compile_model(theirs, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def assert_as_openvino(graph, folder, atol=1e-4, **options):
    write_model(graph, folder / "model.xml")
    ours = adapt(read_model(folder / "model.xml"), GraphOptions(**options))
    theirs = openvino_adapted(folder / "model.xml", GraphOptions(**options))
    specs = Signature.of(ours).inputs
    assert [(s.shape, s.dtype.numpy) for s in specs] == [
        (tuple(port.shape), port.element_type.to_dtype()) for port in theirs.inputs
    ]
    rng = np.random.default_rng(1)
    is_image = GraphOptions(**options).preprocesses
    inputs = [s.dtype.cast(rng.integers(0, 256, s.shape) if is_image else rng.normal(size=s.shape)) for s in specs]
    for got, wanted in zip(run("REF", ours, inputs).outputs, theirs(inputs).values(), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=atol)


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (negated(), {"layout": "NHWC:NCHW", "color_format": "BGR:RGB", "precision": "uint8:fp32", **MEANS}),
        (negated(), {"layout": "NHWC:NCHW", "shape": "(2,5,7,3)", **MEANS}),
        (negated(), {"layout": "NCHW", "color_format": "RGB:BGR", "mean": [1, 2, 3]}),
        (negated(layout="[N,C,H,W]"), {"batch_size": 2, **MEANS}),
        (negated((1, 4, 6, 3)), {"color_format": "RGB:BGR"}),
        (negated((2, 5)), {"mean": [127.5], "scale": [-2]}),
        (negated(), {"precision": "int32:fp32"}),
        (negated(dtype=DType.i32), {"precision": "uint8:fp32", "scale": [0.25]}),
        (negated((1, 1, 4, 6)), {"layout": "NHWC:NCHW", "color_format": "RGB:GRAY", "mean": [100]}),
        (negated((1, 1, 4, 6)), {"layout": "NHWC:NCHW", "color_format": "BGR:GRAY", "precision": "uint8:fp32"}),
        (negated((1, 3, 4, 6)), {"layout": "N...C:NC..."}),
        (negated((2, 3, 4, 5, 6)), {"layout": "N...C:NC...", "mean": [1, 2, 3]}),
        (negated(), {"layout": "NHWC:NC??"}),
        (negated(), {"layout": "???C:NCHW"}),
        (negated(), {"layout": "N??C:?C??"}),
        (negated(), {"layout": "HWC:NCHW"}),
        (negated(), {"layout": "CHWN:NCHW", "batch_size": 5}),
        (negated(), {"layout": {"y0": "N...C:NC..."}}),
        (negated(), {"layout": {"x": "NHWC:NCHW", "y0": "WHCN:NCHW"}}),
        (negated((5, 1), "[C,N]"), {"batch_size": 3}),
        (negated((5, 2, 1), "[...,N]"), {"batch_size": 3}),
        (negated((5, 1), "[C,N]"), {"layout": "NC", "batch_size": 3}),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_preprocessing_and_layouts(graph, options, tmp_path):
    assert_as_openvino(graph, tmp_path, **options)


@pytest.mark.parametrize("formats", ["NV12:RGB", "NV12_2:BGR", "I420:BGR", "I420_3:RGB"])
def test_yuv_planes(formats, tmp_path):
    assert_as_openvino(negated(layout="[N,C,H,W]"), tmp_path, atol=0.01, color_format=formats, mean=[1, 2, 3])


def test_a_format_that_can_be_on_one_side_only_may_be_written_on_either():
    graph = adapt(negated(layout="[N,C,H,W]"), GraphOptions(color_format="rgb:nv12_2"))
    assert [(spec.name, spec.shape) for spec in Signature.of(graph).inputs] == [
        ("x/Y", (1, 4, 6, 1)),
        ("x/UV", (1, 2, 3, 2)),
    ]


def classifier(target=(1, -1), transposed=False):
    x = given((1, 2, 2, 2))
    features = layer("Reshape", x, list(target))
    rows = layer("Transpose", features, [1, 0]) if transposed else features
    return model([x], layer("MatMul", rows, weights(3, 8), transpose_b=True))


def weights_first():
    x = given((1, 2, 4))
    return model([x], layer("MatMul", weights(3, 8), layer("Reshape", x, [1, 8]), transpose_b=True))


def flattened():
    x = given((1, 6))
    return model([x], layer("Reshape", x, [6]))


def dense_over_tokens():
    x = given((1, 5, 4))
    dense = layer("Add", layer("MatMul", layer("Reshape", x, [-1, 4]), weights(4, 3)), weights(1, 3))
    return model([x], layer("Reshape", dense, [1, 5, 3]))


def lstm_cell(x, hidden, cell):
    return layer("LSTMCell", x, hidden, cell, weights(12, 4), weights(12, 3), weights(12), hidden_size=3)


def one_step():
    x = given((1, 4))
    return model([x], lstm_cell(x, weights(1, 3), weights(1, 3)))


def steps_in_a_loop():
    token, hidden, cell = given((1, 1, 4), name="token"), given((1, 3), name="hidden"), given((1, 3), name="cell")
    step = lstm_cell(layer("Squeeze", token, [1]), hidden, cell).node
    ports = [Port(f"inner{n}", value) for n, value in enumerate([token, hidden, cell, *step.outputs])]
    loop = versions_of("TensorIterator")[1](
        body=Body(Graph(tuple(ports[:3]), tuple(ports[3:]))),
        inputs=(BodyInput(0, Span(1)), BodyInput(1, carried=0), BodyInput(2, carried=1)),
        outputs=(BodyOutput(0),),
    )
    x = given((1, 5, 4))
    return model([x], Value(Node("loop", loop, (x, weights(1, 3), weights(1, 3)))))


def positions():
    x = given((1, 8))
    counted = layer("Broadcast", constant("positions", [list(range(8))]), layer("ShapeOf", x), mode="bidirectional")
    return model([x], layer("Add", x, layer("Convert", counted, destination_type=F32)))


def with_inputs_that_have_no_batch():
    x, gain, bias = given((1, 3)), given((), name="gain"), given((3,), "[C]", name="bias")
    return model([x, gain, bias], layer("Add", layer("Multiply", x, gain), bias))


@pytest.mark.parametrize(
    "graph",
    [
        classifier(),
        classifier((1, 8)),
        weights_first(),
        flattened(),
        dense_over_tokens(),
        one_step(),
        steps_in_a_loop(),
        with_inputs_that_have_no_batch(),
    ],
    ids=["flatten", "fixed flatten", "weights first", "vector", "tokens", "cell", "loop", "no batch"],
)
def test_a_batch_size_relaxes_hard_coded_sizes(graph, tmp_path):
    assert_as_openvino(graph, tmp_path, batch_size=4)


@pytest.mark.parametrize(
    ("graph", "shape"), [(classifier(), "(3,2,2,2)"), (classifier((8, 1), True), "(2,2,2,2)"), (positions(), "(2,11)")]
)
def test_a_shape_relaxes_hard_coded_sizes(graph, shape, tmp_path):
    assert_as_openvino(graph, tmp_path, shape=shape)


def whole_sequence():
    x = given((1, 5, 4))
    operands = weights(1, 1, 3), weights(1, 1, 3), [5], weights(1, 12, 4), weights(1, 12, 3), weights(1, 12)
    return model([x], layer("LSTMSequence", x, *operands, hidden_size=3, direction="forward"))


@pytest.mark.parametrize("options", [{"batch_size": "auto"}, {"max_batch_size": 8}], ids=str)
@pytest.mark.parametrize("build", [classifier, dense_over_tokens, steps_in_a_loop, whole_sequence])
def test_each_row_of_a_dynamic_batch_is_what_it_is_alone(build, options):
    graph = build()
    rows = np.random.default_rng(0).normal(size=(3, *Signature.of(graph).inputs[0].shape)).astype(np.float32)
    alone = np.concatenate([run("REF", graph, [row]).outputs[0] for row in rows])
    together = run("CPU", adapt(graph, GraphOptions(**options)), [np.concatenate(rows)]).outputs[0]
    np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-5)


def test_proposals_of_a_batch_take_the_first_images_size():
    inputs = [given(shape, name=f"x{n}") for n, shape in enumerate([(1, 2, 2, 2), (1, 4, 2, 2), (1, 3)])]
    counts = {"base_size": 4, "pre_nms_topn": 4, "post_nms_topn": 2, "feat_stride": 4, "min_size": 1}
    facts = layer("Reshape", inputs[2], [3])
    graph = model(inputs, layer("Proposal", *inputs[:2], facts, nms_thresh=0.7, ratio=(1.0,), scale=(1.0,), **counts))
    rng = np.random.default_rng(0)
    one = [rng.random((1, 2, 2, 2), np.float32), rng.random((1, 4, 2, 2), np.float32), np.float32([[9, 9, 1]])]
    both = run("REF", adapt(graph, GraphOptions(batch_size=2)), [x.repeat(2, 0) for x in one]).outputs[0]
    np.testing.assert_array_equal(both[:, 1:], np.tile(run("REF", graph, one).outputs[0][:, 1:], (2, 1)))


def two_inputs():
    a, b = parameter("a", F32, (1,)), parameter("b", F32, (1,))
    return model([a, b], layer("Add", a, b))


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        (negated(), {"mean": [1, 2, 3]}, "'mean' needs the channels of input 'x'"),
        (negated(), {"layout": "NCHW", "scale": [1, 2]}, "'scale' needs 2 channels"),
        (negated((1, 3, 3, 3)), {"layout": "HWC", "mean": [1, 2, 3]}, "'mean' needs the channels"),
        (negated(dtype=DType.i32), {"mean": [1]}, "'mean' needs floating-point"),
        (negated(), {"color_format": "BGR:RGB"}, "'color_format' needs 3 channels"),
        (negated(), {"layout": "NCHW", "color_format": "GRAY:RGB"}, "'color_format' needs 1 channels"),
        (negated(), {"color_format": "RGB"}, "'color_format' is 'RGB'"),
        (negated(), {"precision": "fp16"}, "'precision' is 'fp16'"),
        (two_inputs(), {"scale": [2]}, "one input"),
        (negated(), {"layout": "NHWD:NCHW"}, "'layout' does not suit 'x'.*same axes"),
        (negated(), {"layout": "NHW:NWH"}, "'layout' does not suit 'x'.*rank 4"),
        (negated(), {"layout": "NNHW:NCHW"}, "'layout' does not suit 'x'.*once"),
        (negated(None), {"layout": "N...C:NC..."}, "rank is unknown"),
        (negated(), {"layout": {"y0": "CN:NC"}}, "'layout' does not suit 'y0'"),
        (negated((3, Extent()), "[C,W]"), {"batch_size": 2}, "no input has a batch dimension"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(graph, options, cause):
    with pytest.raises(ModelError, match=cause):
        adapt(graph, GraphOptions(**options))
