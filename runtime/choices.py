"""What an op does where its specification is silent, and the cases in which each such choice shows."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class When(enum.Enum):
    """A report quotes a choice only for a case that meets its condition."""

    ALWAYS = enum.auto()
    VERSION_1 = enum.auto()
    EMPTY = enum.auto()
    """An operand has no elements."""
    NAN = enum.auto()
    FLOAT_RESULT = enum.auto()
    NARROW_FLOAT_RESULT = enum.auto()
    """The result is a float of fewer than 32 bits."""
    BYTE_FLOAT_RESULT = enum.auto()
    """The result is a float of 8 bits or fewer."""
    FLOAT_TO_INTEGER = enum.auto()
    """The operand is a float, and the result an integer that saturates."""
    INTEGERS = enum.auto()
    INTEGERS_AS_FLOATS = enum.auto()
    """The operand is an integer, and the result is computed as a float and saturates."""
    OVERFLOW = enum.auto()
    """An integer result may not fit its type."""
    LEAST_INTEGER = enum.auto()
    ZERO_DIVISOR = enum.auto()
    """An integer is divided by zero."""
    NEGATIVE_INTEGER = enum.auto()
    """The first operand holds a negative integer."""
    NEGATIVE_ARGUMENT = enum.auto()
    """A later operand holds a negative integer."""
    BAD_SHIFT = enum.auto()
    """A shift count is negative, or the type's width or more."""
    BAD_INDEX = enum.auto()
    """An index is out of range."""
    NEGATIVE_OR_BAD_INDEX = enum.auto()
    SHORT_INDICES = enum.auto()
    """The indices are shorter than the data, off the op's `axis`."""
    LARGE_COUNT = enum.auto()
    """The second operand is above the first's length along the op's `axis`."""


class Choice(NamedTuple):
    text: str
    when: When = When.ALWAYS


Choices = str | Choice | Sequence["Choices"]
"""Plain text is a choice that always applies."""

WRAPS = Choice("Integers wrap.", When.OVERFLOW)
KEEPS_NAN = Choice("NaN stays NaN.", When.NAN)


def list_choices(choices: Choices) -> list[Choice]:
    if isinstance(choices, Choice):
        return [choices]
    if isinstance(choices, str):
        return [Choice(choices)] if choices else []
    return [choice for each in choices for choice in list_choices(each)]
