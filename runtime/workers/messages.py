"""What a worker is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.generation.messages import NewTokens, Poll
from twinfer.runtime.workers.sources import ModelSource

MAX_CALLS = 64
"""One request carries at most this many calls."""


class SequenceStep(NamedTuple):
    """A step is a call's place in a sequence of calls that share the model's variables."""

    id: int | str
    start: bool = False
    end: bool = False
    generation: int = 0
    """It tells apart the starts of one id. A step never meets the state of another generation."""


@dataclass(eq=False, slots=True)
class Call:
    """A call is one run of a model. It has its own deadline and cancellation, whatever shares its request."""

    inputs: list[np.ndarray]
    """They are in the model's order, and already checked."""
    deadline: float
    """This is a `time.monotonic()` reading."""
    step: SequenceStep | None = None
    poll: Poll | None = field(default=None, kw_only=True)
    """A call for a generation's next tokens has this in place of inputs."""
    is_cancelled: bool = field(default=False, init=False)
    _on_cancel: Callable[[], object] | None = field(default=None, init=False)

    def cancel(self) -> None:
        """Make the call fail at its next check of its deadline. Any thread may do this, even before it is sent."""
        self.is_cancelled = True
        if on_cancel := self._on_cancel:
            on_cancel()

    def forward_cancel(self, on_cancel: Callable[[], object] | None) -> None:
        """Set who hears of the cancellation, which is whoever carries the call now."""
        self._on_cancel = on_cancel
        if on_cancel and self.is_cancelled:
            on_cancel()


class Request(NamedTuple):
    """A request names one of the Host's methods, and holds all that the method needs."""

    method: str
    deadline: float
    """This `time.monotonic()` reading is no earlier than any call's. A Host that overruns it is killed."""
    device: DeviceId | None = None
    model: ModelSource | None = None
    arguments: tuple[Any, ...] = ()
    calls: Sequence[Call] = ()
    streams: int = 1
    """The calls use at most one of this many shares of the device's threads."""
    progress: Progress | None = None

    def count_bytes(self) -> float:
        """Return the size of the calls' inputs. Strings count as infinite, as each must be pickled."""
        return sum([np.inf if x.dtype.hasobject else x.nbytes for call in self.calls for x in call.inputs])

    def shift_clock(self, seconds: float) -> Request:
        """Return a copy whose deadlines are later by `seconds`, for another machine's clock."""
        calls = [Call(call.inputs, call.deadline + seconds, call.step, poll=call.poll) for call in self.calls]
        return self._replace(deadline=self.deadline + seconds, calls=calls)


class Run(NamedTuple):
    device: str
    """This is the full id of the device that answered, such as "GPU.0@f16"."""
    outputs: list[np.ndarray]
    fallback_layers: int
    seconds: float
    """This is the time inside the executable. A first call with a new kind of shape may include compiling."""
    new_tokens: NewTokens | None = None
    """The answer to a poll has this in place of outputs."""
