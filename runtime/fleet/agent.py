"""The Ray actor on each node, which supervises that node's device workers.

The workers are the same child processes as on one machine. So a driver's crash keeps its signal and its last words,
and a worker's Python environment needs no Ray.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

from twinfer.kernels import cache
from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.errors import DeadlineError, DeviceError, InputError, TwinferError
from twinfer.runtime.fleet import ENVIRONMENTS_VARIABLE
from twinfer.runtime.fleet.blobs import Blobs, Manifest
from twinfer.runtime.workers import Listing, ModelSource, ProcessTransport, default_memory_budget, list_devices

_QUICK_CALL_SECONDS = 120.0


class Portable(ModelSource, Protocol):
    """A ModelSource that can be read on another machine."""

    def files(self) -> dict[str, Path]:
        """By the names that they must have there."""

    def copied_to(self, folder: Path) -> Self: ...


def is_model(item: object) -> TypeGuard[Portable]:
    return hasattr(item, "copied_to")


class Seat(NamedTuple):
    """Which of a node's workers is meant, and how to start it."""

    key: str
    environment: str
    grace: float
    memory_budget: int | None = None
    """By default, half of the node's RAM."""


class MissingFilesError(TwinferError):
    """Its one argument is the digests to send before asking again."""


class _Slot:
    """A worker, and the models that have been laid out for it."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.transport: ProcessTransport | None = None
        self.models: dict[Portable, tuple[Portable, Path, Manifest]] = {}

    def forget(self, model: Portable) -> None:
        if placed := self.models.pop(model, None):
            shutil.rmtree(placed[1], ignore_errors=True)

    def clear(self) -> None:
        if self.transport:
            self.transport.close()
        self.transport = None
        for model in list(self.models):
            self.forget(model)


class Agent:
    """Its methods are called from many threads."""

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1, and the workers would inherit that
        self._pythons: dict[str, str | None] = {"": None, **json.loads(os.environ.get(ENVIRONMENTS_VARIABLE) or "{}")}
        self._blobs = Blobs(cache.folder() / "models")
        self._slots: dict[str, _Slot] = {}
        self._listings: dict[str, Listing] = {}
        self._surveying = threading.Lock()

    def handle(self, method: str, *arguments: Any) -> tuple[Any, TwinferError | None]:
        """Call one of the methods below. Errors are returned, as Ray would wrap a raised one in a traceback."""
        try:
            return getattr(self, method)(*arguments), None
        except TwinferError as error:
            return None, error.with_traceback(None)
        except OSError as error:
            return None, DeviceError(f"the node's system reported: {error.strerror}")

    def survey(self, name: str) -> Listing:
        """The devices of every environment, with the ids that they have on a node of this name."""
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

    def call(self, seat: Seat, method: str, arguments: Sequence[Any], manifest: Manifest, timeout: float) -> Any:
        """`Transport.call`. Replicas of a server share a seat, and take turns."""
        if seat.environment not in self._pythons:
            raise InputError(f"the node has no environment {seat.environment!r}")
        slot, deadline = self._slots.setdefault(seat.key, _Slot()), time.monotonic() + timeout
        if not slot.turn.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise DeadlineError(f"the device was busy with other calls for all of {timeout:.3g} s")
        try:
            if method == "unload":
                return self._unload(slot, *arguments)
            transport = self._living(slot, seat)
            here = [self._placed(slot, item, manifest) if is_model(item) else item for item in arguments]
            return transport.call(method, here, deadline - time.monotonic(), None)
        except InputError:
            if method == "describe":  # no process is kept for a device that does not exist
                slot.clear()
            raise
        finally:
            slot.turn.release()

    def end(self, key: str) -> None:
        if slot := self._slots.pop(key, None):
            if transport := slot.transport:
                transport.kill()
            with slot.turn:
                slot.clear()

    def _living(self, slot: _Slot, seat: Seat) -> ProcessTransport:
        if slot.transport is None or not slot.transport.alive:
            slot.clear()
            budget = seat.memory_budget or default_memory_budget()
            slot.transport = ProcessTransport(seat.grace, budget, self._pythons[seat.environment])
        return slot.transport

    def _placed(self, slot: _Slot, model: Portable, manifest: Manifest) -> Portable:
        if model not in slot.models:
            if missing := self._blobs.missing(manifest.values()):
                self._blobs.trim({*manifest.values(), *self._in_use()})
                raise MissingFilesError(missing)
            self._blobs.link(manifest, folder := Path(tempfile.mkdtemp(prefix="twinfer-")))
            slot.models[model] = model.copied_to(folder), folder, manifest
        return slot.models[model][0]

    def _in_use(self) -> set[str]:
        placed = [entry for slot in list(self._slots.values()) for entry in list(slot.models.values())]
        return {digest for _, _, manifest in placed for digest in manifest.values()}

    def _unload(self, slot: _Slot, model: Portable, thorough: bool) -> None:
        try:
            if model in slot.models and slot.transport and slot.transport.alive:
                slot.transport.call("unload", [slot.models[model][0], thorough], _QUICK_CALL_SECONDS, None)
        finally:
            slot.forget(model)


def site_of(node: str, environment: str) -> str:
    return f"{node}+{environment}" if environment else node


def on_site(site: str, device: DeviceInfo, versions: Mapping[str, str]) -> DeviceInfo:
    return replace(device, id=f"{site}/{device.id}", details={**versions, **device.details})


def _survey(site: str, python: str | None) -> Listing:
    connect = partial(ProcessTransport, python=python)
    try:
        with contextlib.closing(connect()) as transport:
            versions = transport.call("versions", [], _QUICK_CALL_SECONDS, None)
    except TwinferError as error:
        return Listing((), {site: str(error)})
    listing = list_devices(connect)
    devices = tuple(on_site(site, device, versions) for device in listing.devices)
    return Listing(devices, {f"{site}/{family}": why for family, why in listing.unavailable.items()})
