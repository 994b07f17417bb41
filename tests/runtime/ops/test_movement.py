"""What the samples cannot show of the movement ops: reuse across lengths, refusals, and answers where OpenVINO errs."""

import itertools

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device, run

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.executor import model as compiled
from twinfer.runtime.graph import Extent

ANY = Extent()
LARGEST, SMALLEST, NAN, INF = 2**63 - 1, -(2**63), np.nan, np.inf
ON_BOTH = pytest.mark.parametrize("name", ["REF", "CPU"])


def applied(name, type_name, *arrays, **attributes):
    """Every output of one op, with each operand an input of the model."""
    arrays = [np.asarray(array) for array in arrays]
    inputs = [parameter(f"x{n}", DType.of(array), (ANY,) * array.ndim) for n, array in enumerate(arrays)]
    return run(name, model(inputs, *layer(type_name, *inputs, **attributes).node.outputs), arrays).outputs


def test_sizes_that_follow_a_length_need_one_program(monkeypatch):
    x = parameter("x", DType.f32, (ANY, 6))
    shape = layer("ShapeOf", x)
    length = layer("Slice", shape, [0], [1], [1])
    scalar = layer("Squeeze", length, [0])
    real = layer("Convert", scalar, destination_type=DType.f32)
    graph = model(
        [x],
        layer("Reshape", x, layer("Concat", length, [-1, 2], axis=0), special_zero=True),
        layer("Slice", x, [1, -1], [LARGEST, SMALLEST], [2, -1]),
        layer("Slice", np.arange(20), [0], length, [1]),
        layer("StridedSlice", x, [-3], [0], [1], begin_mask=(0,), end_mask=(1,)),
        layer("Broadcast", [7], layer("ScatterUpdate", shape, [1], length, 0)),
        layer("Range", 1, scalar, 2, output_type=DType.i32),
        layer("Range", 0, real, 1, output_type=DType.f32),
        layer("Tile", x, layer("Concat", [2], length, axis=0)),
        layer("Pad", x, [1, 0], layer("Subtract", shape, 1), pad_mode="reflect"),
        layer("Roll", x, layer("Negative", length), [1]),
        *layer(
            "VariadicSplit", x, 0, layer("Concat", [-1], layer("Subtract", length, 1), axis=0), output_count=2
        ).node.outputs,
    )
    traces, trace = [], compiled.trace
    monkeypatch.setattr(compiled, "trace", lambda *args: traces.append(args) or trace(*args))
    executable = device("CPU").compile(graph)
    for rows in (5, 2, 3, 40, 17):
        inputs = [np.arange(rows * 6, dtype=np.float32).reshape(rows, 6)]
        assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)
    assert len(traces) == 1


def test_a_slice_takes_what_python_takes_but_never_starts_before_the_axis():
    x = parameter("x", DType.i32, (ANY,))
    bounds = [parameter(name, DType.i64, (1,)) for name in ("start", "stop", "step")]
    executable = device("CPU").compile(model([x, *bounds], layer("Slice", x, *bounds)))
    ends = (SMALLEST, -5, -4, -1, 0, 2, 4, LARGEST)
    for length, *stated in itertools.product((0, 1, 4), ends, ends, (SMALLEST, -3, -1, 1, 2, LARGEST)):
        (taken,) = executable.run([np.arange(length, dtype=np.int32), *np.array(stated)[:, np.newaxis]]).outputs
        assert taken.tolist() == list(range(length))[slice(max(stated[0], -length), *stated[1:])]


ANSWERS = [
    ("Gather", ([1, 2, 3], [3, -3, -4, 2**32, SMALLEST], 0), {}, [[0, 1, 0, 0, 0]]),
    ("Gather", ([1, 2, 3], np.array([2**64 - 1, 2], np.uint64), 0), {}, [[0, 3]]),
    ("GatherElements", ([[1, 2], [3, 4]], [[1, -1, 2]]), {"axis": 1}, [[[2, 2, 0]]]),
    ("GatherND", ([[1, 2, 3]], [[0], [-1], [3]]), {"batch_dims": 1}, [[1, 3, 0]]),
    ("Slice", ([1, 2, 3], [0], np.array([2**64 - 1], np.uint64), [2]), {}, [[1, 3]]),
    ("SliceScatter", ([1, 2, 3, 4, 5], [7, 8, 9], [25], [-25], [-2]), {}, [[9, 2, 8, 4, 7]]),
    ("Pad", ([1, 2, 3], [-1], [2], 9), {}, [[2, 3, 9, 9]]),
    ("Pad", ([1, 2], [-LARGEST], [LARGEST]), {"pad_mode": "edge"}, [[2, 2]]),
    ("Roll", ([[1, 2, 3], [4, 5, 6]], LARGEST, [0, 1]), {}, [[[6, 4, 5], [3, 1, 2]]]),
    ("ReverseSequence", ([[1, 2, 3], [4, 5, 6]], [-2, 7]), {}, [[[1, 2, 3], [6, 5, 4]]]),
    ("Range", (-2.7, 5.9, 2.5), {"output_type": DType.i32}, [[-2, 0, 2, 4]]),
    ("Range", (LARGEST, SMALLEST, -LARGEST), {"output_type": DType.i64}, [[LARGEST, 0, -LARGEST]]),
    ("OneHot", ([2**32, -1, 1], 2, 7, 5), {"axis": 1}, [[[5, 5], [5, 5], [5, 7]]]),
    ("Col2Im", ([[[1, 2], [10, 20]], [[3, 4], [30, 40]]], [1, 3], [1, 2]), {}, [[[[[1, 12, 20]]], [[[3, 34, 40]]]]]),
    ("ScatterUpdate", ([1, 2, 3], [0, 3, 0, -1], [5, 6, 7, 8], 0), {}, [[7, 2, 8]]),
    (
        "ScatterNDUpdate",
        ([[1, 2], [3, 4]], [[0, 2], [-1, 0], [1, 0]], [5, 6, 7]),
        {"reduction": "sub"},
        [[[1, 2], [-10, 4]]],
    ),
    ("ScatterElementsUpdate", ([LARGEST - 9, -4], [0, 1, 2], [2, 1, 9], 0), {"reduction": "mean"}, [[2**62 - 4, -2]]),
    ("NonZero", ([0.0, NAN, -0.0, 1e-300],), {}, [[[1, 3]]]),
    ("NonZero", (3,), {}, [[[0]]]),
    (
        "TopK",
        ([1, NAN, -INF, 0.0, -0.0], 9),
        {"axis": 0, "mode": "min", "sort": "value"},
        [[NAN, -INF, 0, 0, 1], [1, 2, 3, 4, 0]],
    ),
    ("TopK", ([2**62, 2**62 + 1, 2**62 + 1], 2), {"axis": 0, "mode": "max", "sort": "none"}, [[2**62 + 1] * 2, [1, 2]]),
    (
        "ExperimentalDetectronTopKROIs",
        ([[1.0] * 4, [2.0] * 4], [NAN, -5.0]),
        {"max_rois": 3},
        [[[2] * 4, [1] * 4, [0] * 4]],
    ),
    ("Bucketize", ([2**53, 2**53 + 1, LARGEST], [2.0**53, 2.0**63]), {}, [[0, 1, 1]]),
    ("Bucketize", (np.array([0, 2**64 - 1], np.uint64), [-1, 0, LARGEST]), {}, [[1, 3]]),
    ("SearchSorted", ([1, INF, NAN], [NAN, INF, 1]), {}, [[2, 1, 0]]),
    ("SearchSorted", ([1, INF, NAN], [NAN, INF, 1]), {"right_mode": True}, [[3, 2, 1]]),
    ("Unique", ([NAN, 2, NAN, 1],), {}, [[1, 2, NAN], [3, 1, 0], [2, 1, 2, 0], [1, 1, 2]]),
    ("SegmentMax", ([-3, -1, 5, 9], [2, 2, -1, 3], 3), {}, [[0, 0, -1]]),
    ("EmbeddingBagOffsets", ([[-3], [-4]], [0, -1, 2], [0, 2, 9]), {"reduction": "mean"}, [[[-3], [0], [0]]]),
]


@ON_BOTH
@pytest.mark.parametrize(("type_name", "operands", "attributes", "expected"), ANSWERS, ids=[row[0] for row in ANSWERS])
def test_answers_worked_out_by_hand(name, type_name, operands, attributes, expected):
    for actual, wanted in zip(applied(name, type_name, *operands, **attributes), expected, strict=True):
        np.testing.assert_array_equal(actual, np.array(wanted, actual.dtype), strict=True)


def test_topk_of_a_vocabulary_is_stable():
    x, count = parameter("x", DType.f32, (2, ANY)), parameter("k", DType.i64, ())
    best = layer("TopK", x, count, axis=-1, mode="max", sort="value")
    executable = device("CPU").compile(model([x, count], *best.node.outputs))
    for length, k in [(50_257, 50), (32_000, 1), (16_385, 16_385)]:
        scores = np.random.default_rng(k).standard_normal((2, length), np.float32).round(2)
        values, indices = executable.run([scores, np.array(k)]).outputs
        np.testing.assert_array_equal(indices, np.argsort(-scores, kind="stable")[:, :k])
        np.testing.assert_array_equal(values, -np.sort(-scores)[:, :k])


def test_nonzero_follows_the_data_from_call_to_call():
    x = parameter("x", DType.boolean, (ANY, ANY))
    executable = device("CPU").compile(model([x], layer("NonZero", x)))
    for shape, share in [((40, 70), 0.5), ((40, 70), 0), ((2, 256), 1), ((40, 70), 0.01), ((0, 3), 1)]:
        mask = np.random.default_rng(0).random(shape) < share
        outcome = executable.run([mask])
        np.testing.assert_array_equal(outcome.outputs[0], np.nonzero(mask))
        assert outcome.fallback_layers == 0


REFUSALS = [
    ("Reshape", ([4, -1],), {}, "element count"),
    ("Reshape", ([-1, -1],), {}, "one -1"),
    ("Reshape", ([6, 1, 0],), {"special_zero": True}, "copies axis 2"),
    ("Unsqueeze", ([0, -4],), {}, "twice"),
    ("Transpose", ([0, 0],), {}, "no permutation"),
    ("Broadcast", ([2, 1],), {}, "does not broadcast"),
    ("Broadcast", ([3, 2], [1, 0]), {"mode": "explicit"}, "rising order"),
    ("Concat", ([[1, 2]],), {"axis": 0}, "off axis 0"),
    ("Split", (1,), {"num_splits": 2}, "equal pieces"),
    ("VariadicSplit", (1, [4, -1]), {"output_count": 2}, "do not add up"),
    ("Slice", ([0], [1], [0]), {}, "step is 0"),
    ("StridedSlice", ([2], [3]), {"shrink_axis_mask": (1,)}, "outside a shrunk axis"),
    ("Gather", ([0], 2), {}, "outside rank 2"),
    ("GatherND", ([0, 0, 0],), {}, "3 places"),
    ("Pad", ([2, 0], [0, 0]), {"pad_mode": "reflect"}, "1 at most"),
    ("SpaceToBatch", ([1, 2], [0, 0], [0, 0]), {}, "blocks of 2"),
    ("ScatterUpdate", ([0], [1, 2, 3], 0), {}, "shapes of the updates"),
    ("TopK", (-1,), {"axis": 0, "mode": "max", "sort": "value"}, "cannot be negative"),
]


@pytest.mark.parametrize(("type_name", "operands", "attributes", "cause"), REFUSALS, ids=[row[0] for row in REFUSALS])
def test_bad_operands_are_refused_as_soon_as_they_are_known(type_name, operands, attributes, cause):
    x = parameter("x", DType.i64, (2, 3))
    with pytest.raises(ModelError, match=cause):
        infer(model([x], layer(type_name, x, *operands, **attributes)))
    for name in ("REF", "CPU"):
        with pytest.raises(InputError, match=cause):
            applied(name, type_name, np.zeros((2, 3), np.int64), *operands, **attributes)


@pytest.mark.parametrize("name", ["CPU", "GPU"])
@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.sweep)])
def test_many_pieces_of_any_lengths_are_joined_by_one_program(name, count):
    pieces = [parameter(f"x{n}", DType.f32, (ANY, 2)) for n in range(count)]
    executable = device(name).compile(
        model(pieces, layer("Reshape", layer("Concat", *pieces), [-1], special_zero=False))
    )
    kernels = set()
    for period in (3, 5):
        inputs = [np.full((1 + n % period, 2), n, np.float32) for n in range(count)]
        np.testing.assert_array_equal(executable.run(inputs).outputs[0], np.concatenate(inputs).ravel())
        kernels.add(len(executable.sources()))
    assert len(kernels) == 1
