"""The models being served, kept in step with the store and config.json.

The disk is the truth, as other processes write to it too. Every change goes there first, and then
`refresh` makes one name's entry agree with it, swapping the entry only when the new one is ready.
"""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

from twinfer.runtime.errors import TwinferError
from twinfer.service.errors import NotFoundError, UnavailableError, message_of
from twinfer.service.models.layout import Found, Layout
from twinfer.service.models.model import Model
from twinfer.service.models.options import Options, VersionPolicy

_UNLOADED = "unloaded"
_EXCLUDED = "the version policy leaves it out"
ON_PURPOSE = (_UNLOADED, _EXCLUDED)

logger = logging.getLogger(__name__)


class Devices(Protocol):
    """What the repository needs of those who run its models."""

    async def warm(self, model: Model, predecessor: Model | None) -> None: ...

    async def release(self, model: Model) -> None: ...


@dataclass(frozen=True)
class Entry:
    """A name, as last seen on disk."""

    found: Found
    served: dict[int, Model | None] = field(default_factory=dict)
    """Newest first. Older versions are None until they are asked for."""
    faults: dict[int, str] = field(default_factory=dict)
    """Why each of the other versions is not served."""

    @property
    def current(self) -> Model | None:
        return next(iter(self.served.values()), None)


class Repository:
    def __init__(self, layout: Layout, devices: Devices) -> None:
        self.entries: dict[str, Entry] = {}
        self._layout, self._store, self._devices = layout, layout.store, devices
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refreshing: dict[str, asyncio.Task[Entry | None]] = {}

    def versions(self, name: str) -> list[str]:
        return [str(number) for number in sorted(self.entries[name].served)] if name in self.entries else []

    def fault(self, name: str, version: int) -> str | None:
        return self.entries[name].faults.get(version) if name in self.entries else None

    def models(self) -> list[Model]:
        """Every version that has been read."""
        return [model for entry in self.entries.values() for model in entry.served.values() if model]

    async def get(self, name: str, version: str | None = None) -> Model:
        """The newest version that works, unless one is named."""
        number = int(version) if version and version.isascii() and version.isdigit() and len(version) < 19 else None
        entry = self.entries.get(name)
        if entry and (model := entry.current if version is None else entry.served.get(number or 0)):
            return model
        entry = await self.refresh(name, wanted=number)  # another process may have just added it
        if entry is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        number = max(entry.served or entry.faults) if version is None else number
        if model := entry.served.get(number or 0):
            return model
        if number not in entry.faults:
            raise NotFoundError(f"model {name!r} has no version {str(version)[:40]!r}; it has {self.versions(name)}")
        fault = f"version {number} of model {name!r} is not served: {entry.faults[number]}"
        raise UnavailableError(fault) if entry.faults[number] not in ON_PURPOSE else NotFoundError(fault)

    async def check(self, name: str, staged: Path) -> Model:
        """Read a staged folder as this model's next version."""
        self._layout.require_writable(name)
        return await asyncio.to_thread(Model.read, name, 0, staged, self._layout.options(name))

    async def add(self, model: Model, at_least: int = 1) -> Model:
        """Commit what `check` gave, and serve it."""
        name, staged = model.name, Path(model.source.place)
        version = await asyncio.to_thread(self._store.commit, name, staged, at_least)
        model = model.moved(version, self._store.folder(name) / str(version))
        self._layout.unloaded.discard(name)
        await self.refresh(name, checked=model)
        return model

    async def delete(self, name: str) -> None:
        if name not in self.entries and await self.refresh(name) is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        self._layout.require_writable(name)
        await asyncio.to_thread(self._store.delete, name)
        await self.refresh(name)

    async def load(self, name: str, options: Options | None = None) -> None:
        """Serve a model again, or with other options, which last until the next load or restart."""
        if options is not None and (entry := await self.refresh(name)):  # options that fail change nothing
            number, version = max(entry.found.versions.items())
            await asyncio.to_thread(Model.read, name, number, version.place, self._layout.options(name, options))
        self._layout.load(name, options)
        await self.refresh(name, retry=True)

    async def unload(self, name: str) -> None:
        """Stop serving a model and free its memory. Its files stay."""
        if await self.refresh(name) is None:
            raise NotFoundError(f"there is no model {name[:200]!r}")
        self._layout.unloaded.add(name)
        await self.refresh(name)

    async def poll(self) -> list[asyncio.Task[Entry | None]]:
        """Start refreshing whatever has changed on disk. A slow model holds up no other."""
        found = await asyncio.to_thread(self._layout.survey)
        known = {name: entry.found for name, entry in self.entries.items()}
        for name in (found.keys() | known.keys()) - self._refreshing.keys():
            if found.get(name) != known.get(name):
                self._refreshing[name] = task = asyncio.create_task(self.refresh(name), name=name)
                task.add_done_callback(lambda done: self._refreshing.pop(done.get_name()))
        return list(self._refreshing.values())

    async def refresh(
        self, name: str, wanted: int | None = None, checked: Model | None = None, retry: bool = False
    ) -> Entry | None:
        """`wanted` is an older version to read now, and `checked` one that has just been read."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            old = self.entries.get(name)
            found = await asyncio.to_thread(self._layout.find, name)
            new = await self._entry(name, found, old, wanted, checked, retry) if found else None
            if new:
                self.entries[name] = new
            else:
                self.entries.pop(name, None)
                self._layout.load(name, None)
            for model in _models(old) - _models(new):
                model.retired = True
                await self._devices.release(model)
            return new

    async def _entry(
        self, name: str, found: Found, old: Entry | None, wanted: int | None, checked: Model | None, retry: bool
    ) -> Entry:
        entry = Entry(found)
        for number in sorted(found.versions, reverse=True):
            before = old if old and found.agrees_with(old.found, number) else Entry(found)
            model = before.served.get(number)
            if not model and checked and found.holds(checked, number):
                model = checked
            if found.unloaded or not _admits(found.options.version_policy, number, len(entry.served)):
                entry.faults[number] = _UNLOADED if found.unloaded else _EXCLUDED
            elif not retry and (fault := before.faults.get(number, _EXCLUDED)) not in ON_PURPOSE:
                entry.faults[number] = fault
            elif entry.served and number != wanted:
                entry.served[number] = model
            else:
                await self._open(entry, name, number, model, old.current if old else None)
        return entry

    async def _open(self, entry: Entry, name: str, number: int, model: Model | None, current: Model | None) -> None:
        """Add a version to the entry, as served or as faulty."""
        try:
            place = entry.found.versions[number].place
            model = model or await asyncio.to_thread(Model.read, name, number, place, entry.found.options)
            if not entry.served and model is not current:
                await self._devices.warm(model, current)
                fields = {"model": name, "version": number}
                logger.info("serving", extra={"fields": fields})
                for warning in model.warnings:
                    logger.warning(warning, extra={"fields": fields})
            entry.served[number] = model
        except Exception as error:
            entry.faults[number] = message_of(error)
            fields = {"model": name, "version": number, "error": entry.faults[number]}
            logger.warning("not serving", extra={"fields": fields}, exc_info=not isinstance(error, TwinferError))


def _admits(policy: VersionPolicy | None, number: int, newer: int) -> bool:
    if policy and policy.specific:
        return number in policy.specific.versions
    return newer < policy.latest.num_versions if policy and policy.latest else True


def _models(entry: Entry | None) -> set[Model]:
    return set(filter(None, entry.served.values())) if entry else set()
