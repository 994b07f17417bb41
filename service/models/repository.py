"""The models being served, kept in step with the store and config.json.

The disk is the truth, as other processes write to it too. Every change goes there first, and then
`refresh` makes one name's entry agree with it, swapping the entry only when the new one is ready.
A fault of the machine, such as a lack of descriptors, is no fact about a model: it changes nothing that is served.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

from twinfer.runtime.adaptation.source import is_machine_fault
from twinfer.runtime.errors import NodeLostError, NoRoomError, TwinferError
from twinfer.service.errors import NotFoundError, UnavailableError, message_of
from twinfer.service.models.discovery import Discovery, FoundModel, Notice
from twinfer.service.models.model import STAGED, Model
from twinfer.service.models.options import Options, VersionPolicy

_UNLOADED = "unloaded"
_EXCLUDED = "the version policy leaves it out"
ON_PURPOSE = (_UNLOADED, _EXCLUDED)
_RETRY_PAUSE = 10
"""After a fault of the machine, polls leave a model alone for this many times as long as the attempt took."""

logger = logging.getLogger(__name__)


class ModelRunner(Protocol):
    """The part of the scheduler that the repository needs."""

    async def warm(self, model: Model, predecessor: Model | None) -> None: ...

    async def release(self, model: Model) -> None: ...


@dataclass(frozen=True)
class Entry:
    """A model's name with its versions, as last seen on disk."""

    found: FoundModel
    served: dict[int, Model | None] = field(default_factory=dict)
    """The versions that are served, newest first. Older ones are None until they are asked for."""
    faults: dict[int, str] = field(default_factory=dict)
    """The reason why each of the other versions is not served."""
    to_retry: set[int] = field(default_factory=set)
    """The versions whose fault is the machine's, and so may pass."""

    @property
    def current(self) -> Model | None:
        return next(iter(self.served.values()), None)


class Repository:
    def __init__(self, discovery: Discovery, runner: ModelRunner) -> None:
        self.entries: dict[str, Entry] = {}
        self.notices: list[Notice] = []
        """What the last poll skipped, and the mistakes in config.json that it found."""
        self._discovery = discovery
        self._store = discovery.store
        self._runner = runner
        self._paused_until: dict[str, float] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refreshing: dict[str, asyncio.Task[None]] = {}

    def versions(self, name: str) -> list[str]:
        return [str(number) for number in sorted(self.entries[name].served)] if name in self.entries else []

    def fault(self, name: str, version: int) -> str | None:
        return self.entries[name].faults.get(version) if name in self.entries else None

    def models(self) -> list[Model]:
        """Return every version that has been read."""
        return [model for entry in self.entries.values() for model in entry.served.values() if model]

    async def get(self, name: str, version: str | None = None) -> Model:
        """Return the version that is named, or else the newest that works."""
        number = int(version) if version and version.isascii() and version.isdigit() and len(version) < 19 else None
        entry = self.entries.get(name)
        if entry and (model := entry.current if version is None else entry.served.get(number or 0)):
            return model
        entry = await self.refresh(name, wanted=number)  # another process may have just added it
        if entry is None:
            reasons = "".join(f": {notice.reason}" for notice in self.notices if notice[:2] == (name, ""))
            raise NotFoundError(f"there is no model {name[:200]!r}{reasons}")
        number = max(entry.served or entry.faults) if version is None else number
        if model := entry.served.get(number or 0):
            return model
        if number not in entry.faults:
            raise NotFoundError(f"model {name!r} has no version {str(version)[:40]!r}; it has {self.versions(name)}")
        fault = f"version {number} of model {name!r} is not served: {entry.faults[number]}"
        raise UnavailableError(fault) if entry.faults[number] not in ON_PURPOSE else NotFoundError(fault)

    async def check(self, name: str, staged: Path) -> Model:
        """Read a staged folder as this model's next version."""

        def read() -> Model:
            self._discovery.require_writable(name, adding=True)
            return Model.read(name, STAGED, staged, self._discovery.options(name))

        return await asyncio.to_thread(read)

    async def add(self, model: Model, at_least: int = 1) -> Model:
        """Commit what `check` gave, and serve it."""
        name = model.name
        version = await asyncio.to_thread(self._store.commit, name, model.place, at_least)
        model = model.moved_to(version, self._store.folder(name).resolve() / str(version))
        self._discovery.unloaded.discard(name)
        try:
            await self.refresh(name, checked=model)
        except UnavailableError as error:
            model.warnings.append(f"it is stored, and will be served by a later poll: {error}")
        return model

    async def delete(self, name: str) -> None:
        if name not in self.entries and await self.refresh(name) is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        await asyncio.to_thread(self._discovery.require_writable, name, adding=False)
        await asyncio.to_thread(self._store.delete, name)
        await self.refresh(name)

    async def delete_version(self, name: str, version: str) -> None:
        if (entry := await self.refresh(name)) is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        if version not in map(str, entry.found.versions):
            raise NotFoundError(f"model {name!r} has no version {version[:40]!r}")
        await asyncio.to_thread(self._discovery.require_writable, name, adding=False)
        await asyncio.to_thread(self._store.delete_version, name, int(version))
        await self.refresh(name)

    async def load(self, name: str, options: Options | None = None) -> None:
        """Serve a model again, or with other options, which last until the next load or restart."""
        if options is not None and (entry := await self.refresh(name)):  # options that fail change nothing
            number, version = max(entry.found.versions.items())
            merged = await asyncio.to_thread(self._discovery.options, name, options)
            await asyncio.to_thread(Model.read, name, number, version.place, merged)
        self._discovery.load(name, options)
        await self.refresh(name, retry=True)

    async def unload(self, name: str) -> None:
        """Stop serving a model and free its memory. Its files stay."""
        if await self.refresh(name) is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        self._discovery.unloaded.add(name)
        await self.refresh(name)

    async def poll(self, impatient: bool = False) -> list[asyncio.Task[None]]:
        """Start refreshing whatever has changed on disk, and return the tasks. A slow model holds up no other.

        What failed by a fault of the machine is tried again after a pause or, if `impatient`, at once.
        """
        survey = await asyncio.to_thread(self._discovery.survey)
        for notice in (notice for notice in survey.notices if notice not in self.notices):
            logger.warning("%r: %s", "/".join(filter(None, notice[:2])), notice.reason)
        self.notices = survey.notices
        now = time.monotonic()
        self._paused_until = {name: end for name, end in self._paused_until.items() if end > now and not impatient}
        for name in (survey.found.keys() | self.entries.keys()) - self._refreshing.keys() - self._paused_until.keys():
            entry, found = self.entries.get(name), survey.found.get(name)
            if {name, name.partition("/")[0]} & survey.unreadable and not found:
                continue
            if not entry or not found or _with_last_seen(found, entry) != entry.found or entry.to_retry:
                self._refreshing[name] = task = asyncio.create_task(self._refresh_in_background(name), name=name)
                task.add_done_callback(lambda done: self._refreshing.pop(done.get_name()))
        return list(self._refreshing.values())

    async def _refresh_in_background(self, name: str) -> None:
        started = time.monotonic()
        try:
            entry = await self.refresh(name)
            if not entry or not entry.to_retry:
                return
        except UnavailableError as error:
            logger.warning("%s", error)
        ended = time.monotonic()
        self._paused_until[name] = ended + _RETRY_PAUSE * (ended - started)

    async def refresh(
        self, name: str, wanted: int | None = None, checked: Model | None = None, retry: bool = False
    ) -> Entry | None:
        """Make a name's entry agree with the disk, or raise an UnavailableError and leave it as it is.

        `wanted` is an older version to read now, and `checked` one that has just been read. With `retry`, versions
        that have failed are read again.
        """
        async with self._locks.setdefault(name, asyncio.Lock()):
            old = self.entries.get(name)
            try:
                found = await asyncio.to_thread(self._discovery.find, name)
            except OSError as error:
                raise _unavailable(name, error) from None
            new = None
            if found:
                new = await self._build_entry(name, _with_last_seen(found, old), old, wanted, checked, retry)
                self.entries[name] = new
            else:
                self.entries.pop(name, None)
                self._discovery.load(name, None)
            for model in _models(old) - _models(new):
                model.retired = True
                await self._runner.release(model)
            return new

    async def _build_entry(
        self, name: str, found: FoundModel, old: Entry | None, wanted: int | None, checked: Model | None, retry: bool
    ) -> Entry:
        entry = Entry(found)
        for number in sorted(found.versions, reverse=True):
            before = old if old and found.agrees_with(old.found, number) else Entry(found)
            model = before.served.get(number)
            if not model and checked and found.holds(checked, number):
                model = checked
            is_forgiven = retry or number in before.to_retry or before.found.held_back
            if found.unloaded or found.held_back:
                entry.faults[number] = _UNLOADED if found.unloaded else found.held_back
            elif not _admits(found.options.version_policy, number, len(entry.served)):
                entry.faults[number] = _EXCLUDED
            elif not is_forgiven and (fault := before.faults.get(number, _EXCLUDED)) not in ON_PURPOSE:
                entry.faults[number] = fault
            elif entry.served and number != wanted:
                entry.served[number] = model
            else:
                await self._open(entry, name, number, model, old or Entry(found))
        return entry

    async def _open(self, entry: Entry, name: str, number: int, model: Model | None, old: Entry) -> None:
        """Add a version to the entry, as served or as faulty."""
        fields: dict[str, object] = {"model": name, "version": number}
        try:
            place = entry.found.versions[number].place
            model = model or await asyncio.to_thread(Model.read, name, number, place, entry.found.options)
            if not entry.served and model is not old.current:
                await self._runner.warm(model, old.current)
                logger.info("serving", extra={"fields": fields})
                for warning in model.warnings:
                    logger.warning(warning, extra={"fields": fields})
            entry.served[number] = model
        except Exception as error:
            if is_machine_fault(error) or isinstance(error, NoRoomError | NodeLostError):
                if old.served.get(number) or (entry.served and number in old.served):
                    raise _unavailable(name, error) from None
                entry.to_retry.add(number)
            entry.faults[number] = fields["error"] = message_of(error)
            if old.faults.get(number) != entry.faults[number]:
                is_expected = isinstance(error, TwinferError | OSError)
                logger.warning("not serving", extra={"fields": fields}, exc_info=not is_expected)


def _unavailable(name: str, error: Exception) -> UnavailableError:
    return UnavailableError(f"model {name[:200]!r} cannot be read now: {message_of(error)}")


def _with_last_seen(found: FoundModel, old: Entry | None) -> FoundModel:
    """Return what was found, with each version that the machine cannot show now as it was last seen."""
    seen = old.found.versions if old else {}
    versions = {number: seen.get(number, now) if now.unreadable else now for number, now in found.versions.items()}
    return replace(found, versions=versions)


def _admits(policy: VersionPolicy | None, number: int, newer: int) -> bool:
    """Tell whether a policy serves this version, when it already serves so many newer ones."""
    if policy and policy.specific:
        return number in policy.specific.versions
    return newer < policy.latest.num_versions if policy and policy.latest else True


def _models(entry: Entry | None) -> set[Model]:
    return set(filter(None, entry.served.values())) if entry else set()
