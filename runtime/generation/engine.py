"""The generation engine: it runs all of a model's answers on a thread of its own, with continuous batching.

Each round gives every running answer its next token, in as few calls as the decoder allows, and then takes one chunk's
worth of the waiting prompts. So a long prompt slows the others, but never stalls them. The engine runs a few tokens
ahead of its callers, who poll for them.

Answers get memory in the order of their arrival. One that does not fit waits, and one that no longer fits is
pre-empted: it gives its cache up, and computes it again from its tokens when there is room.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from twinfer.runtime.deadline import Deadline, check_deadline
from twinfer.runtime.devices.base import Executable
from twinfer.runtime.errors import DeadlineError, DeviceError, LimitError, NoRoomError
from twinfer.runtime.generation.decoding import Decoded, Decoder, Row
from twinfer.runtime.generation.errors import GenerationLostError
from twinfer.runtime.generation.messages import Draw, NewTokens, Poll, TokenRequest
from twinfer.runtime.generation.sampling import find_largest, log_softmax

_LOOKAHEAD = 32
"""An answer pauses when its caller has yet to fetch this many tokens."""
_SHARED_CHUNK, _LONE_CHUNK = 128, 512
"""A round takes this many tokens of prompts while answers are running, and this many while none is."""
_PREFIX_SHARE = 0.25
_PREFIX_IDLE_SECONDS = 600.0
_POLL_SECONDS = 0.02

UseContext = Callable[[Callable[[Executable], Any], float], Any]
"""It calls a function with an execution context of the model, waiting for one until the deadline."""


class Budget(Protocol):
    most_bytes: float

    def claim(self, owner: Hashable, size: int) -> bool:
        """Count this many bytes for the owner, in place of its last claim, and tell whether they fit."""


@dataclass(eq=False)
class _Answer:
    request: TokenRequest
    tokens: list[int]
    deadline: float
    """This is the deadline of its latest poll."""
    changed: threading.Condition
    cache: Any = None
    position: int = 0
    """The cache holds this many of the tokens."""
    size: int = 0
    """The cache took this many bytes when it was last counted."""
    last_chunk: int = 0
    cached_tokens: int = 0
    fallback_layers: int = 0
    draws: list[Draw] = field(default_factory=list)
    """The caller has yet to fetch these."""
    error: Exception | None = None
    is_over: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position


class Engine:
    """Any thread may poll. Only the engine's own thread touches the decoder and the caches."""

    def __init__(self, use_context: UseContext, budget: Budget | None = None) -> None:
        self._use_context = use_context
        self._budget = budget
        self._decoder: Decoder | None = None
        self._lock = threading.RLock()  # a generator that is collected ends its answer on whatever thread that is
        self._answers: dict[str, _Answer] = {}
        self._in_step: Sequence[_Answer] = ()
        self._is_running = False
        self._is_closed = False
        self._idle_since = time.monotonic()
        self._most_answers = math.inf
        """It is lowered when the device itself runs out of memory, and rises again as answers end."""
        self._chunks = itertools.count(1)

    @property
    def is_busy(self) -> bool:
        return self._is_running or bool(self._answers)

    def poll(self, poll: Poll, deadline: float = math.inf) -> NewTokens:
        """Return at least one new token. An error ends the generation, as does its last token."""
        with self._lock:
            if poll.request:
                changed = threading.Condition(self._lock)
                self._answers[poll.id] = _Answer(poll.request, list(poll.request.tokens), deadline, changed)
            if (answer := self._answers.get(poll.id)) is None:
                raise GenerationLostError("the device's worker does not have the answer any more")
            answer.deadline = float(deadline)
            try:
                self._wait_for_draws(answer, deadline)
            except BaseException as error:
                self.end(poll.id)
                # Staying for a step that nobody wants lets the supervisor notice a device that hangs.
                while isinstance(error, DeadlineError) and answer in self._in_step and self._is_unwanted():
                    answer.changed.wait(_POLL_SECONDS)
                raise
            draws, answer.draws = answer.draws, []
            if answer.is_over and not answer.error:
                self._answers.pop(poll.id, None)
            self._start()
            decoder = self._decoder
            assert decoder is not None
            return NewTokens(draws, decoder.name, decoder.warning, answer.fallback_layers, answer.cached_tokens)

    def end(self, identity: str) -> None:
        """Stop a generation and free its cache, if it is still there."""
        with self._lock:
            if answer := self._answers.pop(identity, None):
                answer.is_over = True
                self._start()

    def close(self) -> None:
        """End every generation, and give up all of the engine's memory."""
        with self._lock:
            self._is_closed = True
            for identity in list(self._answers):
                self.end(identity)
            if self._decoder and not self._is_running:
                self._claim(self._decoder.limit_prefixes(0))

    def tidy(self) -> None:
        """End the generations whose callers are gone, and drop the prefixes of an engine that has long been idle."""
        with self._lock:
            for identity, answer in list(self._answers.items()):
                if time.monotonic() > answer.deadline + 1:
                    self.end(identity)
            if self._decoder and not self.is_busy and time.monotonic() > self._idle_since + _PREFIX_IDLE_SECONDS:
                self._claim(self._decoder.limit_prefixes(0))

    def _wait_for_draws(self, answer: _Answer, deadline: float) -> None:
        while not answer.draws:
            if answer.error:
                raise answer.error
            if answer.is_over:
                raise GenerationLostError("the answer was ended")
            check_deadline(deadline)
            self._start()
            answer.changed.wait(_POLL_SECONDS)

    def _start(self) -> None:
        if not self._is_running:
            threading.Thread(target=self._run_rounds, name="generation").start()
            self._is_running = True

    def _run_rounds(self) -> None:
        """Work until no answer can go on. A poll starts this again."""
        while True:
            with self._lock:
                answers = [answer for answer in self._answers.values() if not answer.is_over]
                if self._decoder:
                    answers = [
                        answer for answer in self._admit(self._decoder, answers) if len(answer.draws) < _LOOKAHEAD
                    ]
                if not answers:
                    self._is_running, self._idle_since = False, time.monotonic()
                    return
            try:
                if self._decoder:
                    self._run_round(self._decoder, answers)
                else:
                    self._attempt(answers, partial(self._open, answers[0].request))
            except Exception as error:  # the callers would wait for ever if it ended this thread
                self._recover(answers, error)

    def _open(self, request: TokenRequest, context: Executable, deadline: float) -> None:
        from twinfer.runtime.generation.paged_decoding import open_decoder  # it imports the whole compiler

        self._decoder = open_decoder(context, request.settings, deadline)

    def _admit(self, decoder: Decoder, answers: list[_Answer]) -> list[_Answer]:
        """Return the oldest answers that fit the memory together, and take their caches from the others."""
        most = self._budget.most_bytes if self._budget else math.inf
        for answer in answers:
            answer.size = decoder.count_bytes(answer.cache, len(answer.tokens)) or answer.size
            if answer.size > most:
                limit = f"above the limit of {most:,} (half of --memory-budget)"
                self._fail(answer, LimitError(f"the answer's cache would hold {answer.size:,} bytes, {limit}"))
        answers = [answer for answer in answers if not answer.is_over]
        admitted = answers[: int(min(len(answers), self._most_answers))]
        prefix_bytes = decoder.limit_prefixes(0 if self._is_closed else most * _PREFIX_SHARE)
        while not self._claim(prefix_bytes + sum(answer.size for answer in admitted)) and (prefix_bytes or admitted):
            if not prefix_bytes:
                admitted.pop()
            prefix_bytes = decoder.limit_prefixes(0)
        for answer in answers[len(admitted) :]:
            answer.cache, answer.position = None, 0
        return admitted

    def _claim(self, size: int) -> bool:
        return self._budget is None or self._budget.claim(self, size)

    def _run_round(self, decoder: Decoder, answers: Sequence[_Answer]) -> None:
        running = [answer for answer in answers if answer.pending == 1]
        prompts = sorted((answer for answer in answers if answer.pending > 1), key=lambda answer: answer.last_chunk)
        for start in range(0, len(running), decoder.most_rows):
            self._step(decoder, running[start : start + decoder.most_rows], 1)
        room = _SHARED_CHUNK if running or len(prompts) > 1 else _LONE_CHUNK
        for answer in prompts:
            if room <= 0:
                break
            cache, position = decoder.find_prefix(answer.tokens)
            if position > answer.position:
                if len(answer.tokens) == answer.request.prompt_length:
                    answer.cached_tokens = min(answer.cached_tokens + position - answer.position, position)
                answer.cache, answer.position = cache, position
            count = min(decoder.count_chunk_tokens(max(room, _SHARED_CHUNK)), answer.pending)
            answer.last_chunk = next(self._chunks)
            self._step(decoder, [answer], count)
            room -= count

    def _step(self, decoder: Decoder, answers: Sequence[_Answer], count: int) -> None:
        rows = [Row(x.cache, x.position, x.tokens[x.position : x.position + count]) for x in answers]
        is_greedy = all(x.request.sampling.takes_likeliest and x.request.top_logprobs is None for x in answers)
        decoded = self._attempt(answers, lambda context, deadline: decoder.decode(context, rows, deadline, is_greedy))
        if decoded is None:
            return
        for row, (answer, cache) in enumerate(zip(answers, decoded.caches, strict=True)):
            answer.cache, answer.position = cache, answer.position + count
            answer.fallback_layers = max(answer.fallback_layers, decoded.fallback_layers)
            if not answer.pending:
                self._draw(answer, decoded, row)
            if (count > 1 or answer.is_over) and not answer.error:
                decoder.keep_prefix(answer.tokens, cache)
            if answer.is_over:
                answer.cache = None
                self._most_answers += 1

    def _attempt(self, answers: Sequence[_Answer], work: Callable[[Executable, float], Any]) -> Any:
        """Do some work for these answers, which stops once all of them have ended. Return None if it did not finish."""
        self._in_step = answers
        deadline = Deadline(math.inf, self._is_unwanted)
        try:
            return self._use_context(lambda context: work(context, deadline), deadline)
        except Exception as error:
            self._recover(answers, error.with_traceback(None))
            return None
        finally:
            self._in_step = ()

    def _recover(self, answers: Sequence[_Answer], error: Exception) -> None:
        if isinstance(error, NoRoomError) and self._decoder:
            holders = sum(not x.is_over and (x.cache is not None or x in answers) for x in list(self._answers.values()))
            if self._decoder.limit_prefixes(math.inf):
                self._decoder.limit_prefixes(0)
                return
            if holders > 1:
                self._most_answers = holders - 1
                return
        for answer in answers:
            if not answer.is_over:
                self._fail(answer, error)

    def _is_unwanted(self) -> bool:
        return all(answer.is_over for answer in self._in_step)

    def _draw(self, answer: _Answer, decoded: Decoded, row: int) -> None:
        request = answer.request
        try:
            draw = _choose(request, decoded, row, answer.tokens)
        except Exception as error:
            return self._fail(answer, error)
        with self._lock:
            answer.tokens.append(draw.token)
            answer.draws.append(draw)
            if draw.token in request.end_tokens or len(answer.tokens) - request.prompt_length >= request.max_tokens:
                answer.is_over = True
            return answer.changed.notify()

    def _fail(self, answer: _Answer, error: Exception) -> None:
        with self._lock:
            answer.error, answer.is_over, answer.cache = error, True, None
            answer.changed.notify()


def _choose(request: TokenRequest, decoded: Decoded, row: int, tokens: Sequence[int]) -> Draw:
    if decoded.logits is None:
        return Draw(decoded.likeliest[row], [])
    logits = decoded.logits[row].astype(np.float32, copy=False)
    if not np.isfinite(largest := logits.max()):
        raise DeviceError(f"the logits after {len(tokens)} tokens hold {largest}, so no token can be chosen")
    token = request.sampling.choose_token(logits, tokens, request.prompt_length)
    if request.top_logprobs is None:
        return Draw(token, [])
    listed = np.append(token, find_largest(logits, request.top_logprobs))
    return Draw(token, list(zip(listed.tolist(), log_softmax(logits)[listed].tolist(), strict=True)))
