"""What the server says of itself and of its models."""

from typing import Any, Literal

from pydantic import ConfigDict

from twinfer.service.schemas.tensors import Schema


class Problem(Schema):
    error: str
    """One string that names the cause."""


class Health(Schema):
    live: bool = True
    ready: bool


class Access(Schema):
    admin: bool
    """The request's key, or its lack of one, may manage models and delete jobs."""
    max_upload: int
    """An upload may have this many bytes."""
    max_body: int
    """Any other request may have this many bytes."""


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
    """For each family without devices, the reason and what to install."""


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]
    """A dynamic dimension is -1, and an unknown rank is [-2]."""
    declared_shape: str
    """The shape as IR writes it, with its bounds: [1,?,16..64]."""
    aliases: list[str]
    """The other names that the tensor answers to."""


class ModelMetadata(Schema):
    name: str
    version: str
    """The version that is described."""
    versions: list[str]
    platform: str = "OpenVINO"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    stateful: bool
    converted_from: str | None = None
    """This is "onnx" for a version that was uploaded so."""
    ops: dict[str, int]
    """The number of layers of each type."""
    rt_info: dict[str, Any]
    warnings: list[str]
    """The options that are not honoured, and the files that are skipped or doubtful."""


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
    """A version's number, the name of a skipped entry of the model's folder, or nothing for the whole model."""
    state: Literal["READY", "UNAVAILABLE"]
    reason: str = ""
    """The reason why it is not served or, if it is, a mistake in its entry of config.json."""


class LoadParameters(Schema):
    """Each further key `file:<version>/<file name>` holds a file in base64."""

    model_config = ConfigDict(extra="allow")

    config: str | None = None
    """The model's options: a JSON object inside a string."""


class LoadRequest(Schema):
    parameters: LoadParameters = LoadParameters()
