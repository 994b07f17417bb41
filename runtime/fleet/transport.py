"""The transport to a worker on one of a cluster's nodes."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from twinfer.runtime.devices.base import DeviceInfo
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError, ModelError
from twinfer.runtime.fleet.agent import MissingFilesError, Portable, WorkerSpec, on_site, site_of
from twinfer.runtime.fleet.blobs import Manifest, digest_of
from twinfer.runtime.fleet.node import Node
from twinfer.runtime.workers import (
    INLINE_COPY_BYTES,
    CrashError,
    OnOutcome,
    PendingCall,
    Request,
    Run,
    pass_on_outcome,
    wait_in_thread,
)


class RayTransport:
    """A `shared` worker also serves other replicas, so it is left running. Compiling reports no progress from it."""

    def __init__(self, node: Node, device: DeviceId, spec: WorkerSpec, shared: bool) -> None:
        self.node = node
        self.spec = spec
        self.manifests: dict[Portable, Manifest] = {}
        self._device = device.local
        self._shared = shared
        self._ended = False

    @property
    def alive(self) -> bool:
        return not (self._ended or self.node.lost)

    def submit(self, request: Request) -> PendingCall:
        # A borrower who asked for any GPU goes on calling it "GPU", whichever it got.
        device = request.device and self._device.configured_like(request.device)
        return _RemoteCall(self, request._replace(device=device, progress=None))

    def kill(self) -> None:
        self._ended = True
        if not self._shared:
            self.node.tell("end", self.spec.key)

    close = kill

    @contextlib.contextmanager
    def watch_for_death(self) -> Iterator[None]:
        try:
            yield
        except CrashError:
            self._ended = True
            raise
        except DeadlineError:
            self._ended |= not self._shared  # it may have been killed
            raise


class _RemoteCall(PendingCall):
    def __init__(self, transport: RayTransport, request: Request) -> None:
        self._transport = transport
        self._node = transport.node
        self._site = site_of(transport.node.name, transport.spec.environment)
        self._request = request
        self._model = cast(Portable | None, request.model)

    def wait(self) -> Any:
        with self._transport.watch_for_death():
            if self._model and self._request.method != "unload":
                return self._qualify(self._ask_with_files(self._model))
            if self._model:
                self._transport.manifests.pop(self._model, None)
            return self._qualify(self._ask({}))

    def wait_on_loop(self, on_outcome: OnOutcome) -> None:
        pass_on_outcome(self._await_answer(), on_outcome)

    async def _await_answer(self) -> Any:
        manifest = self._transport.manifests.get(self._model) if self._model and self._request.calls else None
        if manifest and self._request.count_bytes() <= INLINE_COPY_BYTES:
            with contextlib.suppress(MissingFilesError), self._transport.watch_for_death():
                arguments, seconds = self._prepare(manifest)
                return self._qualify(await self._node.ask_async("ask", *arguments, seconds=seconds))
        return await wait_in_thread(self.wait)

    def _prepare(self, manifest: Manifest) -> tuple[tuple[Any, ...], float]:
        """Return the arguments of `Agent.ask` and the seconds that it may take, and start passing on cancellations."""
        identity = uuid.uuid4().hex
        for position, call in enumerate(self._request.calls):
            call.forward_cancel(partial(self._node.tell, "cancel", identity, position))
        request = self._request.shift_clock(-time.monotonic())
        return (self._transport.spec, identity, request, manifest), request.deadline + self._transport.spec.grace

    def _ask(self, manifest: Manifest) -> Any:
        arguments, seconds = self._prepare(manifest)
        return self._node.ask("ask", *arguments, seconds=seconds)

    def _ask_with_files(self, model: Portable) -> Any:
        try:
            if (manifest := self._transport.manifests.get(model)) is None:
                manifest = self._transport.manifests[model] = _make_manifest(model)
            try:
                return self._ask(manifest)
            except MissingFilesError:
                self._node.send({manifest[name]: path for name, path in model.files().items()})
        except OSError as error:
            raise ModelError(f"the model's files cannot be read: {error.strerror}") from None
        return self._ask(manifest)

    def _qualify(self, answer: Any) -> Any:
        """Return the answer with the device ids that the caller knows."""
        if isinstance(answer, DeviceInfo):
            versions = self._transport.submit(Request("versions", self._request.deadline)).wait()
            return on_site(self._site, answer, versions)
        if self._request.calls:
            return [
                run._replace(device=f"{self._site}/{run.device}") if isinstance(run, Run) else run for run in answer
            ]
        return answer


def _make_manifest(model: Portable) -> Manifest:
    manifest = {}
    for name, path in model.files().items():
        facts = path.stat()
        manifest[name] = _digest(path, (model, facts.st_ino, facts.st_size, facts.st_mtime_ns))
    model.files()  # which raises if they were replaced meanwhile
    return manifest


@lru_cache(maxsize=1024)
def _digest(path: Path, identity: object) -> str:
    return digest_of(path)
