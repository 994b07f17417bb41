"""What the server says of itself, in every protocol."""

from importlib.metadata import version

from twinfer.service.schemas.models import ServerMetadata

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "diff",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "statistics",
]


def describe_server() -> ServerMetadata:
    return ServerMetadata(name="twinfer", version=version("twinfer"), extensions=_EXTENSIONS)
