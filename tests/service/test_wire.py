import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from twinfer.runtime import packing
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError
from twinfer.service import documents
from twinfer.service.datatypes import DATATYPES, datatype_named
from twinfer.service.schemas.inference import InferRequest
from twinfer.service.schemas.tensors import TypedTensor
from twinfer.service.wire import binary_data, json_data, tensors

TYPED = TypeAdapter(TypedTensor)


def read(data, datatype, shape=None, payload=b""):
    """`data` is JSON text."""
    shape = [len(json.loads(data))] if shape is None else shape
    text = f'{{"inputs": [{{"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}]}}'
    (tensor,) = documents.parse(text.encode(), InferRequest).inputs
    return tensors.decode(tensor, tensors.Payload(memoryview(payload)))[1]


def written(array, datatype):
    return documents.dump(json_data.encode(array, datatype_named(datatype))).decode()


def test_the_datatypes_have_the_protocols_names_and_irs():
    assert {datatype.name for datatype in DATATYPES} == {
        *[
            "BOOL",
            "BYTES",
            "FP16",
            "BF16",
            "FP32",
            "FP64",
            "FP8E4M3",
            "FP8E5M2",
            "FP8E8M0",
            "FP4E2M1",
            "NF4",
            "COMPLEX64",
            "COMPLEX128",
        ],
        *(f"INT{bits}" for bits in (4, 8, 16, 32, 64)),
        *(f"UINT{bits}" for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)),
    }
    assert [datatype_named(name).name for name in ("i64", "u16", "f32", "boolean")] == [
        "INT64",
        "UINT16",
        "FP32",
        "BOOL",
    ]


@pytest.mark.parametrize("datatype", [d for d in DATATYPES if d.element is not DType.string], ids=lambda d: d.name)
def test_any_bit_pattern_survives_json_and_binary(datatype):
    raw = np.random.default_rng(0).integers(0, 2 if datatype.name == "BOOL" else 256, 768, np.uint8)
    shape = [len(raw) * 8 // datatype.element.bits // (1 + datatype.paired)]
    array = binary_data.decode(raw.data, datatype, shape)
    assert binary_data.encode(array, datatype) == raw.data
    text = written(array, datatype.name)
    TYPED.validate_python({"name": "x", "datatype": datatype.name, "shape": shape, "data": json.loads(text)})
    again = read(text, datatype.name, shape)
    assert again.dtype == datatype.element.numpy
    assert datatype.element.is_float or again.tolist() == array.tolist()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(again.astype(np.float64), array.astype(np.float64))


@pytest.mark.parametrize(
    ("data", "datatype", "values"),
    [
        ("[18446744073709551615, 1, 9007199254740993]", "UINT64", [2**64 - 1, 1, 2**53 + 1]),
        ("[-9223372036854775808, 9223372036854775807, 1.0, 1e3]", "i64", [-(2**63), 2**63 - 1, 1, 1000]),
        ("[18446744073709551615, 2.0]", "UINT64", [2**64 - 1, 2]),
        ("[true, false, 1, 0]", "BOOL", [True, False, True, False]),
        ('[Infinity, "-Infinity", 65504, 1]', "FP16", [np.inf, -np.inf, 65504, 1]),
        ('["", "\\u65e5", "NaN"]', "BYTES", [b"", "日".encode(), b"NaN"]),
        ("[[1, 2], [3, -4]]", "COMPLEX64", [[1, 2], [3, -4]]),
    ],
)
def test_values_are_read_exactly(data, datatype, values):
    assert read(data, datatype).tolist() == values


def test_nan_is_read_bare_quoted_or_as_null_and_written_quoted():
    assert np.isnan(read('[NaN, "NaN", null]', "FP32")).all()
    specials = np.array([np.nan, np.inf, -np.inf, 0.1, -0.0], np.float32)
    assert written(specials, "FP32") == '["NaN","Infinity","-Infinity",0.1,-0.0]'
    assert written(specials[:4], "COMPLEX64") == '[["NaN","Infinity"],["-Infinity",0.10000000149011612]]'


@pytest.mark.parametrize(
    ("value", "datatype"),
    [
        *[(value, "UINT8") for value in ("256", "-1", "1.5", "true", '"1"', "null", "NaN", "{}", "1e999")],
        ("18446744073709551616", "UINT64"),
        ("9223372036854775808", "INT64"),
        ("-9223372036854775809", "INT64"),
        ("9007199254740993.0", "INT64"),
        ("8", "INT4"),
        ("2", "UINT1"),
        ("2", "BOOL"),
        ("65520", "FP16"),
        ("1e39", "FP32"),
        ("1e39", "BF16"),
        ("1e999", "FP64"),
        ("1" + "0" * 400, "FP64"),
        ('"1.5"', "FP32"),
        ("true", "FP32"),
        ("500", "FP8E4M3"),
        ("Infinity", "FP8E4M3"),
        *[(value, "FP8E8M0") for value in ("-1", "0", "1e39", "Infinity")],
        ("7", "FP4E2M1"),
        ("NaN", "FP4E2M1"),
        ("1.5", "NF4"),
    ],
)
def test_a_value_that_the_datatype_cannot_hold_is_refused_by_its_index(value, datatype):
    with pytest.raises(InputError, match=f"tensor 'x': element 1 is .* which {datatype} cannot hold"):
        read(f"[1, {value}, 1]", datatype)


@pytest.mark.parametrize("data", ["[1,2,3,4,5,6]", "[[1,2,3],[4,5,6]]", "[[[1,2,3],[4,5,6]]]"])
def test_data_may_be_flat_or_nested(data):
    assert read(data, "INT8", [1, 2, 3]).tolist() == [[[1, 2, 3], [4, 5, 6]]]


@pytest.mark.parametrize(
    ("data", "shape", "cause"),
    [
        ("[1,2,3]", [2, 2], "has 3 elements, but shape .2, 2. takes 4"),
        ("[[1,2],[3,4],[5,6]]", [2, 3], "nested as .3, 2."),
        ("[[1,2,3],[4]]", [2, 2], "ragged"),
        ("[[1,2],3]", [2, 2], "ragged"),
        ("[[[1]]]", [1], "nested deeper"),
        ("[]", [0, 2**62, 2**62], "too large"),
        ("[]", [-1], "greater than or equal to 0"),
        ("null", [1], "neither `data` nor"),
    ],
)
def test_data_must_follow_the_shape(data, shape, cause):
    with pytest.raises(InputError, match=cause):
        read(data, "INT8", shape)


def test_scalars_and_empty_tensors():
    assert [read(data, "INT8", []).shape for data in ("[7]", "7")] == [(), ()]
    assert [read(data, "FP32", [2, 0]).shape for data in ("[]", "[[],[]]", "null")] == [(2, 0)] * 3
    assert written(np.array(7, np.int8), "INT8") == "[7]"


def test_binary_layouts():
    assert bytes(binary_data.encode(np.array([-8, 7, 1], np.int8), datatype_named("INT4"))) == b"\x78\x01"
    assert bytes(binary_data.encode(np.array([1, 0, 1], np.uint8), datatype_named("UINT1"))) == b"\xa0"
    assert read("null", "COMPLEX64", [1], struct.pack("<2f", 1, -2)).tolist() == [[1, -2]]
    assert read("null", "BYTES", [2], b"\2\0\0\0\xff\0\0\0\0\0").tolist() == [b"\xff\0", b""]
    assert packing.byte_size(DType.u3, 3) == binary_data.size_of(datatype_named("UINT3"), [3]) == 2


@pytest.mark.parametrize(
    ("datatype", "payload", "cause"),
    [("BOOL", b"\2", "0 or 1"), ("BYTES", b"\5\0\0\0ab", "past the end"), ("BYTES", b"\0", "past the end")],
)
def test_bad_bytes_are_refused(datatype, payload, cause):
    with pytest.raises(InputError, match=cause):
        read("null", datatype, [1], payload)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_json_may_be_saved_in_any_unicode_encoding(encoding):
    assert documents.parse('{"id": "é",\r\n"inputs": []}'.encode(encoding), InferRequest).id == "é"


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_json_is_refused(depth):
    with pytest.raises(LimitError, match="deeper than the limit of 100"):
        documents.parse(b'{"inputs": [], "x": ' + b"[" * depth + b"]" * depth + b"}", InferRequest)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3),
)


@settings(max_examples=200, deadline=None)
@given(ANY_JSON, st.sampled_from(DATATYPES), st.lists(st.integers(0, 3), max_size=2))
def test_any_data_gives_the_stated_tensor_or_a_refusal(data, datatype, shape):
    try:
        array = read(json.dumps(data), datatype.name, shape)
    except InputError:
        return
    assert (array.shape, array.dtype) == (datatype.held_shape(shape), datatype.element.numpy)


@pytest.mark.parametrize("data", ["[[1, 2]]", "[1, 2]"])
def test_a_complex_scalar_is_read_as_it_is_written(data):
    array = read(data, "COMPLEX64", [])
    assert (array.tolist(), written(array, "COMPLEX64")) == ([1, 2], "[[1.0,2.0]]")
