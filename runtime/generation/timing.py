"""Times and profiles the steps that give running answers their next tokens."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from twinfer.runtime.devices.base import Executable
from twinfer.runtime.errors import InputError
from twinfer.runtime.generation.decoding import DecoderSettings, Row
from twinfer.runtime.generation.messages import DecodingTimes
from twinfer.runtime.generation.paged_decoding import open_decoder

_CHUNK = 512
_TOKENS = 256
"""Every vocabulary has ids up to this, and a step's time does not depend on which they are."""


def time_decoding(
    settings: DecoderSettings, length: int, rows: int, steps: int, profiles: int, deadline: float, context: Executable
) -> DecodingTimes:
    """Time so many steps after `length` tokens in each row, and then profile so many. One that compiles goes first."""
    if length + steps + 2 > settings.context:
        raise InputError(f"{length} tokens and {steps + 2} steps do not fit the model's context of {settings.context}")
    running = DecodingSteps(context, settings, length, rows, deadline)
    seconds = [running.step() for _ in range(1 + steps)][1:]
    return DecodingTimes(
        running.decoder.name, running.fallback_layers, seconds, [running.profile() for _ in range(profiles)]
    )


class DecodingSteps:
    """It holds some sequences of seeded tokens, to which each step appends one."""

    def __init__(
        self, context: Executable, settings: DecoderSettings, length: int, count: int, deadline: float | None = None
    ) -> None:
        self._context = context
        self._deadline = deadline
        self._random = np.random.default_rng(0)
        self._tokens = min(settings.ports.vocabulary_size or _TOKENS, _TOKENS)
        self.decoder = open_decoder(context, settings, deadline)
        if count > self.decoder.most_rows:
            reason = f"; {self.decoder.warning}" if self.decoder.warning else ""
            raise InputError(f"a step of this model on this device has at most {self.decoder.most_rows} rows{reason}")
        self._caches = [self._feed_prompt(length) for _ in range(count)]
        self._position = length
        self.fallback_layers = 0

    def step(self) -> float:
        """Run one step, from tokens on the host to logits on the host, and return its seconds."""
        rows, started = self._make_rows(), time.perf_counter()
        _, caches, self.fallback_layers, _ = self.decoder.decode(self._context, rows, self._deadline)
        self._caches, self._position = list(caches), self._position + 1
        return time.perf_counter() - started

    def profile(self) -> list[Any]:
        return self.decoder.profile(self._context, self._make_rows())

    def _make_rows(self) -> list[Row]:
        tokens = self._draw_tokens(len(self._caches))
        return [Row(cache, self._position, [token]) for cache, token in zip(self._caches, tokens, strict=True)]

    def _feed_prompt(self, length: int) -> Any:
        cache, size = None, self.decoder.count_chunk_tokens(_CHUNK)
        for start in range(0, length, size):
            row = Row(cache, start, self._draw_tokens(min(size, length - start)))
            (cache,) = self.decoder.decode(self._context, [row], self._deadline).caches
        return cache

    def _draw_tokens(self, count: int) -> list[int]:
        return list(self._random.integers(0, self._tokens, count).tolist())
