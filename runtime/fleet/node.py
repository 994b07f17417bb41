"""A node as its callers see it."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from twinfer.runtime.errors import DeviceError, NodeLostError, TwinferError
from twinfer.runtime.fleet.agent import Agent

_CHUNK_BYTES = 32 << 20
_PATIENCE = 120.0
"""A silent node is waited for this long past a request's deadline. Ray usually declares it dead sooner."""
_LONGEST_WAIT = 1e6
_POLL_SECONDS = 0.25
_THREADS = 256

_AgentActor: Any = ray.remote(num_cpus=0, max_concurrency=_THREADS)(Agent)


class Node:
    """This is one life of a node's agent. Once it is `lost`, a new Node replaces it if Ray lists the machine."""

    def __init__(self, name: str, ray_id: str, scope: str) -> None:
        self.name, self.ray_id, self.lost = name, ray_id, False
        place = NodeAffinitySchedulingStrategy(ray_id, soft=False)
        self._agent = _AgentActor.options(
            name=f"{scope}-{ray_id}", get_if_exists=True, scheduling_strategy=place
        ).remote()
        self._sending = threading.Lock()

    def ask(self, method: str, *arguments: Any, seconds: float = 0.0) -> Any:
        """Call a method of the Agent, which may take this many seconds. Marking the node as lost ends the wait."""
        with self._translate_errors():
            reply, deadline = self._agent.handle.remote(method, *arguments), time.monotonic() + _limit_wait(seconds)
            while True:
                try:
                    return _unwrap(ray.get(reply, timeout=_POLL_SECONDS))
                except GetTimeoutError:
                    if self.lost or time.monotonic() > deadline:
                        raise

    async def ask_async(self, method: str, *arguments: Any, seconds: float = 0.0) -> Any:
        with self._translate_errors():
            async with asyncio.timeout(_limit_wait(seconds)):
                reply = await self._agent.handle.remote(method, *arguments)
        return _unwrap(reply)

    def tell(self, method: str, *arguments: Any) -> None:
        if ray.is_initialized():
            self._agent.handle.remote(method, *arguments)

    def send(self, files: dict[str, Path]) -> None:
        """Send those of these files, by digest, that the node lacks. The chunks go through Ray's object store."""
        with self._sending:
            for digest in self.ask("missing", list(files)):
                transfer = uuid.uuid4().hex
                with files[digest].open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        self.ask("append", transfer, chunk)
                    self.ask("finish", transfer, digest, seconds=file.tell() / _CHUNK_BYTES)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if self.lost:
            raise NodeLostError(f"node {self.name!r} was lost")
        try:
            yield
        except RayTaskError as failure:
            raise DeviceError(f"node {self.name!r} failed: {failure.cause!r}") from failure
        except (RayError, TimeoutError) as failure:
            self.lost = True
            raise NodeLostError(f"node {self.name!r} was lost ({type(failure).__name__})") from failure


def _limit_wait(seconds: float) -> float:
    return min(seconds, _LONGEST_WAIT) + _PATIENCE


def _unwrap(reply: tuple[Any, TwinferError | None]) -> Any:
    answer, error = reply
    if error:
        raise error
    return answer
