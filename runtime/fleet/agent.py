"""The Ray actor on each node, which supervises that node's device workers.

The workers are the same child processes as on one machine. So a driver's crash keeps its signal and its last words,
and a worker's Python environment needs no Ray.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, cast

from cachetools import TTLCache

from twinfer.kernels import cache
from twinfer.runtime.devices import environments
from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.errors import DeviceError, InputError, TwinferError
from twinfer.runtime.fleet.blobs import Blobs, Manifest
from twinfer.runtime.workers import (
    Listing,
    ModelSource,
    ProcessTransport,
    Request,
    Worker,
    default_memory_budget,
    list_devices,
)

_QUICK_CALL_SECONDS = 120.0
_EARLY_CANCELS = 10_000


class Portable(ModelSource, Protocol):
    """This is a ModelSource that can be read on another machine."""

    def files(self) -> dict[str, Path]:
        """Return its files, by the names that they must have there."""

    def copied_to(self, folder: Path) -> Self: ...


class WorkerSpec(NamedTuple):
    """It says which of a node's workers is meant, and how to start it."""

    key: str
    environment: str
    grace: float
    memory_budget: int | None = None
    """None stands for half of the node's memory."""


class MissingFilesError(TwinferError):
    """Its one argument is the digests to send before asking again."""


@dataclass
class _LocalCopy:
    """These are a model's files, as they have been laid out for one worker."""

    model: Portable
    folder: Path
    manifest: Manifest
    requests: int = 0
    """It counts the requests in flight that may read the files."""


@dataclass
class _Slot:
    worker: Worker
    copies: dict[Portable, _LocalCopy] = field(default_factory=dict)
    deaths_seen: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def remove_copies(self, models: Iterable[Portable]) -> None:
        """Remove those of these models' files that no request is using. The caller holds the lock."""
        for model in list(models):
            if (copy := self.copies.get(model)) and not copy.requests:
                shutil.rmtree(self.copies.pop(model).folder, ignore_errors=True)


class Agent:
    """Its methods are called from many threads."""

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1, and the workers would inherit that
        self._pythons: dict[str, str | None] = {"": None, **environments.read()}
        os.environ.pop(environments.VARIABLE, None)  # or each worker would list them again
        self._blobs = Blobs(cache.folder() / "models")
        self._slots: dict[str, _Slot] = {}
        self._listings: dict[str, Listing] = {}
        self._surveying = threading.Lock()
        self._lock = threading.Lock()
        self._running: dict[str, Request] = {}
        self._early_cancels: TTLCache[tuple[str, int], bool] = TTLCache(_EARLY_CANCELS, _QUICK_CALL_SECONDS)
        """Ray may deliver a cancellation before its request."""

    def handle(self, method: str, *arguments: Any) -> tuple[Any, TwinferError | None]:
        """Call one of the methods below. Errors are returned, as Ray would wrap a raised one in a traceback."""
        try:
            return getattr(self, method)(*arguments), None
        except TwinferError as error:
            return None, error.with_traceback(None)
        except OSError as error:
            return None, DeviceError(f"the node's system reported: {error.strerror}")

    def survey(self, name: str) -> Listing:
        """Return the devices of every environment, with the ids that they have on a node of this name."""
        with self._surveying:
            if name not in self._listings:
                sites = [_survey(site_of(name, key), python) for key, python in self._pythons.items()]
                devices = tuple(device for site in sites for device in site.devices)
                unavailable = {key: why for site in sites for key, why in site.unavailable.items()}
                self._listings[name] = Listing(devices, unavailable)
            return self._listings[name]

    def append(self, transfer: str, chunk: bytes) -> None:
        self._blobs.append(transfer, chunk)

    def finish(self, transfer: str, digest: str) -> None:
        self._blobs.finish(transfer, digest)

    def missing(self, digests: Sequence[str]) -> set[str]:
        return self._blobs.missing(digests)

    def ask(self, spec: WorkerSpec, identity: str, request: Request, manifest: Manifest) -> Any:
        """Pass on a request whose deadlines count from now. The replicas of a server share one worker."""
        request = request.shift_clock(time.monotonic())
        slot = self._find_slot(spec)
        with self._lock:
            self._running[identity] = request
            for position, call in enumerate(request.calls):
                if self._early_cancels.pop((identity, position), False):
                    call.cancel()
        try:
            if request.model is None:
                return slot.worker.ask(request)
            model = cast(Portable, request.model)
            if request.method == "unload":
                return self._unload(slot, model, *request.arguments)
            with self._use_copy(slot, model, manifest) as copy:
                return slot.worker.ask(request._replace(model=copy))
        except InputError:
            if request.method == "describe":  # no process is kept for a device that does not exist
                self.end(spec.key)
            raise
        finally:
            self._running.pop(identity, None)

    def cancel(self, identity: str, position: int) -> None:
        with self._lock:
            if request := self._running.get(identity):
                request.calls[position].cancel()
            else:
                self._early_cancels[identity, position] = True

    def end(self, key: str) -> None:
        if slot := self._slots.pop(key, None):
            slot.worker.close()
            with slot.lock:
                slot.remove_copies(slot.copies)

    def _find_slot(self, spec: WorkerSpec) -> _Slot:
        if spec.environment not in self._pythons:
            raise InputError(f"the node has no environment {spec.environment!r}")
        with self._lock:
            if spec.key not in self._slots:
                budget = spec.memory_budget or default_memory_budget()
                connect = partial(ProcessTransport, spec.grace, budget, self._pythons[spec.environment])
                self._slots[spec.key] = _Slot(Worker(connect, longest_pause=0))  # the caller's Worker backs off
            return self._slots[spec.key]

    @contextlib.contextmanager
    def _use_copy(self, slot: _Slot, model: Portable, manifest: Manifest) -> Iterator[Portable]:
        with slot.lock:
            if (copy := slot.copies.get(model)) is None:
                if missing := self._blobs.missing(manifest.values()):
                    self._blobs.trim({*manifest.values(), *self._digests_in_use()})
                    raise MissingFilesError(missing)
                self._blobs.link(manifest, folder := Path(tempfile.mkdtemp(prefix="twinfer-")))
                copy = slot.copies[model] = _LocalCopy(model.copied_to(folder), folder, manifest)
            copy.requests += 1
        try:
            yield copy.model
        finally:
            with slot.lock:
                copy.requests -= 1
                if slot.worker.closed or slot.deaths_seen != slot.worker.deaths:  # nobody will unload them now
                    slot.deaths_seen = slot.worker.deaths
                    slot.remove_copies(slot.copies)

    def _digests_in_use(self) -> set[str]:
        copies = [copy for slot in list(self._slots.values()) for copy in list(slot.copies.values())]
        return {digest for copy in copies for digest in copy.manifest.values()}

    def _unload(self, slot: _Slot, model: Portable, thorough: bool) -> None:
        if copy := slot.copies.get(model):
            slot.worker.unload(copy.model, thorough)
            with slot.lock:
                slot.remove_copies([model])


def site_of(node: str, environment: str) -> str:
    return f"{node}+{environment}" if environment else node


def on_site(site: str, device: DeviceInfo, versions: Mapping[str, str]) -> DeviceInfo:
    return replace(device, id=f"{site}/{device.id}", details={**versions, **device.details})


def _survey(site: str, python: str | None) -> Listing:
    connect = partial(ProcessTransport, python=python)
    try:
        with contextlib.closing(Worker(connect)) as worker:
            versions = worker.ask(Request("versions", time.monotonic() + _QUICK_CALL_SECONDS))
    except TwinferError as error:
        return Listing((), {site: str(error)})
    listing = list_devices(connect)
    devices = tuple(on_site(site, device, versions) for device in listing.devices)
    return Listing(devices, {f"{site}/{family}": why for family, why in listing.unavailable.items()})
