"""Every op's samples: CPU and GPU against REF, and REF against OpenVINO.

All are part of the full sweep. The quick run takes a spread of them, thinnest on the slow-building GPU.
"""

import zlib

import pytest
from running import TOLERANCES, assert_agree, device, run

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.registry import definitions
from twinfer.runtime.ops.samples import variants

VARIANTS = [variant for definition in definitions() for variant in variants(definition)]


def in_first_type(variant):
    return variant.dtype is (variant.sample.types or variant.definition.types)[0]


def sampled(one_in, among=VARIANTS, always=lambda variant: False):
    return [
        pytest.param(
            v, id=str(v), marks=() if always(v) or zlib.crc32(str(v).encode()) % one_in == 0 else pytest.mark.sweep
        )
        for v in among
    ]


def check_against_reference(name, variant):
    # A variant in its first type runs both ways; in the others, each way takes a half.
    ways = [False, True] if in_first_type(variant) and name == "CPU" else [zlib.crc32(str(variant).encode()) >> 16 & 1]
    for dynamic in ways:
        graph, inputs = variant.case(dynamic)
        executable = device(name).compile(graph)
        outcome = executable.run(inputs)
        assert_agree(graph, outcome.outputs, run("REF", graph, inputs).outputs)
        has_strings = any(DType.string in node.dtypes for node in graph.nodes)
        if (variant.definition.lower or variant.definition.drive) and not has_strings:
            assert outcome.fallback_layers == 0
        if variant.definition.lower and not has_strings and any(output.size for output in outcome.outputs):
            assert executable.sources(), "no kernel was built, so the reference was compared with itself"


@pytest.mark.parametrize("variant", sampled(16, always=lambda v: v.number == 0 and in_first_type(v)))
def test_CPU_agrees_with_the_reference(variant):
    check_against_reference("CPU", variant)


@pytest.mark.parametrize("variant", sampled(64))
def test_GPU_agrees_with_the_reference(variant):
    check_against_reference("GPU", variant)


@pytest.mark.parametrize("variant", sampled(1, filter(in_first_type, VARIANTS)))
def test_a_written_sample_reads_back_with_the_shapes_it_gives(variant, tmp_path):
    graph, inputs = variant.case()
    expected = run("REF", graph, inputs).outputs
    write_model(graph, tmp_path / "model.xml")
    read = read_model(tmp_path / "model.xml")
    assert_agree(graph, run("REF", read, inputs).outputs, expected)
    for model in (read, variant.case(dynamic=True).graph):
        inferred = infer(model)
        for port, output in zip(model.outputs, expected, strict=True):
            if (shape := inferred.declared(port.value)) is not None:
                assert all(a == b for a, b in zip(shape, output.shape, strict=True) if isinstance(a, int))


@pytest.mark.parametrize("variant", sampled(2, [v for v in VARIANTS if in_first_type(v) and not v.sample.differs]))
def test_the_reference_agrees_with_openvino(variant, stock_openvino, tmp_path):
    graph, inputs = variant.case()
    expected = run("REF", graph, inputs).outputs
    if any(array.size == 0 for array in (*inputs, *expected)):
        pytest.skip("empty tensors kill OpenVINO's CPU plugin in some ops")
    write_model(graph, tmp_path / "model.xml")
    actual = stock_openvino(tmp_path / "model.xml", inputs)
    actual = [port.value.dtype.cast(array) for port, array in zip(graph.outputs, actual, strict=True)]
    assert_agree(graph, actual, expected, max(1e-4, TOLERANCES.get(variant.dtype, 0)))


def test_no_sample_folds_away():
    lowered = (v for v in VARIANTS if v.definition.lower and v.definition.foldable and in_first_type(v))
    assert [str(v) for v in lowered if all(feed.is_constant for feed in v.sample.feeds)] == []


def test_every_op_has_samples():
    bare = {definition.type_name for definition in definitions() if not definition.samples}
    assert bare <= {"Parameter", "Constant"}


@pytest.fixture(scope="module")
def stock_openvino():
    from stock_openvino import core

    def infer_with_it(xml, inputs):
        compiled = core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
        outputs = compiled([x.astype(bytes) if x.dtype == object else x for x in inputs], decode_strings=False)
        return outputs.to_tuple()

    return infer_with_it
