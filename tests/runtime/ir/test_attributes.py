import math
from dataclasses import field
from typing import Literal

import pytest

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.ir.attributes import read_attributes, write_attributes
from twinfer.runtime.ir.opsets import resolve, spelling
from twinfer.runtime.op import Op, op
from twinfer.runtime.ops.registry import definitions


@op()
class Example(Op):
    count: int
    scale: float = 1.0
    flag: bool = True
    auto_broadcast: Literal["none", "numpy"] = "numpy"
    kind: DType | None = None
    sizes: tuple[int, ...] | None = None
    masks: tuple[bool, ...] = ()
    rate: float = field(default=0.0, metadata={"xml": "lambda"})
    output_count: int = field(default=1, metadata={"xml": None})


@pytest.mark.parametrize(
    ("data", "values"),
    [
        ({"scale": "-inf", "lambda": "1e-3"}, {"scale": -math.inf, "rate": 0.001}),
        ({"flag": "False", "masks": "1, 0,TRUE"}, {"flag": False, "masks": (True, False, True)}),
        ({"auto_broadcast": "EXPLICIT", "kind": "I64"}, {"auto_broadcast": "none", "kind": DType.i64}),
        ({"sizes": ""}, {"sizes": ()}),
        ({"sizes": f" -1 , {2**64 - 1}"}, {"sizes": (-1, 2**64 - 1)}),
        ({"flag": "yes", "kind": "dynamic", "scale": "", "output_count": "4", "unknown": "1"}, {}),
    ],
)
def test_attributes_are_read_by_annotation_and_written_back(data, values):
    assert read_attributes(Example, {"count": "3", **data}) == {"count": 3, **values}
    example = Example(count=3, **values)
    assert Example(**read_attributes(Example, write_attributes(example))) == example


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "'count' is missing"),
        ({"count": "1.5"}, "count='1.5': expected a whole number"),
        ({"count": "1e30"}, "64 bits"),
        ({"count": "1", "sizes": "1,,2"}, "sizes='1,,2'"),
        ({"count": "1", "kind": "FP32"}, "kind='FP32': expected one of"),
        ({"count": "1", "auto_broadcast": "wide"}, "expected one of none, numpy"),
    ],
)
def test_a_bad_attribute_is_named(data, cause):
    with pytest.raises(OperandError, match=cause):
        read_attributes(Example, data)


@pytest.mark.parametrize(
    ("written", "opset", "type_name", "version"),
    [
        ("SoftMax", "opset7", "Softmax", 1),
        ("SoftMax", "opset13", "Softmax", 8),
        ("Const", "opset6", "Constant", 1),
        ("MVN", "opset1", "MVN", 2),
        ("LogicalXor", "opset1", "LogicalXor", 2),
        ("GRUCell", "experimental", "GRUCell", 3),
        ("Proposal", "extension", "Proposal", 4),
        ("RMS", "ie_internal_opset", "RMS", 1),
    ],
)
def test_an_opset_names_a_table_and_not_a_version(written, opset, type_name, version):
    definition, found = resolve(written, opset)
    assert (definition.type_name, found) == (type_name, version)
    assert spelling(definition, found)[1] == (opset if type_name == "RMS" else f"opset{version}")


def test_the_annotations_of_every_op_can_be_read():
    for definition in definitions():
        if definition.type_name != "Constant":
            try:
                assert read_attributes(definition, {}) == {}
            except OperandError as error:
                assert "is missing" in str(error)
