"""One step of a generation, as it runs beside the device, so that only a token comes back and never the logits.

A step says what is wanted, and not how the model is fed. Here it is one plain call over the sequence's own variables.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twinfer.runtime.devices.base import Executable, Outcome, State
from twinfer.runtime.errors import DeviceError
from twinfer.runtime.generation.ports import TextPorts
from twinfer.runtime.generation.sampling import Sampling, find_largest, log_softmax

ENGINE = "stateful_calls"
"""Replies name the way in which their tokens were computed."""
_KEY = "generation"


class _History(NamedTuple):
    tokens: np.ndarray
    variables: State

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(getattr(value, "nbytes", 0) for value in self.variables.values())


@dataclass(frozen=True)
class DecodeStep:
    """A step appends tokens to a sequence, and may choose the one that follows them."""

    ports: TextPorts
    tokens: list[int]
    position: int
    """The sequence holds this many tokens before the step. At 0 it starts afresh."""
    prompt_length: int
    sampling: Sampling | None
    """It is None for every chunk of a prompt but the last."""
    top_logprobs: int | None = None

    def run(self, context: Executable, state: State | None, deadline: float | None = None) -> Outcome:
        """Run the step. One that fails leaves the state as it was.

        With `sampling`, the first output holds the chosen token and then the `top_logprobs` likeliest ones. Unless
        that number is None, the second holds their log-probabilities, before any penalty or temperature.
        """
        assert state is not None and self.ports.token_output is not None
        before = state[_KEY] if self.position else _History(np.empty(0, np.int64), {})
        history = _History(np.append(before.tokens, self.tokens), dict(before.variables))
        inputs = self.ports.make_inputs(np.array([self.tokens]), np.ones((1, len(history.tokens)), np.int64))
        outcome = context.run(inputs, history.variables, deadline)
        logits = outcome.outputs[self.ports.token_output][0, -1]
        outputs = self._choose(self.sampling, logits.astype(np.float32), history.tokens) if self.sampling else []
        state[_KEY] = history
        return Outcome(outputs, outcome.fallback_layers)

    def _choose(self, sampling: Sampling, logits: np.ndarray, tokens: np.ndarray) -> list[np.ndarray]:
        if not np.isfinite(largest := logits.max()):
            raise DeviceError(f"the logits after {len(tokens)} tokens hold {largest}, so no token can be chosen")
        chosen = np.array([sampling.choose_token(logits, tokens, self.prompt_length)])
        if self.top_logprobs is None:
            return [chosen]
        listed = np.append(chosen, find_largest(logits, self.top_logprobs))
        return [listed, log_softmax(logits)[listed]]
