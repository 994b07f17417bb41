"""Makes a failing case smaller and plainer, checking on the device that each step still fails the same way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinfer.runtime.boundary import Constant
from twinfer.runtime.devices.base import State
from twinfer.runtime.devices.reference import evaluate
from twinfer.runtime.diff.indices import index_limits
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.graph import Node, Value
from twinfer.runtime.traits import Trait
from twinfer.runtime.triage.case import ReferenceCall, ReferenceCase
from twinfer.runtime.triage.explain import find_cause
from twinfer.runtime.triage.rounding import is_rounding
from twinfer.runtime.triage.trials import BudgetError, Failure, TrialRunner

SETTING_SIZE = 8
"""A constant of integers with no more elements than this is taken for axes or a shape, not for data."""

_EFFORT = 80
_COSTS = {"crashed": 16, "timeout": 40}
"""A crash costs a new process and a hang a wait, so each counts as this many ordinary trials."""

Leaves = Mapping[Node, np.ndarray]
Reduction = Callable[[], ReferenceCase]


def shrink(
    runner: TrialRunner, failure: Failure, effort: int = _EFFORT, keeps: Callable[[Failure], bool] = lambda _: True
) -> Failure:
    """Return the smallest case, within the budget, that fails in the same way and that `keeps` accepts."""
    shrinker = _Shrinker(runner, failure, effort, keeps)
    with contextlib.suppress(BudgetError):
        shrinker.run()
    return shrinker.best


def fails_alike(found: Failure | None, original: Failure) -> bool:
    """Return whether both have one cause, since a smaller case can slide into another fault."""
    if not found or (found.signal, find_cause(found)) != (original.signal, find_cause(original)):
        return False
    return not is_rounding(found)


class _Shrinker:
    def __init__(self, runner: TrialRunner, failure: Failure, effort: int, keeps: Callable[[Failure], bool]) -> None:
        self._keeps = keeps
        self._runner = runner
        self._effort = effort
        self.best = failure
        self._in_range = indices_in_range(failure.case)
        self._refused: set[int] = set()

    def run(self) -> None:
        case = self.best.case
        if len(case.calls) > 1:
            any(self._accepts(partial(replace, case, calls=calls)) for calls in _drop_calls(self.best))
        if len(self.best.case.calls) > 1:
            return  # it needs an earlier call, and sizes cannot be changed in one call alone
        if case.is_dynamic:
            self._accepts(partial(self.best.case.with_leaves, {}, static=True))
        for steps in (_drop_outputs, _cut_sizes, _simplify_values, _cut_sizes):
            while self._effort > 0 and any(map(self._accepts, steps(self.best.case))):
                pass

    def _accepts(self, step: Reduction) -> bool:
        if self._effort <= 0:
            return False
        self._runner.check()
        try:
            candidate = step()
            if (key := _fingerprint(candidate)) in self._refused or (
                self._in_range and not indices_in_range(candidate)
            ):
                return False
        except TwinferError:  # the reference refuses it
            return False
        found = self._runner.test(candidate)
        self._effort -= _COSTS.get(found.status, 1) if found else 1
        if found and fails_alike(found, self.best) and self._keeps(found):
            self.best = found
            return True
        self._refused.add(key)
        return False


def _fingerprint(case: ReferenceCase) -> int:
    tensors = tuple((array.shape, array.tobytes()) for array in case.leaves().values())
    return hash((tensors, case.is_dynamic, len(case.calls), tuple(p.name for p in case.graph.outputs)))


def indices_in_range(case: ReferenceCase) -> bool:
    """Return whether every index is inside its table. Devices may differ on others without being at fault."""
    lookups = [node for node in case.layers if Trait.INDEXES in node.op.traits]
    values, state = dict[Value, np.ndarray](), State()
    for inputs in case.list_inputs(len(case.calls) - 1) if lookups else ():
        values = evaluate(case.graph, inputs, state=state)
    for node in lookups:
        table, indices = (values[value] for value in node.inputs[:2])
        sizes = np.array(index_limits(node, table.shape, values.get)[: indices.shape[-1] if indices.ndim else 1])
        if indices.size and ((indices >= sizes) | (indices < -sizes)).any():
            return False
    return True


def is_setting(node: Node, array: np.ndarray) -> bool:
    return isinstance(node.op, Constant) and array.ndim <= 1 and array.size <= SETTING_SIZE and array.dtype.kind in "iu"


def resize(leaves: Leaves, size: int, part: slice, axis: int | None = None) -> Leaves:
    """Take this part of every dimension of this size (or of those on one axis), since they likely go together."""
    changed = {}
    for node, array in leaves.items():
        index = tuple(part if dim == size and axis in (None, n) else slice(None) for n, dim in enumerate(array.shape))
        if not is_setting(node, array) and part in index:
            changed[node] = array[index]
    return changed


def _resize_settings(leaves: Leaves, size: int, part: slice) -> Leaves:
    """Make the same change to the sizes that target shapes spell out."""
    new = len(range(size)[part])
    settings = {node: a for node, a in leaves.items() if is_setting(node, a) and (a == size).any()}
    return {node: np.where(a == size, new, a).astype(a.dtype) for node, a in settings.items()}


def _parts(size: int) -> list[slice]:
    half = (size + 1) // 2
    return [slice(0, kept) for kept in sorted({1, 2, 4, half}) if kept < size] + [slice(size - half, size)]


def _drop_calls(failure: Failure) -> Iterator[Sequence[ReferenceCall]]:
    """Yield shorter lists of calls that may show the failure, the shortest first."""
    calls, failing = failure.case.calls, failure.call
    if not failure.case.shares_state:
        yield calls[failing : failing + 1]
        if failing > 0:
            yield calls[failing - 1 : failing + 1]
    if failing + 1 < len(calls):
        yield calls[: failing + 1]


def _drop_outputs(case: ReferenceCase) -> Iterator[Reduction]:
    graph = case.graph
    for port in graph.outputs if len(graph.outputs) > 1 else ():
        yield partial(ReferenceCase.of, replace(graph, outputs=(port,)), case.calls[0].inputs, settled=case.settled)


def _cut_sizes(case: ReferenceCase) -> Iterator[Reduction]:
    leaves = case.leaves()
    data = {node: array for node, array in leaves.items() if not is_setting(node, array)}
    for size in sorted({dim for array in data.values() for dim in array.shape if dim > 1}, reverse=True):
        for part in _parts(size):
            yield partial(case.with_leaves, together := resize(leaves, size, part))
            if settings := _resize_settings(leaves, size, part):
                yield partial(case.with_leaves, {**together, **settings})
    for node, array in data.items():
        for axis, size in enumerate(array.shape):
            for part in _parts(size)[::2] if size > 1 else ():
                yield partial(case.with_leaves, resize({node: array}, size, part, axis))


def _simplify_values(case: ReferenceCase) -> Iterator[Reduction]:
    for node, array in case.leaves().items():
        dtype = node.dtypes[0]
        if dtype is DType.string or is_setting(node, array) or (isinstance(node.op, Constant) and array.size <= 1):
            continue
        counting = np.arange(array.size).reshape(array.shape) % 7 + 1
        rounded = [np.round(array.astype(np.float64), digits) for digits in (0, 1)] if dtype.is_float else []
        for values in map(dtype.cast, (np.ones(array.shape), counting, *rounded)):
            if values.tobytes() == array.tobytes():  # it is this plain already
                break
            yield partial(case.with_leaves, {node: values})
