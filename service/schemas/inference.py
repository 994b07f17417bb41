"""An inference call."""

from typing import Annotated

from pydantic import Field, StrictInt

from twinfer.service.schemas.tensors import Count, RequestedOutputs, RequestTensors, Schema, TypedTensor


class InferParameters(Schema):
    device: str | None = None
    """An id from /v2/devices, with a precision if wanted: `GPU@f16`. By default, the model's or the server's."""
    binary_data_output: bool = False
    """Send as bytes every output that does not say otherwise."""
    sequence_id: Annotated[StrictInt, Field(ge=0, lt=1 << 64)] | Annotated[str, Field(max_length=256)] | None = None
    """Calls with one id share the model's variables. 0 and "" mean none."""
    sequence_start: bool = False
    sequence_end: bool = False
    priority: Count = 0
    """Among calls that wait for one model, 1 goes first, and 0 last."""
    timeout: Annotated[Count, Field(lt=1 << 64)] = 0
    """Microseconds until the call is given up. 0 leaves it to the server."""


class InferRequest(Schema):
    id: str | None = None
    """Echoed in the reply."""
    inputs: RequestTensors
    outputs: RequestedOutputs | None = None
    """By default, all of them."""
    parameters: InferParameters | None = None


class ReplyParameters(Schema):
    device: str
    """The device that answered."""
    fallback_layers: int
    """How many layers the reference computed in the device's place."""


class InferReply(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: ReplyParameters
    outputs: list[TypedTensor]
