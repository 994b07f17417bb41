"""An op's attributes as XML text, by the annotations of its dataclass fields."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from twinfer.runtime import limits
from twinfer.runtime.analysis import signature
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import OperandError
from twinfer.runtime.graph import DeclaredShape, Extent
from twinfer.runtime.op import Op

T = TypeVar("T")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _UnstatedError(ValueError):
    """An attribute's text is there but settles nothing, so its default holds."""


class _Attribute(NamedTuple):
    field: str
    xml: str
    parse: Callable[[str], Any]
    is_required: bool
    is_shape: bool


def read_attributes(definition: type[Op], data: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of the fields that a layer's <data> states.

    Attributes that the op does not know are ignored.
    """
    values = {}
    for attribute in _list_attributes(cast(type, definition)):
        if attribute.is_required:
            values[attribute.field] = required(data, attribute.xml, attribute.parse)
        elif (value := optional(data, attribute.xml, attribute.parse, MISSING)) is not MISSING:
            values[attribute.field] = value
    return values


def write_attributes(op: Op) -> dict[str, str]:
    """Return an op's fields as the attributes of a <data> element, which `read_attributes` reads back."""
    data = {}
    for attribute in _list_attributes(cast(type, type(op))):
        value = getattr(op, attribute.field)
        if attribute.is_shape and (value is not None or attribute.is_required):
            data[attribute.xml] = shape_text(value)
        elif value is not None:
            data[attribute.xml] = _format_value(value)
    return data


def required(data: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T:
    if name not in data:
        raise OperandError(f"the attribute {name!r} is missing")
    try:
        return parse(data[name])
    except ValueError as error:
        raise OperandError(f"the attribute {name}={_quote_excerpt(data[name])}: {error}") from error


def optional(data: Mapping[str, str], name: str, parse: Callable[[str], T], default: T) -> T:
    try:
        return required(data, name, parse) if name in data else default
    except OperandError as error:
        if isinstance(error.__cause__, _UnstatedError):
            return default
        raise


def integer(text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        number = _parse_real(text, "a whole number")
        if not number.is_integer():
            raise ValueError("expected a whole number") from None
        value = int(number)
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError("the number does not fit in 64 bits")
    return value


def element_type(text: str) -> DType:
    word = text.strip().lower()
    if word in ("dynamic", "undefined", ""):
        raise _UnstatedError("the element type is left open")
    if word not in DType.__members__:
        raise ValueError(f"expected one of {', '.join(DType.__members__)}")
    return DType[word]


def declared_shape(text: str) -> DeclaredShape:
    inner = text.strip().removeprefix("[").removesuffix("]").strip()
    if inner == "...":
        return None
    items = _split_items(inner)
    limits.check_rank(len(items))
    return tuple(map(_parse_dimension, items))


def shape_text(shape: DeclaredShape) -> str:
    return signature.shape_text(shape).strip("[]")


def _parse_dimension(text: str) -> int | Extent:
    if text in ("?", "-1"):
        return Extent()
    if not text:
        raise ValueError("a dimension is empty")
    first, dots, last = (part.strip() for part in text.partition(".."))
    low = integer(first or "0")
    high = low if not dots else None if last in ("", "?", "-1") else integer(last)
    if low < 0 or (high is not None and high < low):
        raise ValueError(f"no size is {text}")
    # Writers spell "no upper bound" as the largest i64, too.
    return low if low == high else Extent(low, None if high is None or high >= (1 << 63) - 1 else high)


def _parse_real(text: str, expected: str = "a number") -> float:
    try:
        return float(text)
    except ValueError:
        raise (ValueError if text.strip() else _UnstatedError)(f"expected {expected}") from None


def _parse_boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise _UnstatedError("expected true or false")
    return value


def _split_items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")] if text.strip() else []


def _quote_excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def _format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(str(int(item)) if isinstance(item, bool) else _format_value(item) for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _make_enum_parser(options: tuple[Any, ...], xml: str) -> Callable[[str], Any]:
    known = {str(option).lower(): option for option in options}
    if xml == "auto_broadcast" and "none" in known:
        known.setdefault("explicit", known["none"])

    def parse(text: str) -> Any:
        if (word := text.strip().lower()) not in known:
            raise (ValueError if word else _UnstatedError)(f"expected one of {', '.join(map(str, options))}")
        return known[word]

    return parse


def _make_list_parser(parse_item: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> tuple[Any, ...]:
        try:
            return tuple(map(parse_item, _split_items(text)))
        except _UnstatedError as error:  # a default stands in for a whole list only
            raise ValueError(f"{error} in each place") from None

    return parse


def _make_parser(annotation: Any, xml: str) -> Callable[[str], Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == DeclaredShape:
        return declared_shape
    if origin is Literal:
        return _make_enum_parser(arguments, xml)
    if origin is tuple:
        return _make_list_parser(_make_parser(arguments[0], xml))
    if origin in (Union, UnionType):
        (stated,) = (argument for argument in arguments if argument is not NoneType)
        return _make_parser(stated, xml)
    parsers: dict[Any, Callable[[str], Any]] = {int: integer, float: _parse_real, bool: _parse_boolean, str: str}
    return element_type if annotation is DType else parsers[annotation]


def _resolve_annotation(definition: type, name: str) -> Any:
    """Resolve one field's annotation alone, as a class may have others that only a type checker can resolve."""
    owner = next(cls for cls in definition.__mro__ if name in inspect.get_annotations(cls))
    alone = SimpleNamespace(__annotations__={name: inspect.get_annotations(owner)[name]})
    return get_type_hints(alone, vars(sys.modules[owner.__module__]))[name]


@cache
def _list_attributes(definition: type) -> tuple[_Attribute, ...]:
    found = []
    for field in fields(definition):
        xml = field.metadata.get("xml", field.name)
        if xml is not None and field.init and field.name != "version":
            annotation = _resolve_annotation(definition, field.name)
            is_required = field.default is MISSING and field.default_factory is MISSING
            found.append(
                _Attribute(field.name, xml, _make_parser(annotation, xml), is_required, annotation == DeclaredShape)
            )
    return tuple(found)
