"""Who owns each open sequence: an id lives on one version of a model, and on one device."""

import contextlib
import random
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import CrashError, InputError, NodeLostError, TwinferError
from twinfer.runtime.workers import SequenceNotOpenError, SequenceStep
from twinfer.service.errors import ServiceError, code_of, message_of
from twinfer.service.models.model import Model
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.scheduler import Scheduler

_REMEMBERED = 100_000

SequenceKey = tuple[str, int | str]
"""A sequence is known by its model's name and its id."""


class Owner(NamedTuple):
    version: int
    asked: DeviceId
    """The first step named this device, or had it by default. On a cluster it may stand for several."""
    device: DeviceId
    generation: int
    """It is drawn at each start, and the worker checks it, so that no step can meet an earlier start's state."""


class SequenceDirectory(Protocol):
    async def find(self, key: SequenceKey) -> Owner | None: ...

    async def replace(self, key: SequenceKey, owner: Owner) -> Owner | None:
        """Record the owner, and return the one before."""

    async def remove(self, key: SequenceKey, owner: Owner) -> None:
        """Forget the sequence, unless its id has been started again since."""


class LocalDirectory:
    """This directory serves one process. Past its size, it forgets the least recently used sequence."""

    def __init__(self) -> None:
        self._owners: LRUCache[SequenceKey, Owner] = LRUCache(_REMEMBERED)

    async def find(self, key: SequenceKey) -> Owner | None:
        return self._owners.get(key)

    async def replace(self, key: SequenceKey, owner: Owner) -> Owner | None:
        before = self._owners.get(key)
        self._owners[key] = owner
        return before

    async def remove(self, key: SequenceKey, owner: Owner) -> None:
        if self._owners.get(key) == owner:
            del self._owners[key]


class Sequences:
    """It decides where each step goes. A sequence that the directory lacks is over, whatever a worker still holds."""

    def __init__(self, repository: Repository, scheduler: Scheduler, directory: SequenceDirectory) -> None:
        self._repository = repository
        self._scheduler = scheduler
        self._directory = directory

    async def start(self, step: SequenceStep, model: Model, asked: DeviceId) -> Owner:
        """Give the id a new owner, and free the state of its earlier start, wherever that is."""
        owner = Owner(model.version, asked, self._scheduler.place_sequence(asked), random.getrandbits(63))
        before = await self._directory.replace((model.name, step.id), owner)
        # In the same place, the worker drops the old state by itself.
        if before and (before.version, before.device) != (owner.version, owner.device):
            for other in self._repository.models():
                if (other.name, other.version) == (model.name, before.version):
                    self._scheduler.free_sequence(other, before.device, step._replace(generation=before.generation))
        return owner

    async def resume(
        self, step: SequenceStep, model: Model, names_version: bool, device: str | None
    ) -> tuple[Model, Owner]:
        """Return the version and the owner of an open sequence. A step need not name them, but may name no others."""
        owner = await self._directory.find((model.name, step.id))
        if owner is None:
            raise SequenceNotOpenError.of(step)
        if owner.version != model.version:
            if str(owner.version) not in self._repository.versions(model.name):
                raise SequenceNotOpenError.of(step)
            if names_version:
                raise InputError(f"sequence {step.id!r} started on version {owner.version}, not on {model.version}")
            model = await self._repository.get(model.name, str(owner.version))
        if device and (asked := self._scheduler.device_for(model, device)) not in (owner.asked, owner.device):
            raise InputError(f"sequence {step.id!r} started on {owner.device}, not on {asked}")
        return model, owner

    async def forget(self, step: SequenceStep, model: Model, owner: Owner) -> None:
        with contextlib.suppress(NodeLostError):  # a directory that is lost has forgotten everything
            await self._directory.remove((model.name, step.id), owner)

    async def settle_failure(
        self, step: SequenceStep, model: Model, owner: Owner, error: BaseException, may_have_run: bool
    ) -> None:
        """End the sequence unless its state is known to be untouched, and raise the error with words that say which."""
        if isinstance(error, SequenceNotOpenError):
            return await self.forget(step, model, owner)
        lost_state = isinstance(error, TwinferError) and error.ends_sequence
        if has_ended := step.start or may_have_run or isinstance(error, CrashError) or lost_state:
            self._scheduler.free_sequence(model, owner.device, step._replace(generation=owner.generation))
            await self.forget(step, model, owner)
        if isinstance(error, TwinferError | OSError):
            fate = "has ended" if has_ended else "is as it was before this call"
            explained = ServiceError(f"{message_of(error)}; sequence {step.id!r} {fate}")
            explained.code = code_of(error)
            raise explained from error
        return None
