"""A node as its callers see it, and the transport to one of its workers."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from twinfer.runtime.devices.base import DeviceInfo, Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import DeadlineError, DeviceError, ModelError, NodeLostError
from twinfer.runtime.fleet.agent import Agent, MissingFilesError, Portable, Seat, is_model, on_site, site_of
from twinfer.runtime.fleet.blobs import Manifest, digest_of
from twinfer.runtime.workers import CrashError, Run

_CHUNK_BYTES = 32 << 20
_PATIENCE = 120.0
"""How long past a call's own limit a silent node is waited for. Ray usually declares it dead sooner."""
_LONGEST_WAIT = 1e6
_THREADS = 256

_AgentActor: Any = ray.remote(num_cpus=0, max_concurrency=_THREADS)(Agent)


class Node:
    """One life of a node's agent. Once it is `lost`, a new Node takes its place if Ray still lists the machine."""

    def __init__(self, name: str, ray_id: str, scope: str) -> None:
        self.name, self.ray_id, self.lost = name, ray_id, False
        place = NodeAffinitySchedulingStrategy(ray_id, soft=False)
        self._agent = _AgentActor.options(
            name=f"{scope}-{ray_id}", get_if_exists=True, scheduling_strategy=place
        ).remote()
        self._sending = threading.Lock()

    def ask(self, method: str, *arguments: Any, seconds: float = 0.0) -> Any:
        """Call a method of the Agent, which may take this many seconds."""
        if self.lost:
            raise NodeLostError(f"node {self.name!r} was lost")
        try:
            reply = self._agent.handle.remote(method, *arguments)
            answer, error = ray.get(reply, timeout=min(seconds, _LONGEST_WAIT) + _PATIENCE)
        except RayTaskError as failure:
            raise DeviceError(f"node {self.name!r} failed: {failure.cause!r}") from failure
        except (RayError, GetTimeoutError) as failure:
            self.lost = True
            raise NodeLostError(f"node {self.name!r} was lost ({type(failure).__name__})") from failure
        if error:
            raise error
        return answer

    def tell(self, method: str, *arguments: Any) -> None:
        if ray.is_initialized():
            self._agent.handle.remote(method, *arguments)

    def send(self, files: dict[str, Path]) -> None:
        """Those of these files, by digest, that the node lacks. Ray carries the chunks through its object store."""
        with self._sending:
            for digest in self.ask("missing", list(files)):
                transfer = uuid.uuid4().hex
                with files[digest].open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        self.ask("append", transfer, chunk)
                    self.ask("finish", transfer, digest, seconds=file.tell() / _CHUNK_BYTES)


class RayTransport:
    """A `shared` worker also serves other replicas, so it is left running."""

    def __init__(self, node: Node, device: DeviceId, seat: Seat, shared: bool) -> None:
        self._node, self._device, self._seat, self._shared = node, device.local, seat, shared
        self._site = site_of(node.name, seat.environment)
        self._manifests: dict[Portable, Manifest] = {}
        self._ended = False

    @property
    def alive(self) -> bool:
        return not (self._ended or self._node.lost)

    def call(self, method: str, arguments: Sequence[Any], timeout: float, progress: Progress | None) -> Any:
        """Compiling reports no progress from another machine."""
        arguments = [self._meant(item) if isinstance(item, DeviceId) else item for item in arguments]
        model = next(filter(is_model, arguments), None)
        try:
            if model and method != "unload":
                return self._qualified(self._call_with(model, method, arguments, timeout))
            if model:
                self._manifests.pop(model, None)
            return self._qualified(self._call(method, arguments, {}, timeout))
        except CrashError:
            self._ended = True
            raise
        except DeadlineError:
            self._ended |= not self._shared  # it may have been killed
            raise

    def kill(self) -> None:
        self._ended = True
        if not self._shared:
            self._node.tell("end", self._seat.key)

    close = kill

    def _call(self, method: str, arguments: Sequence[Any], manifest: Manifest, timeout: float) -> Any:
        seconds = timeout + self._seat.grace
        return self._node.ask("call", self._seat, method, arguments, manifest, timeout, seconds=seconds)

    def _call_with(self, model: Portable, method: str, arguments: Sequence[Any], timeout: float) -> Any:
        try:
            if (manifest := self._manifests.get(model)) is None:
                manifest = self._manifests[model] = _manifest(model)
            try:
                return self._call(method, arguments, manifest, timeout)
            except MissingFilesError:
                self._node.send({manifest[name]: path for name, path in model.files().items()})
        except OSError as error:
            raise ModelError(f"the model's files cannot be read: {error.strerror}") from None
        return self._call(method, arguments, manifest, timeout)

    def _meant(self, asked: DeviceId) -> DeviceId:
        """A borrower who asked for any GPU goes on calling it "GPU", whichever it got."""
        return replace(self._device, precision=asked.precision)

    def _qualified(self, answer: Any) -> Any:
        """With the device ids that the caller knows."""
        if isinstance(answer, Run):
            return answer._replace(device=f"{self._site}/{answer.device}")
        if isinstance(answer, DeviceInfo):
            return on_site(self._site, answer, self._call("versions", [], {}, _PATIENCE))
        return [self._qualified(item) for item in answer] if isinstance(answer, list) else answer


def _manifest(model: Portable) -> Manifest:
    manifest = {}
    for name, path in model.files().items():
        facts = path.stat()
        manifest[name] = _digest(path, (model, facts.st_ino, facts.st_size, facts.st_mtime_ns))
    model.files()  # which raises if they were replaced meanwhile
    return manifest


@lru_cache(maxsize=1024)
def _digest(path: Path, identity: object) -> str:
    return digest_of(path)
