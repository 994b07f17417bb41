"""Judges a device's answer to a prompt token by token, and tells a wrong token from a near tie."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from twinfer.runtime.diff.bounds import Bound, MeasuredNoise, Tolerance
from twinfer.runtime.diff.compare import agree
from twinfer.runtime.diff.deviation import Deviation
from twinfer.runtime.diff.execution import RunStep, StepOutputs
from twinfer.runtime.diff.figures import measure_divergence
from twinfer.runtime.diff.prompt import Prompt
from twinfer.runtime.diff.report import Answer, DeviceResult, TokenAgreement, TokenOutcome
from twinfer.runtime.diff.sequence_judge import SequenceJudge
from twinfer.runtime.errors import DeviceError, TwinferError

_TIE = 3
"""Honest errors at two logits may close a margin of this many times the RMS error that the bound allows."""


def judge_token(
    prompt: Prompt, answer: Sequence[int], actual: np.ndarray, expected: np.ndarray, bound: Bound
) -> TokenAgreement:
    """Compare the tokens that two sides' logits choose after the baseline's answer so far."""
    scores = prompt.score(expected, answer)
    right = int(scores.argmax())
    if actual.shape != expected.shape:
        return TokenAgreement(len(answer), "wrong", prompt.spell(right), "", right, None, match=False)
    chosen, match = prompt.choose(actual, answer), agree(actual, expected, bound)
    row, margin = Deviation(actual[0, -1], expected[0, -1]), float(scores[right]) - float(scores[chosen])
    has_figures = not row.unlike.any()
    is_near = match or (has_figures and margin <= _measure_reach(bound, row, float(scores[right])))
    outcome: TokenOutcome = "same" if chosen == right else "near_tie" if is_near else "wrong"
    return TokenAgreement(
        len(answer),
        outcome,
        prompt.spell(right),
        prompt.spell(chosen),
        right,
        chosen,
        match,
        margin if math.isfinite(margin) else None,
        row.relative_error if has_figures else None,
        measure_divergence(row.actual, row.expected) if has_figures else None,
    )


def _measure_reach(bound: Bound, row: Deviation, best: float) -> float:
    """Return the widest margin between two logits that a healthy device might overturn."""
    if isinstance(bound, Tolerance):
        return 2 * (bound.atol + bound.rtol * abs(best))
    return _TIE * (bound.allowed if isinstance(bound, MeasuredNoise) else bound.level * row.signal)


class AnswerJudge:
    """It holds the baseline's answer to a prompt, and gathers each device's own."""

    def __init__(self, prompt: Prompt, judge: SequenceJudge, baselines: Mapping[int, DeviceResult]) -> None:
        """The `baselines` go by step."""
        self._prompt, self._judge, self._baselines = prompt, judge, baselines
        self._right = prompt.read_answer([baseline.outputs[prompt.logits] for baseline in baselines.values()])
        self._own: dict[str, list[int]] = {}
        self._failures: dict[str, TwinferError] = {}

    def take_own_answer(self, device: str, fed: StepOutputs, run: RunStep) -> None:
        """Have a device answer from its own tokens, unless it chose every token that it was `fed`."""
        position = self._prompt.ports.token_output
        assert position is not None
        with contextlib.suppress(DeviceError):
            if self._prompt.read_answer([outputs[position] for outputs in fed]) == self._right:
                self._own[device] = self._right
                return
        try:
            self._own[device] = self._prompt.generate(run)
        except TwinferError as error:
            self._failures[device] = error

    def describe_baseline(self) -> Answer:
        pieces = self._prompt.decode(self._right)
        return Answer("".join(pieces), pieces)

    def judge(self, device: str, run: Mapping[int, DeviceResult]) -> Answer:
        """Return a device's answer, with the agreement at each step of this run on the baseline's tokens."""
        name, tokens = self._prompt.logits, []
        for step, baseline in self._baselines.items():
            sides = run[step].outputs[name], baseline.outputs[name]
            bound = self._judge.at(step).bound(name, run[step], baseline)
            tokens.append(judge_token(self._prompt, self._right[:step], *sides, bound))
        pieces = self._prompt.decode(self._own[device]) if device in self._own else []
        wrong = next((token.position for token in tokens if token.outcome == "wrong"), None)
        return Answer("".join(pieces) if pieces else None, pieces, tokens, wrong)

    def doubt(self) -> Iterator[str]:
        for device, error in self._failures.items():
            yield f"{device} has no text of its own, as it failed when fed its own tokens: {error}"
