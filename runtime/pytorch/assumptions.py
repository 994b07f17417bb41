"""Conditions on dynamic sizes, which IR cannot check.

Most are truths that SymPy cannot prove, so each is tried on many sizes, and counts only if some break it.
"""

from __future__ import annotations

import math
import random
import re
from typing import Any

import sympy
import torch

from twinfer.runtime.pytorch.sources import MissingOperatorError
from twinfer.runtime.pytorch.tracer import Tracer

_TRIED_SIZES = 200
_SIZE = re.compile(r"L((?:\[[^\]]+\])+)\.size\(\)\[(\d+)\]")
_HARMLESS = re.compile(r".* != [01]|(#|\d+) [<>]=? \d+|\d+ [<>]=? #")
"""With # for a size, these are the conditions that decide only strides, or that an input's bounds enforce."""


def require_general(tracer: Tracer) -> None:
    """Refuse a translation that does not hold for some sizes that the program takes."""
    environment, draws = tracer.shape_env, random.Random(0)
    exported = [guard.expr for guard in environment.guards if guard.expr not in tracer.assumptions]
    for assumption, source in tracer.assumptions.items():
        related = [guard for guard in exported if guard.free_symbols <= assumption.free_symbols]
        for attempt in range(_TRIED_SIZES):
            sizes = {}
            for symbol in sorted(assumption.free_symbols, key=str):
                bounds = tracer.bounds.get(symbol) or environment.var_to_range[symbol]
                low = int(max(bounds.lower, 2))
                sizes[symbol] = sympy.Integer(draws.randint(low, int(min(bounds.upper, low + 2 ** (attempt % 14)))))
            if not assumption.xreplace(sizes) and all(guard.xreplace(sizes) for guard in related):
                raise MissingOperatorError.of(source, f"its translation needs {assumption}: fix those sizes")


def list_unchecked(program: Any) -> list[str]:
    """Return the conditions that the export itself put on the sizes, such as that one is even.

    PyTorch keeps them as Python, which it runs when the program is called.
    """
    draws, conditions = random.Random(0), list(program._guards_code)
    for n in range(len(conditions)):
        if _SIZE.sub("#", conditions[n]) == "# == #":  # the two sizes are one, and must be drawn as one
            old, new = conditions[n].split(" == ")
            conditions = [condition.replace(old, new) for condition in conditions]

    def holds(condition: str) -> bool:
        sizes = {found[0]: str(draws.randint(8, 64)) for found in _SIZE.finditer(condition)}
        try:
            return bool(eval(_SIZE.sub(lambda found: sizes[found[0]], condition), {"math": math, "torch": torch}))
        except (NameError, ArithmeticError):  # it speaks of more than sizes
            return False

    conditions = [c for c in dict.fromkeys(conditions) if not _HARMLESS.fullmatch(_SIZE.sub("#", c))]
    broken = [c for c in conditions if not all(holds(c) for _ in range(_TRIED_SIZES))]
    return [
        _SIZE.sub(lambda found: re.sub(r"\['(\w+)'\]", r"\1", found[1], count=1) + f".shape[{found[2]}]", c)
        for c in broken
    ]
