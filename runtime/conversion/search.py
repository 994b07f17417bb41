"""Finds the source operators that a converter gets wrong, by converting cuts of the source graph."""

from __future__ import annotations

import pickle
import shutil
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.check import INVALID, WRONG, ConversionFailure, check_conversion
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.diff.bounds import Tolerance
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.frameworks.base import Operator
from twinfer.runtime.triage.ddmin import ddmin
from twinfer.runtime.triage.trials import BudgetError, CancelledError, Control

_MOST_SEARCHES = 8
_DISGUISES = 4
_SLIGHT_DAMAGE = 1e-2


class Culprits(NamedTuple):
    """These operators fail as a model of their own, and no longer do if any is left out."""

    operators: list[Operator]
    failure: ConversionFailure
    is_dynamic: bool = False
    """They fail only if the sizes of their inputs are left open."""


class CutSearch:
    def __init__(
        self,
        whole: ConversionFailure,
        converter: Converter,
        control: Control,
        deadline: float,
        tolerance: Tolerance | None = None,
    ) -> None:
        self._whole, self._source, self._converter = whole, whole.source, converter
        self._control, self._deadline, self._tolerance = control, deadline, tolerance
        self._inputs = self._source.worker.make_folder() / "inputs.pickle"
        self._inputs.write_bytes(pickle.dumps(whole.inputs))
        self._passed: set[tuple[tuple[str, ...], bool]] = set()
        self.trials = 0
        self.narrowest: Culprits | None = None
        """This is the smallest failing cut of the search that is under way."""
        self.saw_rounding = False

    def find(self) -> Iterator[Culprits]:
        """Yield each fault. Once an operator is found, the others of its type are tried alone and then left out."""
        remaining = list(self._source.outline.operators)
        for search in range(_MOST_SEARCHES):
            self.narrowest = None
            found = self._try(remaining, False)
            if not found and not search:
                found = self._try(remaining, True)
            if not found:
                return
            found = self._narrow(found)
            alike = [found.operators[-1]]
            if self._is_rounding(found):
                self.saw_rounding = True
            else:
                self.narrowest = None
                yield found
                if len(found.operators) == 1:
                    alike = [operator for operator in remaining if operator.type == alike[0].type]
                    yield from self._try_each([other for other in alike if other not in found.operators], found)
            remaining = [operator for operator in remaining if operator not in alike]

    def disguise(self, culprits: Culprits) -> ConversionFailure | None:
        """Return the same failure with made-up weights, inputs and names, if it shows with those."""
        attempts = (self._test(culprits.operators, culprits.is_dynamic, seed) for seed in range(_DISGUISES))
        return next(filter(None, attempts), None)

    def _try_each(self, operators: Sequence[Operator], like: Culprits) -> Iterator[Culprits]:
        for operator in operators:
            found, self.narrowest = self._try([operator], like.is_dynamic), None
            if found and not self._is_rounding(found):
                yield found

    def _narrow(self, found: Culprits) -> Culprits:
        ddmin(found.operators, lambda rest: bool(self._try(rest, found.is_dynamic)))
        assert self.narrowest
        return self.narrowest

    def _is_rounding(self, found: Culprits) -> bool:
        """Tell whether rounding explains a failure.

        One operator alone has the framework's very inputs, so a large error there is a fault even at a tie.
        """
        failure = found.failure
        if failure.status != WRONG:
            return False
        is_plain = len(found.operators) == 1 and failure.measure_damage(failure.actual) > _SLIGHT_DAMAGE
        return not is_plain and failure.is_within_rounding()

    def _try(self, operators: Sequence[Operator], is_dynamic: bool) -> Culprits | None:
        key = tuple(operator.name for operator in operators), is_dynamic
        if not operators or key in self._passed:
            return None
        if failure := self._test(operators, is_dynamic):
            self.narrowest = Culprits([*operators], failure, is_dynamic)
            return self.narrowest
        self._passed.add(key)
        return None

    def _test(
        self, operators: Sequence[Operator], is_dynamic: bool, seed: int | None = None
    ) -> ConversionFailure | None:
        """Return how a cut fails. One that cannot be made, run or compared shows nothing, and so passes."""
        self._check_time()
        self.trials += 1
        self._control.announce("converting cuts of the source graph", self.trials)
        source, names = self._source, [operator.name for operator in operators]
        folder = source.worker.make_folder()
        path, failure = folder / f"model{source.framework.suffix}", None
        try:
            inputs = source.worker.call(tasks.write_cut, source.path, self._inputs, names, path, is_dynamic, seed)
            cut = SourceFile(path, source.worker, folder=folder)
            failure = check_conversion(cut, self._converter, inputs, self._tolerance, self._deadline)
        except TwinferError:
            self._check_time()
        # If the whole model converts, a cut that does not has only been badly cut.
        if failure and (failure.status in (WRONG, INVALID) or self._whole.status not in (WRONG, INVALID)):
            return failure
        shutil.rmtree(folder)
        return None

    def _check_time(self) -> None:
        if self._control.cancelled:
            raise CancelledError("the work was cancelled")
        if time.monotonic() > self._deadline:
            raise BudgetError("the budget is spent")
