"""JSON text to and from Python objects, with 64-bit integers exact."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import orjson
from pydantic import BaseModel, ValidationError

from twinfer.runtime.errors import InputError, LimitError

MAX_DEPTH = 100
MAX_VALUES = 64_000_000
"""This holds for one request, or one tensor of a reply. Each costs tens of bytes as a Python object."""

Schema = TypeVar("Schema", bound=BaseModel)


def parse(text: bytes | memoryview, schema: type[Schema], what: str = "the request") -> Schema:
    return check(load(text, what), schema, what)


def load(text: bytes | memoryview, what: str = "the request") -> dict[str, Any]:
    """Parse a JSON object. An empty text counts as {}, as stock clients send that for a request with no options."""
    if len(text) > MAX_VALUES and sum(map(bytes(text).count, b",[{")) > MAX_VALUES:
        raise LimitError(f"{what} holds more than the limit of {MAX_VALUES} JSON values; send tensors as binary")
    try:
        document = _load(text) if len(text) else {}
    except (RecursionError, ValueError) as error:
        raise _refusal(error, what) from None
    if not isinstance(document, dict):
        raise InputError(f"{what} must be a JSON object")
    return document


def check(document: dict[str, Any], schema: type[Schema], what: str = "the request") -> Schema:
    """Check a document that `load` gave against a schema."""
    try:
        _walk(document, MAX_DEPTH)
    except (RecursionError, ValueError) as error:
        raise _refusal(error, what) from None
    return validate(document, schema, what)


def validate(document: dict[str, Any], schema: type[Schema], what: str) -> Schema:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{what} is malformed: {describe(error.errors(include_input=False))}") from None


def dump(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def describe(problems: Sequence[Mapping[str, Any]]) -> str:
    """Return pydantic's findings in one line."""
    lines = []
    for problem in problems[:5]:
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]).lstrip(".")
        cause = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{place}: {cause}" if place else cause)
    return "; ".join(lines)


def _refusal(error: Exception, what: str) -> InputError:
    if isinstance(error, RecursionError):
        return LimitError(f"{what} nests JSON deeper than the limit of {MAX_DEPTH}")
    return InputError(f"{what} is not valid JSON: {error}")


def _load(text: bytes | memoryview) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Several times slower, but it reads a BOM, UTF-16 and bare NaN, and its errors give the line.
        # Bare tokens become their quoted twins, so that an infinite float can only be an overflow.
        return json.loads(bytes(text), parse_constant=str)


def _walk(item: Any, allowed: int) -> None:
    """Raise on deep nesting, and on text with half of a surrogate pair. A tensor's data has its own checks."""
    if isinstance(item, dict):
        "".join(item).encode()
        item = [value for key, value in item.items() if key != "data"]
    if isinstance(item, list):
        if not allowed:
            raise RecursionError
        for child in item:
            if isinstance(child, str):
                child.encode()
            elif isinstance(child, (dict, list)):
                _walk(child, allowed - 1)
