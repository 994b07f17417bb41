"""The parts of a running server, which every protocol shares."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from twinfer.runtime.workers import Arena, DisposableWorkers, ProcessTransport, ServingWorkers
from twinfer.service.dataplane.inference import DataPlane
from twinfer.service.dataplane.keys import Keys
from twinfer.service.dataplane.sequences import LocalDirectory, SequenceDirectory
from twinfer.service.dataplane.text import TextPlane
from twinfer.service.examples import add_examples
from twinfer.service.jobs import Jobs
from twinfer.service.metrics import Metrics
from twinfer.service.models.discovery import Discovery
from twinfer.service.models.repository import Repository
from twinfer.service.models.store import ModelStore
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.settings import Settings

SERVING_GRACE = 20.0
"""Killing a serving worker costs every model on it, so one that has stopped answering gets this long to recover."""
_THREADS = 64
"""asyncio's default is a few more than the cores, which a handful of slow uploads would use up."""

logger = logging.getLogger(__name__)


class Core:
    def __init__(
        self,
        settings: Settings,
        serving: ServingWorkers | None = None,
        disposable: DisposableWorkers | None = None,
        scheduler: Callable[[Settings, ServingWorkers, DisposableWorkers], Scheduler] = Scheduler,
        sequences: SequenceDirectory | None = None,
    ) -> None:
        """The workers are child processes, unless others are given."""
        self.settings = settings
        self.arena = None if serving else Arena()
        connect = partial(ProcessTransport, SERVING_GRACE, settings.resolve_memory_budget(), arena=self.arena)
        self.serving = serving or ServingWorkers(connect)
        self.disposable = disposable or DisposableWorkers()
        self.store = ModelStore(settings.models)
        self.scheduler = scheduler(settings, self.serving, self.disposable)
        self.repository = Repository(Discovery(self.store, settings.config), self.scheduler)
        self.dataplane = DataPlane(self.repository, self.scheduler, sequences or LocalDirectory(), settings.timeout)
        self.text = TextPlane(self.repository, self.scheduler, settings)
        self.keys = Keys(settings)
        self.jobs = Jobs(self.store.root)
        self.metrics = Metrics(self.repository, self.scheduler, self.serving)
        self.ready = False
        """This is true once the models that were there at the start have been read."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self.store.sweep()
        self.jobs.sweep()
        if self.settings.examples:
            add_examples(self.store)
        watcher = asyncio.create_task(self._watch(await self.repository.poll()))
        try:
            with self.serving, self.disposable, contextlib.closing(self.jobs):
                yield
        finally:
            watcher.cancel()
            self.scheduler.close()

    async def _watch(self, first_reads: Sequence[asyncio.Task[object]]) -> None:
        if first_reads:
            await asyncio.wait(first_reads)
        self.ready = True
        while True:
            await asyncio.sleep(self.settings.poll_interval)
            try:
                await self.repository.poll()
            except OSError as error:
                logger.error("the model folder cannot be read: %s", error)
