"""Numeric ops where OpenVINO cannot be the judge, against values worked out by hand or from the specification."""

import itertools
import math

import numpy as np
import pytest
from building import layer, model
from running import device, run

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, ModelError, OperandError
from twinfer.runtime.graph import Extent

on_both = pytest.mark.parametrize("name", ["REF", "CPU"])
NAN, INF = math.nan, math.inf


def f32(values):
    return np.array(values, np.float32)


def outputs(name, type_name, *operands, **attributes):
    arrays = [np.asarray(x) for x in operands]
    inputs = [parameter(f"x{n}", DType.of(x), x.shape) for n, x in enumerate(arrays)]
    return run(name, model(inputs, *layer(type_name, *inputs, **attributes).node.outputs), arrays).outputs


def result(name, type_name, *operands, **attributes):
    return outputs(name, type_name, *operands, **attributes)[0]


@on_both
@pytest.mark.parametrize(
    ("type_name", "operands", "attributes", "expected"),
    [
        ("Divide", ([-(2**63), 5, 2**62 + 1], [-1, 0, -2]), {}, [-(2**63), 0, -(2**61) - 1]),
        ("Divide", ([-(2**63), 5, 2**62 + 1], [-1, 0, -2]), {"m_pythondiv": False}, [-(2**63), 0, -(2**61)]),
        ("Mod", ([-(2**63), 5, -(2**62) - 1], [-1, 0, 4]), {}, [0, 0, -1]),
        ("FloorMod", ([-(2**63), 5, -(2**62) - 1], [-1, 0, 4]), {}, [0, 0, 3]),
        ("Power", ([3, 2, -1, -1, 7, 0, 0], [39, 64, -3, -4, -1, -1, 0]), {}, [3**39, 0, -1, 1, 0, 0, 1]),
        ("Sqrt", ([7, -4, 2**62 + 2**31, 2**62 + 2**31 + 1],), {}, [3, 0, 2**31, 2**31 + 1]),
        ("Atanh", ([-5, 0, 1],), {}, [-(2**63), 0, 2**63 - 1]),
        ("Exp", ([-3, 1, 7, 99],), {}, [0, 3, 1097, 2**63 - 1]),
        ("BitwiseLeftShift", ([1, 1, 1], [40, 64, -1]), {}, [2**40, 0, 0]),
        ("BitwiseRightShift", ([-8, -8, 8], [1, 99, 99]), {}, [-4, -1, 0]),
        ("Clamp", ([-9, 2**53 + 1],), {"min": -2.5, "max": 1e300}, [-2, 2**53 + 1]),
        ("ReduceMean", (np.int8([[127, 127, 126], [-3, -4, -4]]), 1), {}, [126, -3]),
        ("ReduceL2", (np.int8([[60, 80], [-2, 3]]), 1), {}, [100, 4]),
        ("ReduceMax", (np.zeros((1, 0), np.float32), 1), {}, [-INF]),
        ("ReduceL1", (f32([-1, 2]), np.zeros(0, int)), {}, [1, 2]),
        ("CumSum", ([2**53, 1, 1],), {"exclusive": True}, [0, 2**53, 2**53 + 1]),
        ("Einsum", ([[2**53, 0], [9, 1]], [1, 2]), {"equation": "ii, j"}, [2**53 + 1, 2**54 + 2]),
        ("Round", (f32([0.49999997, -2.5, 8388609]),), {"mode": "half_away_from_zero"}, [0, -3, 8388609]),
        ("FakeQuantize", (f32([0.25, 0.26]), *f32([0.25, 0.25, -1, 1])), {"levels": 2}, [-1, 1]),
        ("FakeQuantize", (f32([0.9, -0.3]), *f32([1, -1, 0, 3])), {"levels": 4}, [0, 2]),
        ("FakeQuantize", (f32([0, NAN]), *f32([-0.7, 0.7, -128, 127])), {"levels": 256}, [0, NAN]),
        ("FakeConvert", (f32([INF, -1e4, 1.07, NAN]), f32(1)), {}, [448, -448, 1.125, NAN]),
        ("NormalizeL2", (f32([-2, 0]), np.zeros(0, int)), {"eps": 0.1, "eps_mode": "add"}, [1, 0]),
        (
            "LRN",
            (f32([2] * 5), [0]),
            {"alpha": 1.0, "beta": 1.0, "bias": 1.0, "size": 2},
            f32([2 / 3] * 5),
        ),
        ("RMS", (f32([[1, -7]]), f32([4, 8])), {"epsilon": 39.0}, [[0.5, -7]]),
        ("Inverse", (f32([[[1, 2], [2, 4]], [[0, 2], [4, 0]]]),), {}, [[[NAN] * 2] * 2, [[0, 0.25], [0.5, 0]]]),
        ("GroupedMatMul", ([[1], [2], [3]], [[[10]], [[7]], [[100]]], [1, 1, 2]), {}, [[10], [200], [0]]),
        ("Histc", (f32([[1, 2], [1, 4]]),), {"bins": 4}, [2, 1, 0, 1]),
        ("IRDFT", (f32([[4, 9], [0, -2]]), [0], [4]), {}, [1, 2, 1, 0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_known_values(name, type_name, operands, attributes, expected):
    np.testing.assert_array_equal(result(name, type_name, *operands, **attributes), expected)


@on_both
def test_erfinv_is_accurate_in_the_tail(name):
    x = 1 - np.array([1e-3, 1e-9, 2**-53])
    np.testing.assert_allclose([math.erfc(y) for y in result(name, "ErfInv", x)], 1 - x, rtol=1e-12)


@pytest.mark.parametrize("length", [3 * 2**15, 100_003])
def test_a_long_transform_finds_a_pure_tone(length):
    phase = 2 * np.pi * (np.arange(length) * 31_337 % length) / length
    spectrum = result("CPU", "DFT", f32(np.stack([np.cos(phase), np.sin(phase)], -1)), [0]) / length
    spectrum[31_337, 0] -= 1
    assert np.abs(spectrum).max() < 2e-6


def test_nearby_signal_lengths_share_their_kernels():
    x = parameter("x", DType.f32, (Extent(),))
    executable, sources = device("CPU").compile(model([x], layer("RDFT", x, [0]))), []
    for length in (70, 97, 128):
        signal = f32(np.random.default_rng(length).standard_normal(length))
        spectrum = executable.run([signal]).outputs[0]
        np.testing.assert_allclose(spectrum[:, 0] + 1j * spectrum[:, 1], np.fft.rfft(signal), atol=1e-4)
        sources.append(len(executable.sources()))
    assert len(set(sources)) == 1


@on_both
def test_a_centred_istft_gives_the_signal_back(name):
    signal, window = f32(np.arange(20)), f32([1, 2, 3, 2, 1])
    spectra = result(name, "STFT", np.pad(signal, 2), window, 5, 2, transpose_frames=True)
    np.testing.assert_allclose(result(name, "ISTFT", spectra, window, 5, 2, center=True), signal[:19], atol=1e-5)


@on_both
def test_the_indexer_ranks_the_blocks_that_each_query_can_see(name):
    keys = f32([[[1], [-5], [3], [3]]])  # the scores are 1, 0, 3 and 3
    blocks, counts = outputs(
        name, "SparseAttentionIndexer", np.ones((1, 1, 9, 1), "f"), keys, [8], key_block_size=2, token_budget=4
    )
    expected = [[-1, -1]] * 2 + [[0, -1]] * 2 + [[0, 1]] * 2 + [[2, 0]] * 2 + [[2, 3]]
    assert (blocks[0, 0].tolist(), counts[0, 0].tolist()) == (expected, [0, 0, 1, 1, 2, 2, 2, 2, 2])


@on_both
def test_sparse_attention_averages_its_blocks_its_tail_and_its_sink(name):
    query, key = np.zeros((1, 1, 2, 1), "f"), np.zeros((1, 1, 6, 1), "f")
    value = f32([NAN, 1, 2, 4, 8, 16]).reshape(key.shape)  # the first is padding
    operands = query, key, value, [[[[1], [0]]]], [[[1, 1]]], [5], f32(1), f32([0])
    actual = result(name, "SparseAttention", *operands, key_block_size=2)
    np.testing.assert_allclose(actual.ravel(), [(4 + 8) / 3, (1 + 2 + 16) / 4], rtol=1e-6)
    operands = query, key, value, [[[[2]]]], [[[1]]], [5]
    actual = result(name, "SparseAttention", *operands, key_block_size=2, query_block_size=2, causal=False)
    np.testing.assert_allclose(actual.ravel(), [16, 16], rtol=1e-6)


@on_both
def test_block_keys_do_not_depend_on_how_tokens_are_split_into_calls(name):
    keys = f32([[[0, 2], [2, 12], [9, 1], [5, 1], [6, 6]]])  # the blocks' means are (1, 7) and (7, 1)
    cos, sin = (f32([[[v, v] for v in values]]) for values in ([1, 9, 0, 9, 0.5], [0, 9, 1, 9, 0.25]))
    for cuts in ([0, 5], [0, 3, 4, 5]):
        blocks, waiting, rope = np.zeros((1, 0, 2), "f"), np.zeros((1, 1, 2), "f"), np.zeros((1, 4), "f")
        for start, end in itertools.pairwise(cuts):
            new_keys, new_cos, new_sin = (x[:, start:end] for x in (keys, cos, sin))
            operands = new_keys, blocks, [end], new_cos, new_sin, f32([5, 10]), waiting, rope
            blocks, waiting, rope = outputs(name, "QSAPrepare", *operands, key_block_size=2)
        np.testing.assert_allclose(blocks, [[[1, 14], [-2, 7]]], rtol=1e-6)
        assert (waiting.tolist(), rope.tolist()) == ([[[6, 6]]], [[0.5, 0.5, 0.25, 0.25]])


def test_random_numbers_are_those_in_the_specification():
    seeds = {"global_seed": 80, "op_seed": 100}
    doubles = result("REF", "RandomUniform", [2, 2], 2.0, 10.0, output_type=DType.f64, **seeds)
    np.testing.assert_allclose(doubles, [[5.65927959, 4.23122376], [2.67008206, 2.36423758]])
    whole = result("REF", "RandomUniform", [6], np.int32(50), np.int32(100), output_type=DType.i32, **seeds)
    assert whole.tolist() == [65, 70, 56, 59, 82, 92]


def test_without_a_seed_each_call_draws_anew():
    first, second = (result("REF", "RandomUniform", [4], 0.0, 1.0, output_type=DType.f64) for _ in range(2))
    assert (first != second).all()


def test_classes_are_drawn_as_often_as_they_are_likely():
    attributes = {"convert_type": DType.i32, "global_seed": 1}
    drawn = result("REF", "Multinomial", f32([[1, 0, 3]]), 4000, with_replacement=True, log_probs=False, **attributes)
    np.testing.assert_allclose(np.bincount(drawn[0]), [1000, 0, 3000], rtol=0.1)
    drawn = result("REF", "Multinomial", f32([[0, 2e3, 1e3]]), 3, with_replacement=False, log_probs=True, **attributes)
    assert drawn.tolist() == [[1, 2, 0]]


@on_both
@pytest.mark.parametrize(
    ("type_name", "operands", "attributes", "words"),
    [
        ("Add", (f32([1, 2]), f32([1])), {"auto_broadcast": "none"}, "auto_broadcast is none"),
        ("Add", (f32([1]), f32([1, 2])), {"auto_broadcast": "pdpd"}, "does not broadcast to"),
        ("MatMul", (f32([1, 2]), f32([1])), {}, "inner sizes"),
        ("ReduceSum", (f32([1]), 1), {}, "axis 1 is outside rank 1"),
        ("Einsum", (f32([[1, 2]]),), {"equation": "ii"}, "axes with one label"),
        ("Einsum", (f32([1]),), {"equation": "i->j"}, "no input has"),
        ("Histc", (f32([1, NAN]),), {}, "must be finite"),
        ("DFT", (f32([[1, 2]]), [0], [-2]), {}, "length -2"),
        ("STFT", (f32([1, 2]), f32([1]), 2, 0), {}, "must be positive"),
        ("RandomUniform", ([1], 3, 3), {"output_type": DType.i64}, "below maxval"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_operands_are_named(name, type_name, operands, attributes, words):
    with pytest.raises((InputError, ModelError, OperandError), match=words):
        result(name, type_name, *operands, **attributes)
