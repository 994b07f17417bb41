"""One probe of a converter, from the samples to the report and the reproducers."""

from __future__ import annotations

import contextlib
import math
import queue
import random
import re
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from twinfer.kernels.container import count_usable_cores, usable_memory
from twinfer.runtime.conversion.bundle import write_bundle
from twinfer.runtime.conversion.check import INVALID, WRONG, ConversionFailure, RandomModelError, check_conversion
from twinfer.runtime.conversion.converters import Converter
from twinfer.runtime.conversion.faults import Testimony, describe_fault, explain_failure
from twinfer.runtime.conversion.probe.samples import SPECIAL, TINY, Sample, list_samples, vary_inputs, write_sample
from twinfer.runtime.conversion.search import CutSearch
from twinfer.runtime.conversion.source_file import SourceFile
from twinfer.runtime.conversion.tasks import Arrays
from twinfer.runtime.conversion.worker import FrameworkWorker
from twinfer.runtime.devices.base import DeviceInfo, Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import InputError, ModelError, TwinferError
from twinfer.runtime.frameworks import Framework
from twinfer.runtime.probe import ProbeReport, Selection
from twinfer.runtime.probe.findings import rank
from twinfer.runtime.probe.report import CaseOutcome, CaseResult, Group, Harm
from twinfer.runtime.triage import Control
from twinfer.runtime.workers import DEFAULT_TIMEOUT

_WORKER_BYTES = 2 << 30
_SAMPLES_A_WORKER = 20
"""Fewer samples than this are not worth another worker's start."""
_SAVE_SECONDS = 10
_SLIGHT_DAMAGE = 0.01
_LACKS_OPERATOR = re.compile("No conversion rule found|has no translation")
_UNREADABLE = "twinfer cannot read the IR"
_OUTLIERS = {
    "baseline": "ONNX's reference implementation agrees with the IR, and not with ONNX Runtime",
    "reference": "OpenVINO runs the IR as the framework does, and only twinfer's reference differs",
}


def probe_converter(
    framework: Framework,
    device: DeviceId,
    selection: Selection,
    folder: Path,
    *,
    budget: float = math.inf,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
) -> ProbeReport:
    """Probe the converter by which a framework's models reach a device. The device itself runs nothing."""
    framework.require()
    deadline, converter = time.monotonic() + budget, Converter.choose(framework, device)
    with contextlib.ExitStack() as stack:
        workers = [first := stack.enter_context(FrameworkWorker())]
        name = first.call(converter.describe)
        samples = _choose(first.call(list_samples, framework), selection)
        count = min(count_usable_cores(), usable_memory() // _WORKER_BYTES, len(samples) // _SAMPLES_A_WORKER)
        workers += [stack.enter_context(FrameworkWorker()) for _ in range(count - 1)]
        info = DeviceInfo(f"{framework.extra} to {device}", f"the converter from {framework.describe()}", name)
        report = ProbeReport(asdict(info), complete=False, seed=selection.seed)
        prober = _Prober(framework, converter, report, folder, samples, deadline, timeout, progress)
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                list(pool.map(prober.drain, workers))
            finally:
                prober.deadline = 0
                prober.save()
    return report


def _choose(samples: list[Sample], selection: Selection) -> list[Sample]:
    """Return the samples in a seeded shuffle, so that a probe that is cut short has still seen all kinds."""
    for kind, asked in (("op", selection.ops), ("type", selection.types)):
        if unknown := set(asked) - {getattr(sample, kind) for sample in samples}:
            raise InputError(f"the framework has no sample of {kind} {min(unknown)!r}")
    chosen = [s for s in samples if s.op in (selection.ops or [s.op]) and s.type in (selection.types or [s.type])]
    random.Random(selection.seed).shuffle(chosen)
    return chosen[selection.first :: selection.every]


class _Prober:
    """Several threads share it, each with a worker of its own."""

    def __init__(
        self,
        framework: Framework,
        converter: Converter,
        report: ProbeReport,
        folder: Path,
        samples: list[Sample],
        deadline: float,
        timeout: float,
        progress: Progress | None,
    ) -> None:
        self._framework, self._converter, self._report, self._folder = framework, converter, report, folder
        self.deadline, self._timeout, self._progress = deadline, timeout, progress
        self._pending: queue.SimpleQueue[Sample] = queue.SimpleQueue()
        for sample in samples:
            self._pending.put(sample)
        self._total, self._done, self._saved = len(samples), 0, time.monotonic()
        self._groups: dict[str, Group] = {}
        self._lock = threading.RLock()

    def drain(self, worker: FrameworkWorker) -> None:
        worker.call(list_samples, self._framework)  # loading them is not held to a sample's timeout
        worker.timeout = self._timeout
        with contextlib.suppress(queue.Empty):
            while time.monotonic() < self.deadline:
                sample = self._pending.get_nowait()
                results = list(self._try(worker, sample))
                with self._lock:
                    self._report.cases += results
                    self._done += 1
                    if self._progress:
                        self._progress(sample.name, self._done, self._total)
                    if time.monotonic() > self._saved + _SAVE_SECONDS:
                        self.save()

    def save(self) -> None:
        with self._lock:
            self._report.complete, self._saved = self._done == self._total, time.monotonic()
            self._report.groups = list(self._groups.values())
            rank(self._report.groups)
            self._report.write(self._folder)

    def _try(self, worker: FrameworkWorker, sample: Sample) -> Iterator[CaseResult]:
        """Yield a sample's outcomes. One that the framework cannot export or run has none."""
        folder = worker.make_folder()
        with contextlib.suppress(TwinferError):
            path = folder / f"sample{self._framework.suffix}"
            written = worker.call(write_sample, self._framework, sample, self._report.seed, path)
            source = SourceFile(path, worker, folder=folder)
            result = self._judge(source, sample, "", written.inputs)
            is_refused = result.outcome == "unsupported" or result.reason == _UNREADABLE
            if is_refused and len(written.calls) > 1 and not _LACKS_OPERATOR.search(result.detail):
                for call in written.calls:  # one that is refused must not hide another that is wrong
                    yield from self._try(worker, sample._replace(name=f"{sample.name} call {call}", calls=(call,)))
                return
            yield result
            if result.outcome == "pass" and written.takes_any_values:
                gives_floats = all(spec.dtype.is_float for spec in source.signature.outputs)
                for variant, inputs in vary_inputs(written.inputs, gives_floats):
                    with contextlib.suppress(TwinferError):
                        yield self._judge(source, sample, variant, inputs)
        shutil.rmtree(folder)

    def _judge(self, source: SourceFile, sample: Sample, variant: str, inputs: Arrays) -> CaseResult:
        name = f"{sample.name} {variant}".strip()

        def conclude(outcome: CaseOutcome, detail: str = "", reason: str = "") -> CaseResult:
            return CaseResult(name, sample.op, sample.type, outcome, detail, reason)

        try:
            failure = check_conversion(source, self._converter, inputs, None, time.monotonic() + self._timeout)
        except RandomModelError:
            return conclude("undefined", reason="it draws random numbers")
        except ModelError as error:
            return conclude("undefined", str(error), _UNREADABLE)
        if not failure:
            return conclude("pass")
        detail = explain_failure(failure)[1]
        if failure.status == "unsupported":
            return conclude("unsupported", detail)
        if reason := self._file(failure, name, sample, variant):
            return conclude("undefined", detail, reason)
        return conclude("wrong" if failure.status in (WRONG, INVALID) else "crash", detail)

    def _file(self, failure: ConversionFailure, name: str, sample: Sample, variant: str) -> str | None:
        """Add a failure to its finding, with a reproducer if it is the first. Return why it is none, if it is not."""
        search = CutSearch(failure, self._converter, Control(), math.inf)
        if not (culprits := next(search.find(), None)):
            return "the operator magnifies rounding" if search.saw_rounding else None
        testimony = Testimony.gather(culprits.failure, self._converter)
        if testimony.outlier:
            return _OUTLIERS[testimony.outlier]
        fault = describe_fault(culprits, self._report.device["driver"])
        harm = _assess(culprits.failure, variant)
        key = "faults/" + re.sub(r"[^\w.+-]", "_", f"{'+'.join(fault.ops[:3])}-{sample.type}-{variant or fault.cause}")
        with self._lock:
            group = self._groups.setdefault(key, Group(fault, [], sample.type, "certain", harm))
            group.cases.append(name)
        if group.fault is fault and testimony.shown_by:
            group.certainty, fault.reproducer = "likely" if variant == SPECIAL else "certain", key
            write_bundle(self._folder / key, fault, culprits.failure, testimony.shown_by)
        elif group.fault is fault:
            group.certainty = "doubtful"
        return None


def _assess(failure: ConversionFailure, variant: str) -> Harm:
    if failure.status != WRONG:
        return "error" if failure.status == INVALID else "crash"
    if variant == SPECIAL:
        return "special values"
    is_slight = variant == TINY or failure.measure_damage(failure.actual) < _SLIGHT_DAMAGE
    return "lost precision" if is_slight else "wrong values"
