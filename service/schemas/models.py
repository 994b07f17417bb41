"""What the server says of itself and of its models."""

from typing import Any, Literal

from pydantic import ConfigDict

from twinfer.service.schemas.tensors import Schema


class Problem(Schema):
    error: str
    """Names the cause."""


class Health(Schema):
    live: bool = True
    ready: bool


class ServerMetadata(Schema):
    name: str
    version: str
    extensions: list[str]


class Device(Schema):
    id: str
    name: str
    driver: str
    emulated: bool
    """The OpenCL kernels run on a CPU, for want of a GPU."""
    details: dict[str, str | int | bool]


class Devices(Schema):
    devices: list[Device]
    unavailable: dict[str, str]
    """By family: why it has no devices, and what to install."""


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]
    """A dynamic dimension is -1, and an unknown rank is [-2]."""
    declared_shape: str
    """As IR writes it, with bounds: [1,?,16..64]."""
    aliases: list[str]
    """Other names that it answers to."""


class ModelMetadata(Schema):
    name: str
    version: str
    """The version that is described."""
    versions: list[str]
    platform: str = "OpenVINO"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    stateful: bool
    ops: dict[str, int]
    """How many layers there are of each type."""
    rt_info: dict[str, Any]
    warnings: list[str]
    """Options in its configuration that are not honoured."""


class ModelSummary(Schema):
    name: str
    versions: list[str]


class ModelList(Schema):
    models: list[ModelSummary]


class ModelReady(Schema):
    name: str
    ready: bool = True


class IndexRequest(Schema):
    ready: bool = False
    """List only the versions that can be called."""


class IndexEntry(Schema):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str = ""


class LoadParameters(Schema):
    """Each further key `file:<version>/<file name>` holds a file in base64."""

    model_config = ConfigDict(extra="allow")

    config: str | None = None
    """The model's options: a JSON object inside a string."""


class LoadRequest(Schema):
    parameters: LoadParameters = LoadParameters()
