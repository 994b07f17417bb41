"""A generation as its caller sees it: the steps to run, and the text that their tokens make.

It calls no device, so the library, the command line and the server each run its steps in their own way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from twinfer.runtime.generation.decoding import DecodeStep
from twinfer.runtime.generation.ports import TextPorts
from twinfer.runtime.generation.sampling import Sampling

if TYPE_CHECKING:
    from twinfer.runtime.generation.tokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


class Delta(NamedTuple):
    """A delta is what one new token adds to the answer."""

    text: str
    """It is empty while a character is incomplete, or while the text may be the start of a stop string."""
    logprobs: list[tuple[int, float]]
    """If they were asked for, these are the chosen token and then the likeliest ones, with their log-probabilities."""
    finish_reason: FinishReason | None


class StopStrings:
    """It cuts a text before its first stop string, and holds back an ending that may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.is_stopped = False

    def push(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(starts)]
        doubtful = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        end = len(text) if is_last else next(doubtful, len(text))
        self._held = text[end:]
        return text[:end]


@dataclass(eq=False)
class Generation:
    ports: TextPorts
    tokens: list[int]
    """They are the prompt's, and then the answer's."""
    sampling: Sampling
    max_tokens: int
    end_tokens: frozenset[int]
    stops: StopStrings
    detokenizer: Detokenizer
    chunk_size: int
    """A step takes at most this many of the prompt's tokens."""
    top_logprobs: int | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.finish_reason: FinishReason | None = None
        self._position = 0

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def next_step(self) -> DecodeStep:
        chunk = self.tokens[self._position : self._position + self.chunk_size]
        sampling = self.sampling if self._position + len(chunk) == len(self.tokens) else None
        return DecodeStep(self.ports, chunk, self._position, self.prompt_length, sampling, self.top_logprobs)

    def accept(self, outputs: Sequence[np.ndarray]) -> Delta | None:
        """Take the outputs of `next_step`. A step in the middle of the prompt gives no delta."""
        self._position = min(self._position + self.chunk_size, len(self.tokens))
        if not outputs:
            return None
        self.tokens.append(token := int(outputs[0][0]))
        has_ended = token in self.end_tokens
        text = "" if has_ended else self.detokenizer.push(token)
        if is_last := has_ended or self.answer_length == self.max_tokens:
            text += self.detokenizer.decode_pending()
        text = self.stops.push(text, is_last)
        if is_last or self.stops.is_stopped:
            self.finish_reason = "stop" if has_ended or self.stops.is_stopped else "length"
        logprobs = list(zip(outputs[0].tolist(), outputs[1].tolist(), strict=True)) if outputs[1:] else []
        return Delta(text, logprobs, self.finish_reason)

    def rewind(self) -> None:
        """Have the next steps compute the state again from the first token, as it has been lost or given up."""
        self._position = 0

    def stream(self, run: Callable[[DecodeStep], Sequence[np.ndarray]]) -> Iterator[str]:
        """Run every step with a blocking function, and yield the answer in pieces."""
        while not self.finish_reason:
            if (delta := self.accept(run(self.next_step()))) and delta.text:
                yield delta.text
