"""What lives inside a worker: executables and the state of sequences. It does not know how calls reach it."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil

from twinfer.runtime import heap, limits
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import DeviceInfo, Executable, Progress, State
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.devices.machine import machine_facts
from twinfer.runtime.errors import (
    DeadlineError,
    DeviceError,
    InputError,
    LimitError,
    NoRoomError,
    TwinferError,
    UnsupportedError,
)
from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.weights import bin_beside

MAX_SEQUENCES = 1000
SEQUENCE_IDLE_SECONDS = 3600.0
_TRIP_SECONDS = 0.01
_WEIGHING_SECONDS = 1.0
_ALWAYS_SENDABLE = 1 << 20

logger = logging.getLogger(__name__)


class ModelSource(Hashable, Protocol):
    """Where a worker gets a graph. It is small, picklable and hashable, and equal sources give the same graph."""

    def read(self) -> Graph: ...


@dataclass(frozen=True)
class ModelFiles:
    xml: str | os.PathLike[str]
    weights: str | os.PathLike[str] | None = None
    """None looks beside the XML."""
    revision: str = ""
    """Tells apart different models that have been stored under one path."""

    def __post_init__(self) -> None:
        # Absolute, as a worker has its own working directory; plain strings, as they cross to it on every call.
        object.__setattr__(self, "xml", os.path.abspath(self.xml))
        object.__setattr__(self, "weights", self.weights and os.path.abspath(self.weights))

    def read(self) -> Graph:
        return read_model(Path(self.xml), Path(self.weights) if self.weights else None)

    def files(self) -> dict[str, Path]:
        weights = Path(self.weights or bin_beside(Path(self.xml)))
        return {"model.xml": Path(self.xml)} | ({"model.bin": weights} if weights.exists() else {})

    def copied_to(self, folder: Path) -> ModelFiles:
        return ModelFiles(folder / "model.xml")


class SequenceStep(NamedTuple):
    """A call's place in a sequence of calls that share the model's variables."""

    id: int | str
    start: bool = False
    end: bool = False


Calls = Sequence[tuple[list[np.ndarray], SequenceStep | None]]
"""Several calls of one model: the inputs of each, and its place in a sequence."""


class Run(NamedTuple):
    device: str
    """The full id of the device that answered, such as "GPU.0@f16"."""
    outputs: list[np.ndarray]
    fallback_layers: int
    seconds: float
    """Inside the executable. A first call with a new kind of shape may include compiling kernels."""


@dataclass
class _Loaded:
    executable: Executable
    sequences: dict[int | str, tuple[State, float]] = field(default_factory=dict)
    """Each with the time of its last call."""

    def state_before(self, step: SequenceStep) -> State:
        if not step.start:
            if step.id not in self.sequences:
                raise InputError(f"sequence {step.id!r} is not open: it never started, has ended, or was lost")
            return dict(self.sequences[step.id][0])  # a copy, so that a call that fails changes nothing
        if step.id not in self.sequences and len(self.sequences) >= MAX_SEQUENCES:
            oldest = time.monotonic() - SEQUENCE_IDLE_SECONDS
            self.sequences = {key: kept for key, kept in self.sequences.items() if kept[1] > oldest}
            if len(self.sequences) >= MAX_SEQUENCES:
                raise LimitError(f"the model already has {MAX_SEQUENCES} open sequences; end one first")
        return {}

    def has_live_sequence(self) -> bool:
        return any(time.monotonic() - used < SEQUENCE_IDLE_SECONDS for _, used in self.sequences.values())

    def keep(self, step: SequenceStep, state: State) -> None:
        if step.end:
            self.sequences.pop(step.id, None)
        else:
            self.sequences[step.id] = state, time.monotonic()


def default_memory_budget() -> int:
    return int(psutil.virtual_memory().total) // 2


class Host:
    """Takes one call at a time, through `handle`."""

    def __init__(self, memory_budget: int | None = None) -> None:
        """While the process is resident in more bytes than the budget, idle executables are dropped."""
        self._loaded: dict[tuple[DeviceId, ModelSource], _Loaded] = {}
        """The least recently used first."""
        self._memory_budget, self._next_weighing = memory_budget, 0.0
        self._deadline = 0.0
        self._progress: Progress | None = None

    def handle(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None) -> Any:
        """Call one of the methods below. Whatever goes wrong is raised as a TwinferError."""
        self._deadline, self._progress = time.monotonic() + timeout, progress
        try:
            return getattr(self, method)(*arguments)
        except TwinferError:
            raise
        except Exception as error:
            raise _blame_device(error) from error
        finally:
            self._progress = None

    def survey(self, family: str) -> list[DeviceInfo]:
        return [device.info for device in catalog.devices_of(family)]

    def versions(self) -> dict[str, str]:
        return machine_facts()

    def describe(self, device: DeviceId) -> DeviceInfo:
        return catalog.find(device).info

    def load(self, device: DeviceId, model: ModelSource) -> None:
        self._get(device, model)

    def run(self, device: DeviceId, model: ModelSource, inputs: list[np.ndarray], step: SequenceStep | None) -> Run:
        loaded = self._get(device, model)
        state = loaded.state_before(step) if step else None
        started = time.perf_counter()
        try:
            outcome = loaded.executable.run(inputs, state, self._deadline)
        except NoRoomError:  # a card's memory is not in the budget, so this is how its idle executables go
            if not (idle := self._idle()):
                raise
            self._drop(idle, "to make room for a call")
            outcome = loaded.executable.run(inputs, state, self._deadline)
        seconds = time.perf_counter() - started
        _require_sendable(outcome.outputs)
        if step and state is not None:
            loaded.keep(step, state)
        self._keep_to_budget()
        return Run(catalog.find(device).info.id + device.suffix, outcome.outputs, outcome.fallback_layers, seconds)

    def run_each(self, device: DeviceId, model: ModelSource, calls: Calls) -> list[Run | TwinferError]:
        outcomes: list[Run | TwinferError] = []
        started = time.monotonic()
        for inputs, step in calls:
            try:
                outcomes.append(self.run(device, model, inputs, step))
            except TwinferError as error:
                outcomes.append(error.with_traceback(None))
            except Exception as error:
                outcomes.append(_blame_device(error))
            if time.monotonic() - started > _TRIP_SECONDS:
                break
        return outcomes

    def profile(self, device: DeviceId, model: ModelSource, inputs: list[np.ndarray]) -> list[Any]:
        profile = getattr(self._get(device, model).executable, "profile", None)
        if profile is None:
            raise UnsupportedError(f"{device} cannot time its kernels one by one")
        return list(profile(inputs))

    def sources(self, device: DeviceId, model: ModelSource) -> dict[str, str]:
        return self._get(device, model).executable.sources()

    def unload(self, model: ModelSource, thorough: bool) -> None:
        self._loaded = {key: loaded for key, loaded in self._loaded.items() if key[1] != model}
        if thorough:
            heap.return_freed_memory()

    def _get(self, device: DeviceId, model: ModelSource) -> _Loaded:
        if (loaded := self._loaded.pop((device, model), None)) is None:
            loaded = _Loaded(catalog.find(device).compile(model.read(), device.precision, self._report))
            self._next_weighing = 0.0
        self._loaded[device, model] = loaded
        return loaded

    def _keep_to_budget(self) -> None:
        if self._memory_budget is None or time.monotonic() < self._next_weighing:
            return
        self._next_weighing = time.monotonic() + _WEIGHING_SECONDS
        for key in self._idle():
            if psutil.Process().memory_info().rss <= self._memory_budget:
                return
            self._drop([key], "to keep to the memory budget")

    def _idle(self) -> list[tuple[DeviceId, ModelSource]]:
        """All but the executable that ran last, and any whose sequences would be lost with it."""
        return [key for key in list(self._loaded)[:-1] if not self._loaded[key].has_live_sequence()]

    def _drop(self, keys: Sequence[tuple[DeviceId, ModelSource]], why: str) -> None:
        for key in keys:
            del self._loaded[key]
            logger.info("dropped an idle executable on %s, %s", key[0], why)
        heap.return_freed_memory()

    def _report(self, what: str, done: int, total: int) -> None:
        if time.monotonic() > self._deadline:
            raise DeadlineError(f"the deadline passed while compiling (step {done} of {total})")
        if self._progress:
            self._progress(what, done, total)


def _blame_device(error: Exception) -> DeviceError:
    logger.info("a device failed", exc_info=error)
    return DeviceError(f"{type(error).__name__}: {error}")


def _require_sendable(outputs: Sequence[np.ndarray]) -> None:
    """On their way to a client they are held four times: here, in shared memory, in the server, and encoded."""
    size = sum(output.nbytes for output in outputs)
    if size > _ALWAYS_SENDABLE and size > (allowed := limits.tensor_bytes() // 4):
        raise LimitError(
            f"the outputs take {size:,} bytes, above the limit of {allowed:,} "
            f"(a quarter of {limits.TENSOR_BYTES_VARIABLE})"
        )
