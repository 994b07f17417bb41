"""Chooses the next token from a row of logits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from twinfer.runtime.generation.errors import ParameterError

_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_GREEDY_BELOW = 1e-6
_FIRST_CANDIDATES = 256
"""Top-p looks among this many of the likeliest tokens first, as sorting a whole vocabulary takes milliseconds."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 and -1 keep every token."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """It applies to the prompt's tokens too, as in Transformers. The next two count only the answer's, as OpenAI's."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise ParameterError(f"{name} is {value}, but must be from {low} to {high}", name)

    @property
    def takes_likeliest(self) -> bool:
        return self.temperature < _GREEDY_BELOW and not self._has_penalties

    @property
    def _has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty or self.logit_bias)

    def choose_token(self, logits: np.ndarray, tokens: Sequence[int] | np.ndarray, prompt_length: int) -> int:
        """Return the token that follows `tokens`. The draw depends only on the seed and on the position."""
        scores = self.penalise(logits, tokens, prompt_length)
        if self.temperature < _GREEDY_BELOW:
            return int(scores.argmax())
        weights = np.exp((scores.astype(np.float64) - float(scores.max())) / self.temperature)
        candidates = self._find_candidates(weights)
        totals = np.cumsum(weights[candidates])
        draw = np.random.default_rng([self.seed % 2**64, len(tokens)]).random()
        return int(candidates[np.searchsorted(totals, draw * totals[-1], side="right")])

    def penalise(self, logits: np.ndarray, tokens: Sequence[int] | np.ndarray, prompt_length: int) -> np.ndarray:
        if not self._has_penalties:
            return logits
        scores, tokens = logits.astype(np.float64), np.asarray(tokens)
        if (penalty := self.repetition_penalty) != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self.frequency_penalty or self.presence_penalty:
            answered, counts = np.unique(tokens[prompt_length:], return_counts=True)
            scores[answered] -= counts * self.frequency_penalty + self.presence_penalty
        if self.logit_bias:
            scores[list(self.logit_bias)] += list(self.logit_bias.values())
        return scores

    def _find_candidates(self, weights: np.ndarray) -> np.ndarray:
        """Return the tokens that top-k, then top-p, and then min-p leave. The likeliest token has weight 1."""
        candidates = find_largest(weights, self.top_k) if self.top_k > 0 else np.arange(len(weights))
        if self.top_p < 1:
            wanted = self.top_p * weights[candidates].sum()
            if self.top_k <= 0:
                candidates = find_largest(weights, _FIRST_CANDIDATES)
                if weights[candidates].sum() < wanted:
                    candidates = find_largest(weights, len(weights))
            candidates = candidates[: np.searchsorted(np.cumsum(weights[candidates]), wanted) + 1]
        return candidates[weights[candidates] >= self.min_p] if self.min_p else candidates


def find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` largest values, the largest first."""
    positions = np.sort(np.argpartition(-values, count)[:count]) if count < len(values) else np.arange(len(values))
    return positions[np.argsort(-values[positions], kind="stable")]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - np.log(np.exp(shifted).sum())
