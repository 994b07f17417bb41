"""What the engine asks of a model: to append tokens to sequences, and give the logits that follow them.

`PlainDecoder` does that with any model on any device, by one ordinary call for each sequence.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinfer.runtime.devices.base import Executable, State
from twinfer.runtime.generation.ports import TextPorts

PAGED, PLAIN = "paged", "stateful_calls"
"""Replies name the way in which their tokens were computed."""


@dataclass(frozen=True)
class DecoderSettings:
    ports: TextPorts
    context: int
    needs_whole_prompt: bool = False


class Row(NamedTuple):
    """A row is one sequence in a step."""

    cache: Any
    """This is what the decoder made of the earlier tokens, or None if there are none."""
    position: int
    tokens: Sequence[int]


class Decoded(NamedTuple):
    logits: np.ndarray | None
    """Each row has the logits that follow its last token."""
    caches: Sequence[Any]
    fallback_layers: int
    likeliest: Sequence[int] = ()
    """A greedy step may give each row's next token here, and leave the logits on the device."""


class Decoder(ABC):
    name: str
    warning = ""
    """It tells the user why the model does not get the quicker decoder."""
    most_rows = 1

    @abstractmethod
    def decode(
        self, context: Executable, rows: Sequence[Row], deadline: float | None, is_greedy: bool = False
    ) -> Decoded:
        """Run one step on rows that have equally many new tokens. A greedy one needs only the likeliest next ones."""

    @abstractmethod
    def profile(self, context: Executable, rows: Sequence[Row]) -> list[Any]:
        """Return the times of a step's kernels. The rows' caches stay as they were."""

    @abstractmethod
    def count_chunk_tokens(self, wanted: int) -> int:
        """Return how many of a prompt's tokens to take in one step, given the engine's wish."""

    @abstractmethod
    def count_bytes(self, cache: Any, length: int) -> int:
        """Return the memory that a sequence takes at this length, as far as that is known."""

    def find_prefix(self, tokens: Sequence[int]) -> tuple[Any, int]:
        """Return a cache that holds the first of these tokens, never all, and how many it holds."""
        return None, 0

    def keep_prefix(self, tokens: Sequence[int], cache: Any) -> None:
        """Offer a cache of the first of these tokens to later sequences."""
        return

    def limit_prefixes(self, most_bytes: float) -> int:
        """Drop the prefixes that were used longest ago until the rest fit, and return their size."""
        return 0


_CHUNK_LOGITS = 8 << 20
"""A plain call gives logits for every token that it is fed, and a chunk of a prompt makes at most this many."""


class PlainDecoder(Decoder):
    name = PLAIN

    def __init__(self, settings: DecoderSettings, warning: str) -> None:
        self._settings = settings
        self.warning = warning

    def decode(
        self, context: Executable, rows: Sequence[Row], deadline: float | None, is_greedy: bool = False
    ) -> Decoded:
        (row,) = rows
        state: State = dict(row.cache or {})
        outcome = context.run(self._make_inputs(row), state, deadline)
        assert self._settings.ports.token_output is not None
        return Decoded(outcome.outputs[self._settings.ports.token_output][:, -1], [state], outcome.fallback_layers)

    def profile(self, context: Executable, rows: Sequence[Row]) -> list[Any]:
        (row,) = rows
        return context.profile(self._make_inputs(row), dict(row.cache or {}))

    def count_chunk_tokens(self, wanted: int) -> int:
        ports = self._settings.ports
        most = ports.find_bounds("input_ids", 1).high or self._settings.context
        if self._settings.needs_whole_prompt:
            return most
        return max(min(most, wanted, _CHUNK_LOGITS // (ports.vocabulary_size or 1)), 1)

    def count_bytes(self, cache: State | None, length: int) -> int:
        return sum(getattr(value, "nbytes", 0) for value in (cache or {}).values())

    def _make_inputs(self, row: Row) -> list[np.ndarray]:
        mask = np.ones((1, row.position + len(row.tokens)), np.int64)
        return self._settings.ports.make_inputs(np.array([row.tokens]), mask)
