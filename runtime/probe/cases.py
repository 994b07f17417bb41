"""What a probe runs: each op's samples over its types, at edge shapes too, and seeded random graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, TwinferError
from twinfer.runtime.ops.elementwise.base import Elementwise
from twinfer.runtime.ops.registry import definitions, versions_of
from twinfer.runtime.ops.samples import Case, Variant, variants
from twinfer.runtime.probe.random_graphs import random_case
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.shrink import indices_in_range, resize

RANDOM = "(random graphs)"

_OUTSIDE_DOMAIN = re.compile("out of range|undefined|no sense|are bad|not finite|no inverse|no keys|empty range")
"""With these words, a sample's `differs` puts the difference down to the input and not to OpenVINO."""


@dataclass(frozen=True)
class Selection:
    ops: Sequence[str] = ()
    """An empty list selects all ops, and likewise all types."""
    types: Sequence[str] = ()
    random_graphs: int = 100
    seed: int = 0
    every: int = 1
    """Take only every Nth case."""
    first: int = 0
    """The cases that are taken start from this one."""


@dataclass(frozen=True)
class ProbeCase:
    name: str
    op: str
    type: str
    make: Callable[[], ReferenceCase | None]
    """This builds the case, or gives None if the op does not take this edge shape."""
    sample: str
    """The versions and the shapes of one sample share this."""
    make_control: Callable[[], ReferenceCase | None] = lambda: None
    """This builds the same case in the sample's first type, if it is in another."""
    undefined: str = ""
    """If the sample is outside its op's domain in a way that only the op knows, this says how."""


def cases(selection: Selection) -> list[ProbeCase]:
    """Return the cases in a seeded shuffle, so that a probe that is cut short has still seen most ops."""
    for name in selection.ops:
        if not versions_of(name):
            raise InputError(f"there is no op {name!r}")
    if unknown := set(selection.types) - set(DType.__members__):
        raise InputError(f"there is no type {min(unknown)!r}; the types are {', '.join(DType.__members__)}")
    found = list(_samples(selection))
    for seed in range(selection.seed, selection.seed + selection.random_graphs):
        found.append(ProbeCase(f"random{seed}", RANDOM, "mixed", partial(_random, seed), str(seed)))
    order = np.random.default_rng(selection.seed).permutation(len(found))
    return [found[n] for n in order[selection.first :: selection.every]]


def _samples(selection: Selection) -> Iterator[ProbeCase]:
    ops = {name.lower() for name in selection.ops}
    for definition in definitions():
        if ops and definition.type_name.lower() not in ops:
            continue
        edged: set[int] = set()
        for variant in variants(definition):
            if selection.types and variant.dtype.name not in selection.types:
                continue
            forms: dict[str, Callable[[Variant, int], ReferenceCase | None]] = {"static": _plain}
            if variant.number not in edged:  # shapes seldom care about the type, so once for each sample will do
                edged.add(variant.number)
                forms |= {
                    "dynamic": partial(_plain, dynamic=True),
                    "one": partial(_edge, 1),
                    "empty": partial(_edge, 0),
                }
            control = variant._replace(dtype=(variant.sample.types or definition.types)[0])
            for form, make in forms.items():
                yield ProbeCase(
                    f"{variant}-{form}",
                    definition.type_name,
                    variant.dtype.name,
                    partial(make, variant, selection.seed),
                    f"{definition.type_name}-sample{variant.number}",
                    partial(make, control, selection.seed) if control != variant else lambda: None,
                    _find_declared_violation(variant),
                )


def _find_declared_violation(variant: Variant) -> str:
    """Return the sample's own words, for the ops whose values `domain.py` does not check."""
    definition, note = variant.definition, variant.sample.differs
    looks_up = Trait.INDEXES in definition.traits and "ind" in note
    is_checked = looks_up or issubclass(definition, Elementwise) or definition.type_name.startswith("Convert")
    return note if not is_checked and _OUTSIDE_DOMAIN.search(note) else ""


def _with_reference(case: Case) -> ReferenceCase:
    return ReferenceCase.of(case.graph, case.inputs)


def _random(seed: int) -> ReferenceCase:
    return _with_reference(random_case(seed))


def _plain(variant: Variant, seed: int, dynamic: bool = False) -> ReferenceCase:
    return _with_reference(variant.case(dynamic, seed))


def _edge(size: int, variant: Variant, seed: int) -> ReferenceCase | None:
    """Return the sample with its first dimension cut to this size."""
    sample = _plain(variant, seed)
    leaves = sample.leaves()
    first = next((array.shape[0] for array in leaves.values() if array.ndim), 0)
    if first <= size:
        return None
    try:
        edge = sample.with_leaves(resize(leaves, first, slice(0, size), axis=0))
    except TwinferError:
        return None
    # If other inputs and the outputs are as they were, those inputs probably point at what was cut away.
    before, after = sample.calls[0], edge.calls[0]
    follows = before.expected[0].shape != after.expected[0].shape
    return edge if (follows or len(before.inputs) == 1) and indices_in_range(edge) else None
