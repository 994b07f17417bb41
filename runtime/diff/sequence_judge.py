"""Judges a device's runs step by step. The bound at a step is measured by rounding along the whole sequence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from twinfer.runtime.diff.bounds import Tolerance
from twinfer.runtime.diff.execution import Calls, StepOutputs, Trace, are_identical
from twinfer.runtime.diff.judge import Judge
from twinfer.runtime.diff.report import DeviceResult
from twinfer.runtime.diff.simulation import Rounding
from twinfer.runtime.graph import Graph


class SequenceJudge:
    def __init__(
        self,
        graph: Graph,
        calls: Calls,
        asked: Sequence[str],
        tolerance: Tolerance | None,
        run_reference: Callable[[Rounding | None], Trace],
    ) -> None:
        self._graph, self._calls, self._asked, self._tolerance = graph, calls, asked, tolerance
        self._names = [port.name for port in graph.outputs]
        self._run_reference = cache(run_reference)
        self._judges: dict[int, Judge] = {}

    def at(self, step: int) -> Judge:
        if step not in self._judges:
            self._judges[step] = Judge(self._graph, self._calls[step], self._tolerance, partial(self._simulate, step))
        return self._judges[step]

    def split(self, trace: Trace) -> dict[int, DeviceResult]:
        """Return the result at each step, with the outputs that were asked for. A device that failed has none."""
        named = (dict(zip(self._names, outputs, strict=True)) for outputs in trace.steps)
        return {
            step: replace(trace.result, step=step, outputs={name: outputs[name] for name in self._asked})
            for step, outputs in enumerate(named)
        }

    def _simulate(self, step: int, rounding: Rounding | None) -> DeviceResult:
        trace = self._run_reference(rounding)
        outputs = dict(zip(self._names, trace.steps[step], strict=True)) if trace.steps else {}
        return replace(trace.result, outputs=outputs)


class Tally:
    """Counts one device's wrong runs, and keeps the one that goes wrong soonest."""

    def __init__(
        self, judge: SequenceJudge, baselines: Mapping[int, DeviceResult], judged: Sequence[str] | None = None
    ) -> None:
        """The `baselines` go by step. Only the `judged` outputs count, which by default are all of theirs."""
        self._judge, self._baselines, self._judged = judge, baselines, judged
        self._wrong_runs = 0
        self._latest: tuple[StepOutputs, int | None] | None = None
        self.first_step: int | None = None
        self.wrong_run: dict[int, DeviceResult] = {}

    def add(self, result: DeviceResult, outputs: StepOutputs) -> None:
        run = self._judge.split(Trace(result, outputs))
        if self._latest is None or not are_identical(outputs, self._latest[0]):
            self._latest = outputs, next((step for step in self._baselines if not self._agrees(run[step])), None)
        if (step := self._latest[1]) is not None:
            self._wrong_runs += 1
            if self.first_step is None or step < self.first_step:
                self.first_step, self.wrong_run = step, run

    def choose_run(self, trace: Trace) -> dict[int, DeviceResult]:
        """Return the run that goes wrong soonest, or the first if none does."""
        return self.wrong_run or self._judge.split(trace)

    def summarise(self, trace: Trace, step: int) -> DeviceResult:
        """Return the device's result at its first wrong step, or at this step if it has none."""
        if trace.result.status != "ok":
            return trace.result
        step = step if self.first_step is None else self.first_step
        run = self.choose_run(trace)
        result = replace(trace.result, step=step, outputs=run[step].outputs)
        if not (baseline := self._baselines.get(step)):
            return result
        judged = self._baselines.items() if len(run) > 1 else ()
        return replace(
            self._judge.at(step).judge(result, baseline),
            expected=baseline.outputs,
            first_mismatch_step=self.first_step,
            mismatched_repeats=self._wrong_runs,
            agreement=tuple(self._judge.at(n).measure(run[n], right) for n, right in judged),
        )

    def _agrees(self, result: DeviceResult) -> bool:
        baseline = self._baselines[result.step]
        return self._judge.at(result.step).agrees(result, baseline, self._judged or list(baseline.outputs))
