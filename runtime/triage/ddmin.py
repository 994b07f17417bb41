"""Delta debugging (ddmin), in the form that tries only complements."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def ddmin(items: list[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Drop ever shorter runs of items while `holds` is true of the rest, until no single item can go."""
    run = max(len(items) // 2, 1)
    while run:
        start, before = 0, len(items)
        while start < len(items):
            if holds(rest := items[:start] + items[start + run :]):
                items = rest
            else:
                start += run
        run = 1 if run == 1 and len(items) < before else run // 2
    return items
