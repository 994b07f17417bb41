"""Narrow floats: the host's rounding and the kernels' are written apart, and must be the same."""

import itertools

import numpy as np
import pytest
from building import layer, model
from running import run

from twinfer.kernels.ir.formats import NF4_LEVELS
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import Extent

NARROW_FLOATS = [DType[name] for name in ("f16", "bf16", "f8e4m3", "f8e5m2", "f8e8m0", "f4e2m1", "nf4")]
DEVICES = ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)]


def converted(device, array, source, *targets):
    x = y = parameter("x", source, (Extent(),))
    for target in targets:
        y = layer("Convert", y, destination_type=target)
    return run(device, model([x], y), [array]).outputs[0]


def every_value(dtype):
    if dtype is DType.nf4:
        return np.array(NF4_LEVELS, np.float32)
    return np.arange(1 << dtype.bits).astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def doubles(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def rising(dtype):
    values = doubles(every_value(dtype))
    return np.unique(values[np.isfinite(values)])


def ties(dtype):
    """Half way between neighbours, and as far beyond the last one."""
    values = rising(dtype)
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    return np.array([-beyond, *(values[:-1] + values[1:]) / 2, beyond])


def assert_same(actual, expected):
    actual, expected = doubles(actual), doubles(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_every_code_is_read_as_the_host_reads_it(device, dtype):
    values = every_value(dtype)
    assert_same(converted(device, values, dtype, DType.f32), values)
    assert_same(dtype.cast(doubles(values)), values)


@pytest.mark.parametrize("source", [DType.f32, DType.f64, DType.i32, DType.u64], ids=str)
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_kernels_round_as_the_host_does_around_every_tie(device, dtype, source):
    middles = source.cast([*ties(dtype), *rising(dtype), 0.0, -0.0, 1e38, -1e38, np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        sides = (
            [np.nextafter(middles, end) for end in (-np.inf, np.inf)] if source.is_float else [middles - 1, middles + 1]
        )
    values = np.concatenate([middles, *sides])
    assert_same(converted(device, values, source, dtype), dtype.cast(values))


@pytest.mark.parametrize("dtype", NARROW_FLOATS[:-1], ids=str)
def test_the_host_rounds_to_nearest_and_a_tie_to_the_even_code(dtype):
    values, middles = rising(dtype), ties(dtype)[1:-1]
    np.testing.assert_array_equal(doubles(dtype.cast(np.nextafter(middles, -np.inf))), values[:-1])
    np.testing.assert_array_equal(doubles(dtype.cast(np.nextafter(middles, np.inf))), values[1:])
    assert not (dtype.cast(middles).view(f"u{dtype.numpy.itemsize}") & 1).any()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("f16", [np.inf, -np.inf, np.nan, 0]),
        ("f8e5m2", [np.inf, -np.inf, np.nan, 0]),
        ("f8e4m3", [np.nan, np.nan, np.nan, 0]),
        ("f8e8m0", [2.0**127, 2.0**-127, np.nan, 2.0**-127]),
        ("f4e2m1", [6, -6, 0, 0]),
        ("nf4", [1, -1, 0, 0]),
    ],
)
def test_values_that_a_type_cannot_hold(name, expected):
    np.testing.assert_array_equal(doubles(DType[name].cast([3e38, -np.inf, np.nan, 0])), expected)


def test_a_wide_integer_is_rounded_once():
    above_a_tie = np.array([2**40 + 2**32 + 1])  # in f32 it would become the tie, and then go down
    assert doubles(DType.bf16.cast(above_a_tie)) == 2**40 + 2**33


def promoted(a, b, **attributes):
    return layer(
        "ConvertPromoteTypes", parameter("a", DType[a], ()), parameter("b", DType[b], (2,)), **attributes
    ).dtype


@pytest.mark.parametrize("case", ["i8 f32 f32", "i32 u8 i32", "boolean u8 u8", "f8e5m2 bf16 bf16"])
def test_safe_promotions(case):
    *operands, common = case.split()
    assert {promoted(*pair).name for pair in itertools.permutations(operands)} == {common}


@pytest.mark.parametrize(
    "case", ["f16 i64 f16", "f64 u64 f64", "i8 u8 i16", "f16 bf16 f32", "f8e4m3 f8e5m2 f16", "u64 i8 f32"]
)
def test_unsafe_promotions_must_be_asked_for(case):
    a, b, common = case.split()
    assert promoted(a, b, promote_unsafe=True) is promoted(b, a, promote_unsafe=True) is DType[common]
    with pytest.raises(ModelError, match="needs promote_unsafe"):
        promoted(a, b)


def test_a_scalar_yields_to_a_tensor_of_its_own_kind():
    as_in_pytorch = {"promote_unsafe": True, "pytorch_scalar_promotion": True, "scalar_inputs": (True, False)}
    assert promoted("i64", "u8", **as_in_pytorch) is DType.u8
    assert promoted("f16", "i8", **as_in_pytorch) is DType.f16
