"""An inference call."""

from typing import Annotated

from pydantic import Field, StrictInt

from twinfer.service.schemas.tensors import Count, RequestedOutputs, RequestTensors, Schema, TypedTensor


class InferParameters(Schema):
    device: str | None = None
    """Give an id from /v2/devices, with a precision if wanted: `GPU@f16`. The model or the server has a default."""
    binary_data_output: bool = False
    """Send as bytes every output that does not say otherwise."""
    sequence_id: Annotated[StrictInt, Field(ge=0, lt=1 << 64)] | Annotated[str, Field(max_length=256)] | None = None
    """Calls with one id share the model's variables. 0 and "" mean none."""
    sequence_start: bool = False
    sequence_end: bool = False
    priority: Count = 0
    """Among calls that wait for one model, 1 goes first, and 0 last."""
    timeout: Annotated[Count, Field(lt=1 << 64)] = 0
    """The call is given up after this many microseconds. 0 leaves it to the server."""


class InferRequest(Schema):
    id: str | None = None
    """The reply echoes this id."""
    inputs: RequestTensors
    outputs: RequestedOutputs | None = None
    """By default, every output is sent."""
    parameters: InferParameters | None = None


class ReplyParameters(Schema):
    device: str
    """This device answered."""
    fallback_layers: int
    """The reference computed this many layers in the device's place."""


class InferReply(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: ReplyParameters
    outputs: list[TypedTensor]
