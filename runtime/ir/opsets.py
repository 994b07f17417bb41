"""A layer's `type` and `version` against the registry. The version names a table of ops, not the op's own version."""

from functools import lru_cache

from twinfer.runtime.errors import ModelError, OperandError
from twinfer.runtime.op import Op
from twinfer.runtime.ops.registry import versions_of

NEWEST_OPSET = 17

_OPSETS = {f"opset{number}": number for number in range(1, NEWEST_OPSET + 1)}
_INTERNAL_OPSET = "ie_internal_opset"
_INTERNAL_TYPES = ("rms",)
_IN_OPSET1_AS_VERSION_2 = ("mvn", "roipooling", "reorgyolo", "logicalxor")
_ONCE_EXTENSIONS = ("grucell", "rnncell", "proposal", "experimentaldetectron")
"""Files marked the types that begin so as extensions, until opset6 took them in."""


@lru_cache(maxsize=1024)
def resolve(type_name: str, opset: str) -> tuple[type[Op], int]:
    """Return the definition that a layer's type and opset mean, and the op's version."""
    key = "constant" if type_name.lower() == "const" else type_name.lower()
    found = versions_of(key)
    if not found:
        origin = "is in no opset" if opset in _OPSETS else f"belongs to {opset!r}, and extensions are not supported"
        raise OperandError(f"the layer type {type_name!r} is unknown: it {origin}")
    number = _parse_opset(key, opset)
    version = max((version for version in found if version <= number), default=None)
    if version is None:
        raise OperandError(f"{opset} has no {type_name}; it begins in opset{min(found)}")
    return found[version], version


def spelling(definition: type[Op], version: int) -> tuple[str, str]:
    """Return the type and the opset under which a file holds an op."""
    name = definition.type_name
    if definition.is_private:
        return name, "twinfer"
    registered = versions_of(name).get(version)
    if registered is None or not issubclass(definition, registered):  # a pass's own subclass means the same
        raise ModelError(f"{name}-{version} is not part of the format, so it cannot be written")
    opset = _INTERNAL_OPSET if name.lower() in _INTERNAL_TYPES else f"opset{version}"
    return "Const" if name == "Constant" else name, opset


def _parse_opset(key: str, opset: str) -> int:
    if opset == _INTERNAL_OPSET and key in _INTERNAL_TYPES:
        return 1
    if opset in ("experimental", "extension") and key.startswith(_ONCE_EXTENSIONS):
        return 6
    if opset not in _OPSETS:
        raise OperandError(f"the opset {opset!r} is unknown; opset1 to opset{NEWEST_OPSET} are supported")
    return 2 if opset == "opset1" and key in _IN_OPSET1_AS_VERSION_2 else _OPSETS[opset]
