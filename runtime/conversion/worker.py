"""The worker in which a framework and a converter run, so that a crash of either is a result."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from twinfer.runtime.conversion import tasks
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.frameworks import FRAMEWORKS
from twinfer.runtime.workers import DEFAULT_TIMEOUT, DisposableWorkers, LocalTransport, ProcessTransport, Worker

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class FrameworkWorker:
    """This worker is always on this machine, and has a scratch folder. Leaving its context disposes of both."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, isolate: bool = True) -> None:
        self.timeout = timeout
        """Each task gets this many seconds."""
        self.worker = Worker(partial(ProcessTransport, grace=1.0) if isolate else LocalTransport, longest_pause=0)
        self._is_isolated = isolate
        self._scratch = tempfile.TemporaryDirectory(prefix="twinfer-")
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.close()
        if not self._is_isolated:
            tasks.forget()
        self._scratch.cleanup()

    def call(self, task: Callable[Parameters, Result], *given: Parameters.args, **named: Parameters.kwargs) -> Result:
        return self.worker.perform(partial(task, *given, **named), self.timeout)

    def make_folder(self) -> Path:
        (folder := Path(self._scratch.name, str(next(self._numbers)))).mkdir()
        return folder


class WorkersWithFramework(DisposableWorkers):
    """This pool lends the framework's worker for the framework's device, and another pool's workers for the rest."""

    def __init__(self, others: DisposableWorkers, framework: FrameworkWorker) -> None:
        super().__init__()
        self._others, self._framework = others, framework

    @contextlib.contextmanager
    def lease(self, device: DeviceId) -> Iterator[Worker]:
        if device.family in FRAMEWORKS:
            yield self._framework.worker
        else:
            with self._others.lease(device) as worker:
                yield worker
