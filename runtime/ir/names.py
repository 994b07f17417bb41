"""The names of a graph's inputs and outputs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from twinfer.runtime.graph import Port, Value


class Claim(NamedTuple):
    """A Claim holds the names that a file gives to a port. Another port may claim the same ones."""

    value: Value
    names: list[str]
    fallback: str
    """The port gets this name if the file gives it none."""


def split_names(text: str) -> list[str]:
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name]


def join_names(names: Iterable[str]) -> str:
    # A final backslash would escape the comma after it, so such a name goes last.
    return ",".join(name.replace(",", "\\,") for name in sorted(names, key=lambda name: name.endswith("\\")))


def settle(claims: Sequence[Claim]) -> tuple[Port, ...]:
    """Return ports among which no name, and no alias, occurs twice. A stated name outranks an invented one."""
    stated = [sorted(set(claim.names)) for claim in claims]
    taken: set[str] = set()
    suffixes: Counter[str] = Counter()

    def take(names: list[str]) -> list[str]:
        free = [name for name in names if name not in taken]
        taken.update(free)
        return free

    def invent(stem: str) -> str:
        name = stem
        while not take([name]):
            suffixes[stem] += 1
            name = f"{stem}_{suffixes[stem]}"
        return name

    firsts = [take([name for name in names if name not in taken][:1]) for names in stated]
    granted = [first + take(names) for first, names in zip(firsts, stated, strict=True)]
    ports = []
    for claim, names, own in zip(claims, stated, granted, strict=True):
        name, *aliases = own or [invent(names[0] if names else claim.fallback)]
        ports.append(Port(name, claim.value, tuple(aliases)))
    return tuple(ports)
