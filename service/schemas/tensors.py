"""Tensors in requests and replies.

Pydantic checks a tensor's header, and `wire.json_data` its elements. The schemas by datatype say
in the OpenAPI document what the latter accepts.
"""

import functools
import math
import operator
from types import GenericAlias
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, create_model, field_validator

from twinfer.runtime import limits
from twinfer.runtime.dtypes import DType
from twinfer.service.datatypes import DATATYPES, SPELLINGS, Datatype

_MAX_ELEMENTS = 1 << 56
_MAX_TENSORS = 65536
_LITERAL: Any = Literal


class Schema(BaseModel):
    """Unknown keys are ignored, as stock clients add their own."""

    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number, not true or false")
    return value


Count = Annotated[NonNegativeInt, BeforeValidator(_not_boolean)]
Shape = Annotated[list[Count], Field(max_length=limits.RANK)]


class TensorParameters(Schema):
    binary_data_size: Count | None = None
    """In place of `data`, the tensor takes this many of the bytes after the JSON."""
    shared_memory_region: None = None
    """Triton's shared memory extension is not offered."""


class TensorHeader(Schema):
    name: str
    shape: Shape
    """A complex tensor has its logical shape, without the pair."""
    parameters: TensorParameters | None = None

    @field_validator("shape")
    @classmethod
    def _addressable(cls, shape: list[int]) -> list[int]:
        if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise ValueError("its dimensions are too large")
        return shape


class Tensor(TensorHeader):
    datatype: str
    data: Any = None


class _Typed(TensorHeader):
    # Looking for docstrings would parse this file again for each datatype, at every start.
    model_config = ConfigDict(use_attribute_docstrings=False, defer_build=True)


def _element(datatype: Datatype) -> Any:
    dtype = datatype.element
    if dtype is DType.string:
        return str
    if dtype is DType.boolean:
        return bool
    if dtype.is_integer:
        return Annotated[int, Field(ge=dtype.limits[0], le=dtype.limits[1])]
    real: Any = float | Literal["NaN", "Infinity", "-Infinity"]
    return tuple[real, real] if datatype.paired else real


def _schema_of(datatype: Datatype) -> type[TensorHeader]:
    spellings = tuple(spelling for spelling, meant in SPELLINGS.items() if meant == datatype)
    elements: Any = GenericAlias(list, _element(datatype))
    data = Field(None, description="Row-major. Replies are flat, and requests may nest it by the shape.")
    return create_model(
        f"{datatype.name}Tensor",
        __base__=_Typed,
        datatype=(_LITERAL[spellings], ...),
        data=(elements | None, data),
    )


TypedTensor: Any = functools.reduce(operator.or_, map(_schema_of, DATATYPES))
RequestTensor = Annotated[Tensor, BeforeValidator(lambda tensor: tensor, json_schema_input_type=TypedTensor)]


class OutputParameters(Schema):
    datatype: str | None = None
    """COMPLEX64 or COMPLEX128 reads the output's last dimension of 2 as pairs."""
    binary_data: bool | None = None
    """Send this output as bytes after the JSON."""
    classification: Count | None = None
    """Send the best so many classes, as `value:index` or `value:index:label` strings."""
    shared_memory_region: None = None
    """Triton's shared memory extension is not offered."""


class RequestedOutput(Schema):
    name: str
    parameters: OutputParameters | None = None


RequestTensors = Annotated[list[RequestTensor], Field(max_length=_MAX_TENSORS)]
RequestedOutputs = Annotated[list[RequestedOutput], Field(max_length=_MAX_TENSORS)]
