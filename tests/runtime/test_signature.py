import numpy as np
import pytest
from building import model

from twinfer.runtime.analysis.signature import Signature, TensorSpec
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Extent

SIGNATURE = Signature((TensorSpec("a", DType.i64, (Extent(1, 4), 2), ("first",)), TensorSpec("b", DType.f32, None)), ())
A, B = np.ones((3, 2), np.int64), np.ones(5, np.float32)


def test_inputs_are_put_in_order_by_any_name():
    assert [array.dtype for array in SIGNATURE.arrange([("b", B), ("first", A)])] == [np.int64, np.float32]


def test_bounds_come_from_the_model():
    x = parameter("x", DType.f32, (Extent(2, 8), 3))
    assert Signature.of(model([x], x)).inputs[0].shape == (Extent(2, 8), 3)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([("a", A)], "missing input 'b'"),
        ([("c", A)], "no input 'c'; its inputs are 'a', 'b'"),
        ([("a", A), ("first", A)], "'a' is given twice"),
        ([("a", B)], "'a' has type float32, but the model takes i64"),
        ([("a", A[0])], "rank is 1, not 2"),
        ([("a", A[:0])], "dimension 0 is 0, not 1..4"),
        ([("a", A[:, :1])], "dimension 1 is 1, not 2"),
    ],
)
def test_a_bad_call_is_named(tensors, words):
    with pytest.raises(InputError, match=words):
        SIGNATURE.arrange(tensors)


@pytest.mark.parametrize(
    ("dtype", "given", "held"),
    [
        (DType.u64, [1, 2**64 - 1], [1, 2**64 - 1]),
        (DType.i8, np.array([1.0, -2.0]), [1, -2]),
        (DType.f32, [1 + 2j], [[1, 2]]),
        (DType.string, ["é", b"\xff"], ["é".encode(), b"\xff"]),
    ],
)
def test_conversion(dtype, given, held):
    converted = TensorSpec("x", dtype, None).convert(given)
    assert (converted.dtype, converted.tolist()) == (dtype.numpy, held)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (DType.u8, [256]),
        (DType.u64, np.array([-1])),
        (DType.i32, [1.5]),
        (DType.i4, np.array([8], np.int8)),
        (DType.f16, [1e6]),
        (DType.f32, ["one"]),
        (DType.f32, [[1], [1, 2]]),
        (DType.string, np.array([1], object)),
    ],
)
def test_conversion_loses_nothing(dtype, given):
    with pytest.raises(InputError, match="'x' cannot be read as"):
        TensorSpec("x", dtype, None).convert(given)
