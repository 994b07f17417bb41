"""A generation as its caller sees it: the polls to make, and the text that their tokens give.

It calls no device, so the library, the command line and the server each reach the engine in their own way.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from twinfer.runtime.generation.messages import NewTokens, Poll, TokenRequest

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
    request: TokenRequest
    stops: StopStrings
    detokenizer: Detokenizer

    def __post_init__(self) -> None:
        self.tokens = list(self.request.tokens)
        """They are the prompt's, and then the answer's."""
        self.prompt_length = len(self.tokens)
        self.finish_reason: FinishReason | None = None
        self.latest: NewTokens | None = None
        self.restart()

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def restart(self) -> None:
        """Have the next poll ask afresh for the rest of the answer, which depends only on its tokens and the seed."""
        self.id = uuid.uuid4().hex
        self._has_begun = False

    def make_poll(self) -> Poll:
        return Poll(self.id, None if self._has_begun else replace(self.request, tokens=list(self.tokens)))

    def accept(self, new: NewTokens) -> Iterator[Delta]:
        """Take the answer to a poll, and yield a delta for each of its tokens up to the end of the text."""
        self._has_begun, self.latest = True, new
        for token, logprobs in new.draws:
            self.tokens.append(token)
            has_ended = token in self.request.end_tokens
            text = "" if has_ended else self.detokenizer.push(token)
            if is_last := has_ended or self.answer_length == self.request.max_tokens:
                text += self.detokenizer.decode_pending()
            text = self.stops.push(text, is_last)
            if is_last or self.stops.is_stopped:
                self.finish_reason = "stop" if has_ended or self.stops.is_stopped else "length"
            yield Delta(text, logprobs, self.finish_reason)
            if self.finish_reason:
                return

    def stream(self, poll: Callable[[Poll], NewTokens]) -> Iterator[str]:
        """Poll with a blocking function, and yield the answer in pieces. The caller then ends it in the engine."""
        while not self.finish_reason:
            yield from filter(None, (delta.text for delta in self.accept(poll(self.make_poll()))))
