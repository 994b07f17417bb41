"""The services and messages of the .proto files beside this module.

They are loaded from a compiled descriptor set into a pool of their own. Generated modules would be tied to one release
of protobuf, and would clash in its default pool with tritonclient's and kserve's, which use the same names.
"""

from collections.abc import Mapping
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from twinfer.runtime.errors import InputError

Message = Any
"""Message classes are made at import, so a type checker cannot know their fields."""


def _load_pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    compiled = resources.files(__package__).joinpath("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


_POOL = _load_pool()
INFERENCE = _POOL.FindServiceByName("inference.GRPCInferenceService")
HEALTH = _POOL.FindServiceByName("grpc.health.v1.Health")


def find_message_class(full_name: str) -> type[Message]:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(full_name))


def parse_message(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the request is not a well-formed {kind.DESCRIPTOR.name}") from None


def read_parameters(parameters: Mapping[str, Message]) -> dict[str, Any]:
    """Return a map of parameters as plain values, in the order of their keys. One that has no value is left out."""
    choices = ((key, parameters[key].WhichOneof("parameter_choice")) for key in sorted(parameters))
    return {key: getattr(parameters[key], choice) for key, choice in choices if choice}
