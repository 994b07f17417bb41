"""Makes a failing specimen smaller and plainer, checking on the device that each step still fails the same way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from twinfer.runtime.boundary import Constant
from twinfer.runtime.devices.reference import evaluate
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Node
from twinfer.runtime.triage.explain import explain
from twinfer.runtime.triage.lab import BudgetError, Failure, Lab
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.specimen import Specimen

SETTING_SIZE = 8
"""A constant of integers with no more elements than this is taken for axes or a shape, not for data."""

_EFFORT = 80
_COSTS = {"crashed": 16, "timeout": 40}
"""In trials that end normally: these cost a new process, or a wait."""

Leaves = Mapping[Node, np.ndarray]
Step = Callable[[], Specimen]


def shrink(lab: Lab, failure: Failure, effort: int = _EFFORT) -> Failure:
    """If the budget ends first, the smallest so far."""
    shrinker = _Shrinker(lab, failure, effort)
    with contextlib.suppress(BudgetError):
        shrinker.run()
    return shrinker.best


def fails_alike(lab: Lab, found: Failure | None, original: Failure) -> bool:
    """A smaller case can slide into another fault, so the explanation must stay the same."""
    if not found or (found.signal, explain(found).cause) != (original.signal, explain(original).cause):
        return False
    return not is_rounding(found, lab.device.precision)


class _Shrinker:
    def __init__(self, lab: Lab, failure: Failure, effort: int) -> None:
        self._lab, self.best, self._effort = lab, failure, effort
        self._in_range = indices_in_range(failure.specimen)
        self._refused: set[int] = set()

    def run(self) -> None:
        specimen = self.best.specimen
        if len(specimen.calls) > 1 and not any(
            self._accepts(partial(replace, specimen, calls=[call])) for call in reversed(specimen.calls)
        ):
            return  # it needs the earlier call, and sizes cannot be changed in one call alone
        if specimen.is_dynamic:
            self._accepts(partial(self.best.specimen.with_leaves, {}, static=True))
        for steps in (_fewer_outputs, _smaller, _plainer, _smaller):
            while self._effort > 0 and any(map(self._accepts, steps(self.best.specimen))):
                pass

    def _accepts(self, step: Step) -> bool:
        if self._effort <= 0:
            return False
        self._lab.check()
        try:
            candidate = step()
            if (key := _fingerprint(candidate)) in self._refused or (
                self._in_range and not indices_in_range(candidate)
            ):
                return False
        except TwinferError:  # the reference refuses it
            return False
        found = self._lab.test(candidate)
        self._effort -= _COSTS.get(found.status, 1) if found else 1
        if found and fails_alike(self._lab, found, self.best):
            self.best = found
            return True
        self._refused.add(key)
        return False


def _fingerprint(specimen: Specimen) -> int:
    tensors = tuple((array.shape, array.tobytes()) for array in specimen.leaves().values())
    return hash((tensors, specimen.is_dynamic, len(specimen.calls), tuple(p.name for p in specimen.graph.outputs)))


def indices_in_range(specimen: Specimen) -> bool:
    """Devices may differ on indices outside a table, and that would be another matter than the fault in hand."""
    lookups = [node for node in specimen.layers if node.op.type_name.startswith(("Gather", "Scatter", "Embedding"))]
    values = evaluate(specimen.graph, specimen.calls[-1].inputs) if lookups else {}
    for node in lookups:
        table, indices = (values[value] for value in node.inputs[:2])
        kind = node.op.type_name
        if kind.startswith(("GatherND", "ScatterND")):
            sizes = np.array(table.shape[getattr(node.op, "batch_dims", 0) :][: indices.shape[-1]])
        elif kind == "Gather" or kind.startswith("Scatter"):
            sizes = np.array(table.shape[int(values[node.inputs[-1]].item())])
        else:
            sizes = np.array(table.shape[getattr(node.op, "axis", 0)])
        if ((indices >= sizes) | (indices < -sizes)).any():
            return False
    return True


def is_setting(node: Node, array: np.ndarray) -> bool:
    return isinstance(node.op, Constant) and array.ndim <= 1 and array.size <= SETTING_SIZE and array.dtype.kind in "iu"


def resized(leaves: Leaves, size: int, part: slice, axis: int | None = None) -> Leaves:
    """Takes this part of every dimension of this size (or just of those on one axis), since they likely go together."""
    changed = {}
    for node, array in leaves.items():
        index = tuple(part if dim == size and axis in (None, n) else slice(None) for n, dim in enumerate(array.shape))
        if not is_setting(node, array) and part in index:
            changed[node] = array[index]
    return changed


def _with_settings(leaves: Leaves, size: int, part: slice) -> Leaves:
    """The same change, to the sizes that target shapes spell out."""
    new = len(range(size)[part])
    settings = {node: a for node, a in leaves.items() if is_setting(node, a) and (a == size).any()}
    return {node: np.where(a == size, new, a).astype(a.dtype) for node, a in settings.items()}


def _parts(size: int) -> list[slice]:
    half = (size + 1) // 2
    return [slice(0, kept) for kept in sorted({1, 2, 4, half}) if kept < size] + [slice(size - half, size)]


def _fewer_outputs(specimen: Specimen) -> Iterator[Step]:
    graph = specimen.graph
    for port in graph.outputs if len(graph.outputs) > 1 else ():
        yield partial(Specimen.of, replace(graph, outputs=(port,)), specimen.calls[0].inputs, settled=specimen.settled)


def _smaller(specimen: Specimen) -> Iterator[Step]:
    leaves = specimen.leaves()
    data = {node: array for node, array in leaves.items() if not is_setting(node, array)}
    for size in sorted({dim for array in data.values() for dim in array.shape if dim > 1}, reverse=True):
        for part in _parts(size):
            yield partial(specimen.with_leaves, together := resized(leaves, size, part))
            if settings := _with_settings(leaves, size, part):
                yield partial(specimen.with_leaves, {**together, **settings})
    for node, array in data.items():
        for axis, size in enumerate(array.shape):
            for part in _parts(size)[::2] if size > 1 else ():
                yield partial(specimen.with_leaves, resized({node: array}, size, part, axis))


def _plainer(specimen: Specimen) -> Iterator[Step]:
    for node, array in specimen.leaves().items():
        dtype = node.dtypes[0]
        if dtype is DType.string or is_setting(node, array) or (isinstance(node.op, Constant) and array.size <= 1):
            continue
        counting = np.arange(array.size).reshape(array.shape) % 7 + 1
        rounded = [np.round(array.astype(np.float64), digits) for digits in (0, 1)] if dtype.is_float else []
        for values in map(dtype.cast, (np.ones(array.shape), counting, *rounded)):
            if values.tobytes() == array.tobytes():  # it is this plain already
                break
            yield partial(specimen.with_leaves, {node: values})
