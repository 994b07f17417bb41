"""From source operators that fail to a fault's description, with what other implementations say of it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinfer.runtime.conversion import tasks
from twinfer.runtime.conversion.check import INVALID, WRONG, ConversionFailure
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.origins import describe_operator
from twinfer.runtime.conversion.search import Culprits
from twinfer.runtime.conversion.tasks import Arrays
from twinfer.runtime.diff.compare import mismatches
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.triage.result import Fault, Outlier
from twinfer.runtime.workers import ModelFiles

_SENTENCES = {
    "shape": "The IR gives the wrong shape or type",
    "zeros": "The IR gives zeros",
    "nan_lost": "The IR gives a number in place of a NaN",
    "nan_made": "The IR gives a NaN in place of a number",
    "overflow": "The IR overflows to infinity where the result is finite",
    "values": "The IR gives the wrong values",
    INVALID: "The IR refuses inputs that the source model takes",
    "unsupported": "The converter refuses it",
    "crashed": "The converter kills its process",
    "timeout": "The converter hangs",
}
_BOILERPLATE = re.compile(
    r"Check '.* failed at |Exception from |FrontEnd API|Summary:|Model wasn't fully|-- Conversion is"
)


@dataclass(frozen=True)
class Testimony:
    """What other implementations make of a failure."""

    shown_by: str | None
    """A reproducer shows the fault on OpenVINO's "plugin" or its "reference", or on "twinfer"; None if on none."""
    outlier: Outlier | None = None
    """The converter is cleared, as this side is the one that is wrong."""

    @staticmethod
    def gather(failure: ConversionFailure, converter: Converter) -> Testimony:
        worker = failure.source.worker

        def ask(task: Callable[..., Arrays | None], *arguments: object) -> Arrays | None:
            with contextlib.suppress(TwinferError):
                return worker.call(task, *arguments, failure.inputs)
            return None

        if failure.status == WRONG:
            second = ask(tasks.run_independently, failure.source.path)
            if second and len(second) == len(failure.actual) and failure.is_repeated_in(second):
                return Testimony(None, "baseline")
        if not converter.plugin:
            return Testimony("twinfer")
        if not isinstance(failure.converted, ModelFiles):
            return Testimony("plugin")
        plugin = ask(tasks.run_on_plugin, converter, Path(failure.converted.xml))
        if plugin and failure.is_repeated_in(plugin):
            return Testimony("plugin")
        reference = ask(tasks.evaluate, converter, Path(failure.converted.xml))
        if reference and not failure.is_mended_in(reference):
            return Testimony("reference")
        if not plugin or not failure.is_mended_in(plugin):
            return Testimony("plugin")
        return Testimony(None, "reference" if reference or failure.status == INVALID else None)


def describe_fault(culprits: Culprits, converter: str) -> Fault:
    failure, operators = culprits.failure, culprits.operators
    cause, explanation, where = explain_failure(failure)
    return Fault(
        "conversion",
        [operator.name for operator in operators],
        [operator.type for operator in operators],
        cause,
        explanation,
        f"The expected values are those of {failure.source.framework.describe()}, and no device had a part in this.",
        needs=["dynamic shapes"] if culprits.is_dynamic else [],
        signal=getattr(failure.error, "signal", None),
        error=str(failure.error) if failure.error else None,
        where=where,
        sources=[*map(describe_operator, operators)],
        converter=converter,
    )


def explain_failure(failure: ConversionFailure) -> tuple[str, str, str | None]:
    """Return the cause, a sentence, and where the errors lie if that could be shown."""
    if failure.error:
        lines = [line.strip("- ") for line in str(failure.error).splitlines() if not _BOILERPLATE.search(line)]
        detail = getattr(failure.error, "signal", None) or next(filter(None, reversed(lines)), "it gives no reason")
        return failure.status, f"{_SENTENCES[failure.status]}: {detail[:300].rstrip('.')}.", None
    position, (comparison, bound) = next(iter(failure.mismatches.items()))
    if comparison.disagreement:
        return "shape", f"{_SENTENCES['shape']}: {comparison.disagreement}.", None
    actual, expected = failure.actual[position], failure.expected[position]
    wrong = mismatches(actual, expected, bound)
    cause, worst = _find_cause(actual[wrong], expected[wrong]), comparison.worst[0]
    claim = f"{_SENTENCES[cause]}: {comparison.where}" if comparison.where and cause == "values" else _SENTENCES[cause]
    example = f"{list(worst.index)} is {worst.actual}, and {worst.expected} in {failure.source.framework.name}"
    return cause, f"{claim} ({comparison.mismatched} of {comparison.total} wrong; {example}).", comparison.where


def _find_cause(got: np.ndarray, want: np.ndarray) -> str:
    if DType.of(want) is DType.string:
        return "values"
    got, want = got.astype(np.float64), want.astype(np.float64)
    patterns = {
        "nan_lost": np.isnan(want).all(),
        "nan_made": np.isnan(got).any(),
        "overflow": (np.isinf(got) & np.isfinite(want)).any(),
        "zeros": not got.any(),
    }
    return next((cause for cause, holds in patterns.items() if holds), "values")
