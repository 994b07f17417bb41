"""Finds the translation of an operator."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

Rule = Callable[..., Any]
"""A rule is called with the builder, the operator's fake result, and its arguments. It returns a value, a pair or a
traced tensor for each result, which is then converted to the result's type. Or it declines with NotImplemented."""

Kind = Literal["real", "complex", "any"]
"""A call is complex if a tensor, a number or a type among its arguments is."""

F = TypeVar("F", bound=Rule)

_RULES: dict[tuple[str, bool], Rule] = {}
LINEAR: dict[str, tuple[int, ...]] = {}
"""These operators act on the real and the imaginary parts alone. The numbers are the positions of their data."""
FAKES: dict[str, Callable[..., Any]] = {}
"""These functions give an operator's fake result in its place."""


def translates(*names: str, kind: Kind = "real") -> Callable[[F], F]:
    """Make a function the rule of these operators, each named with an overload ("max.dim") or without ("max")."""

    def register(rule: F) -> F:
        for name in names:
            for is_complex in {"real": [False], "complex": [True], "any": [False, True]}[kind]:
                if _RULES.setdefault((name, is_complex), rule) is not rule:
                    raise ValueError(f"{name} has two translations")
        return rule

    return register


def decomposes(*names: str, kind: Kind = "real") -> Callable[[F], F]:
    """Make a function of an operator's arguments alone, written in other operators, its rule."""

    def register(function: F) -> F:
        translates(*names, kind=kind)(lambda _builder, _out, *args, **kwargs: function(*args, **kwargs))
        return function

    return register


@cache
def get_names(operator: Any) -> tuple[str, str]:
    """Return an operator's name with its overload and without. Only those outside ATen have their namespace."""
    return str(operator).removeprefix("aten."), str(operator.overloadpacket).removeprefix("aten.")


def find_rule(operator: Any, is_complex: bool) -> Rule | None:
    return next((_RULES[name, is_complex] for name in get_names(operator) if (name, is_complex) in _RULES), None)
