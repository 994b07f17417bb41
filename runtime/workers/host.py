"""What lives inside a worker: loaded models, their contexts and their sequences. It knows no transport."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import psutil

from twinfer.kernels.container import usable_memory
from twinfer.runtime import heap, limits
from twinfer.runtime.deadline import Deadline, check_deadline
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import DeviceInfo, Executable, State
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.devices.context_pool import ContextPool
from twinfer.runtime.devices.machine import machine_facts
from twinfer.runtime.errors import DeadlineError, DeviceError, LimitError, NoRoomError, TwinferError
from twinfer.runtime.generation.decoding import DecoderSettings
from twinfer.runtime.generation.engine import Engine
from twinfer.runtime.generation.messages import DecodingTimes, Poll
from twinfer.runtime.workers.messages import Call, Request, Run, SequenceStep
from twinfer.runtime.workers.sequences import SequenceStates
from twinfer.runtime.workers.sources import ModelSource

_HOLD_BACK_SECONDS = 0.01
"""A call's answer waits about this long at most for the later calls of its request."""
_LOCK_POLL_SECONDS = 0.01
_BUDGET_CHECK_SECONDS = 1.0
_CONTEXT_IDLE_SECONDS = 30.0
_ALWAYS_SENDABLE = 1 << 20
_LEAST_STATE_BYTES = 16 << 20

T = TypeVar("T")
_ModelKey = tuple[DeviceId, ModelSource]
IsCancelled = Callable[[int], bool]
"""It tells whether the request's call at this position has been cancelled."""

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Work:
    """This is a request while a thread of the Host is on it."""

    request: Request
    is_cancelled: IsCancelled
    deadline: float
    """It is the deadline of the call that is running, or else the request's."""


_current_work: ContextVar[_Work | None] = ContextVar("current_work", default=None)


@dataclass(eq=False)
class _LoadedModel:
    key: _ModelKey
    answers_as: str
    """This is the device's full id, for replies."""
    contexts: ContextPool
    engine: Engine | None = None
    """A model has one from its first generation on."""
    last_used: float = field(default_factory=time.monotonic)
    running: set[int] = field(default_factory=set)
    """It holds the id of each thread that runs one of the model's calls."""

    @property
    def is_busy(self) -> bool:
        return bool(self.running or (self.engine and self.engine.is_busy))


def default_memory_budget() -> int:
    return usable_memory() // 2


class Host:
    """A host takes requests through `handle`, from any number of threads.

    Calls run side by side, each in an execution context of its own. On a device that has no contexts, they wait for
    each other and for compiles.
    """

    def __init__(self, memory_budget: int | None = None) -> None:
        """While the process is resident in more bytes than the budget, idle executables are dropped."""
        self._loaded: dict[_ModelKey, _LoadedModel] = {}
        self._sequences = SequenceStates(max(memory_budget // 2, _LEAST_STATE_BYTES) if memory_budget else math.inf)
        self._default_stream = threading.Lock()
        self._compiling = self._default_stream
        """It becomes a lock of its own once the device is known to have contexts."""
        self._starting_engines = threading.Lock()
        self._memory_budget = memory_budget
        self._next_budget_check = 0.0

    def tidy(self) -> None:
        """Free the sequences and the contexts that have been idle for too long."""
        self._sequences.expire()
        models = list(self._loaded.values())
        for loaded in models:
            if loaded.engine:
                loaded.engine.tidy()
        if sum(loaded.contexts.trim(_CONTEXT_IDLE_SECONDS) for loaded in models):
            heap.return_freed_memory()

    def handle(self, request: Request, is_cancelled: IsCancelled) -> Any:
        """Call one of the methods below. Whatever goes wrong is raised as a TwinferError."""
        work = _Work(request, is_cancelled, request.deadline)
        token = _current_work.set(work)
        try:
            return getattr(self, request.method)(work, *request.arguments)
        except TwinferError:
            raise
        except Exception as error:
            raise _blame_device(error) from error
        finally:
            _current_work.reset(token)

    def survey(self, work: _Work, family: str) -> list[DeviceInfo]:
        return [device.info for device in catalog.devices_of(family)]

    def versions(self, work: _Work) -> dict[str, str]:
        return machine_facts()

    def describe(self, work: _Work) -> DeviceInfo:
        assert work.request.device
        return catalog.find(work.request.device).info

    def ping(self, work: _Work) -> None:
        """Do nothing, which shows that the process still runs Python."""

    def perform(self, work: _Work, task: Callable[[], Any]) -> Any:
        return task()

    def load(self, work: _Work) -> int:
        """Compile the model, and return how many calls are worth running side by side on its device."""
        return self._load(work).contexts.most_streams

    def end_sequence(self, work: _Work, step: SequenceStep) -> None:
        """Free the state of a sequence, or of the generation that has the step's id."""
        key = work.request.device, work.request.model
        self._sequences.end(key, step)
        if (loaded := self._loaded.get(key)) and loaded.engine:  # type: ignore[arg-type]
            loaded.engine.end(str(step.id))

    def run(self, work: _Work) -> list[Run | TwinferError]:
        """Run the calls in order, and return each one's own outcome.

        If they turn out to be slow, only the first ones are answered, and the others are left as if never sent.
        """
        outcomes: list[Run | TwinferError] = []
        answer_by = math.inf

        def must_stop(position: int) -> bool:
            return work.is_cancelled(position) or time.monotonic() > answer_by

        for position, call in enumerate(work.request.calls):
            work.deadline = Deadline(call.deadline, partial(must_stop, position))
            try:
                outcomes.append(self._run_call(work, call))
            except TwinferError as error:
                if isinstance(error, DeadlineError) and time.monotonic() > answer_by:
                    break
                outcomes.append(error.with_traceback(None))
            except Exception as error:
                outcomes.append(_blame_device(error))
            answer_by = min(answer_by, time.monotonic() + _HOLD_BACK_SECONDS)
        return outcomes

    def profile(self, work: _Work, inputs: list[np.ndarray]) -> list[Any]:
        return self._use_context(self._load(work), lambda context: context.profile(inputs), work.deadline)

    def time_decoding(
        self, work: _Work, settings: DecoderSettings, length: int, rows: int, steps: int, profiles: int
    ) -> DecodingTimes:
        from twinfer.runtime.generation.timing import time_decoding  # it imports the whole compiler

        loaded = self._load(work)
        measure = partial(time_decoding, settings, length, rows, steps, profiles, work.deadline)
        return self._use_context(loaded, measure, work.deadline)

    def sources(self, work: _Work) -> dict[str, str]:
        return self._load(work).contexts.executable.sources()

    def precision(self, work: _Work) -> str | None:
        return self._load(work).contexts.executable.precision

    def read_variables(self, work: _Work, step: SequenceStep) -> dict[str, np.ndarray]:
        loaded = self._load(work)
        return loaded.contexts.executable.read_variables(self._sequences.begin_step(loaded.key, step))

    def unload(self, work: _Work, thorough: bool) -> None:
        for key in list(self._loaded):
            if key[1] == work.request.model:
                self._drop(key)
        if thorough:
            heap.return_freed_memory()

    def _run_call(self, work: _Work, call: Call) -> Run:
        check_deadline(work.deadline)
        loaded = self._load(work)
        loaded.running.add(thread := threading.get_ident())
        try:
            if call.poll:
                run = self._poll(work, call.poll, loaded)
            else:
                run = self._run_step(work, call, call.step, loaded) if call.step else self._execute(work, call, loaded)
        finally:
            loaded.last_used = time.monotonic()
            loaded.running.discard(thread)
        self._keep_to_budget(loaded)
        return run

    def _run_step(self, work: _Work, call: Call, step: SequenceStep, loaded: _LoadedModel) -> Run:
        while not self._sequences.acquire(loaded.key, step, _LOCK_POLL_SECONDS):
            check_deadline(work.deadline)
        try:
            state = self._sequences.begin_step(loaded.key, step)
            try:
                run = self._execute(work, call, loaded, state)
                self._sequences.commit_step(loaded.key, step, state)
            except Exception as error:
                if step.start or all(map(_can_roll_back, state.values())):
                    raise
                # The device keeps the variables inside itself, as OpenVINO does, so they cannot be rolled back.
                self._sequences.end(loaded.key, step)
                failure = error if isinstance(error, TwinferError) else _blame_device(error)
                failure.ends_sequence = True
                raise failure from None
            return run
        finally:
            self._sequences.release(loaded.key, step)

    def _poll(self, work: _Work, poll: Poll, loaded: _LoadedModel) -> Run:
        with self._starting_engines:
            use_context = partial(self._use_context, loaded, streams=work.request.streams)
            engine = loaded.engine = loaded.engine or Engine(use_context, self._sequences)
        started = time.perf_counter()
        new = engine.poll(poll, work.deadline)
        return Run(loaded.answers_as, [], new.fallback_layers, time.perf_counter() - started, new)

    def _execute(self, work: _Work, call: Call, loaded: _LoadedModel, state: State | None = None) -> Run:
        def run(context: Executable) -> Run:
            started = time.perf_counter()
            outcome = context.run(call.inputs, state, work.deadline)
            return Run(loaded.answers_as, outcome.outputs, outcome.fallback_layers, time.perf_counter() - started)

        result = self._use_context(loaded, run, work.deadline, work.request.streams)
        _require_sendable(result.outputs)
        return result

    def _use_context(
        self, loaded: _LoadedModel, action: Callable[[Executable], T], deadline: float, streams: int = 1
    ) -> T:
        pool = loaded.contexts
        if streams == 1 and self._default_stream.acquire(blocking=False):
            context = pool.executable
        elif (context := pool.take(streams)) is pool.executable:
            _acquire(self._default_stream, deadline)
        try:
            return action(context)
        except NoRoomError:  # a card's memory is not in the budget, so this is how its idle executables go
            if not self._make_room(loaded):
                raise
            return action(context)
        finally:
            if context is pool.executable:
                self._default_stream.release()
            else:
                pool.give_back(context, streams)

    def _load(self, work: _Work) -> _LoadedModel:
        device, model = work.request.device, work.request.model
        assert device and model
        if loaded := self._loaded.get(key := (device, model)):
            return loaded
        _acquire(lock := self._compiling, work.deadline)
        try:
            if not (loaded := self._loaded.get(key)):
                found = catalog.find(device)
                pool = ContextPool(found.info, found.compile(model.read(), device.precision, _report_progress))
                loaded = self._loaded[key] = _LoadedModel(key, found.info.id + device.suffix, pool)
                self._next_budget_check = 0.0
                if pool.has_contexts and self._compiling is self._default_stream:
                    self._compiling = threading.Lock()
            return loaded
        finally:
            lock.release()

    def _keep_to_budget(self, latest: _LoadedModel) -> None:
        if self._memory_budget is None or time.monotonic() < self._next_budget_check:
            return
        self._next_budget_check = time.monotonic() + _BUDGET_CHECK_SECONDS
        for key in self._find_idle(latest):
            if psutil.Process().memory_info().rss <= self._memory_budget:
                return
            self._evict([key], "to keep to the memory budget")

    def _make_room(self, spared: _LoadedModel) -> bool:
        """Drop every idle executable and context, and tell whether there were any."""
        trimmed = sum(loaded.contexts.trim(0) for loaded in list(self._loaded.values()))
        idle = self._find_idle(spared)
        self._evict(idle, "to make room for a call")
        return bool(trimmed or idle)

    def _find_idle(self, spared: _LoadedModel) -> list[_ModelKey]:
        """Return, in LRU order, the models that are not running and have no sequence to lose."""
        by_age = sorted(self._loaded.copy().values(), key=lambda loaded: loaded.last_used)
        return [x.key for x in by_age if x is not spared and not x.is_busy and not self._sequences.has_any(x.key)]

    def _evict(self, keys: Sequence[_ModelKey], why: str) -> None:
        for key in keys:
            self._drop(key)
            logger.info("dropped an idle executable on %s, %s", key[0], why)
        heap.return_freed_memory()

    def _drop(self, key: _ModelKey) -> None:
        if (loaded := self._loaded.pop(key, None)) and loaded.engine:
            loaded.engine.close()
            loaded.engine = None  # it refers to the model, which would then wait for the garbage collector
        self._sequences.end_all(key)


def _can_roll_back(value: object) -> bool:
    return hasattr(value, "nbytes") and not getattr(value, "changes_in_place", False)


def _acquire(lock: threading.Lock, deadline: float) -> None:
    while not lock.acquire(timeout=_LOCK_POLL_SECONDS):
        check_deadline(deadline)


def _report_progress(what: str, done: int, total: int) -> None:
    """Tell the request that this thread is on. An executable keeps this function for its later compiles."""
    if (work := _current_work.get()) is None:
        return
    if time.monotonic() > work.deadline:
        raise DeadlineError(f"the deadline passed while compiling (step {done} of {total})")
    check_deadline(work.deadline)
    if work.request.progress:
        work.request.progress(what, done, total)


def _blame_device(error: Exception) -> DeviceError:
    logger.info("a device failed", exc_info=error)
    return DeviceError(f"{type(error).__name__}: {error}")


def _require_sendable(outputs: Sequence[np.ndarray]) -> None:
    """Refuse outputs that cannot be held four times: here, in shared memory, in the server, and encoded."""
    size = sum(output.nbytes for output in outputs)
    if size > _ALWAYS_SENDABLE and size > (allowed := limits.tensor_bytes() // 4):
        raise LimitError(
            f"the outputs take {size:,} bytes, above the limit of {allowed:,} "
            f"(a quarter of {limits.TENSOR_BYTES_VARIABLE})"
        )
