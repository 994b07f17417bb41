"""The bridge to OpenVINO, run by another environment's interpreter in a child process and called through proxies."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import pickle
import socket
import subprocess
import threading
import weakref
from functools import partial
from typing import IO, Any

from twinfer.runtime.devices import openvino_bridge
from twinfer.runtime.errors import CrashError, DeviceError, InputError

_OWN_VARIABLES = ("PYTHONPATH", "PYTHONHOME")
"""These would make the other interpreter import this environment's packages, its openvino among them."""

logger = logging.getLogger(__name__)


class BridgeProcess:
    """This is one life of the child process. Any thread may call it, and one call runs at a time."""

    def __init__(self, environment: str, python: str) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._unused: collections.deque[int] = collections.deque()
        """These handles' proxies are gone, and the child has yet to be told."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                self._process = subprocess.Popen(
                    [python, openvino_bridge.__file__, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                    env={key: value for key, value in os.environ.items() if key not in _OWN_VARIABLES},
                )
            except OSError as error:
                raise InputError(f"environment {environment!r} cannot start: {error.strerror}") from None
            self._stream = ours.makefile("rwb")
        self._output: collections.deque[str] = collections.deque(maxlen=8)
        self._relay = threading.Thread(target=_relay_output, args=[self._process.stdout, self._output], daemon=True)
        self._relay.start()
        self._end = weakref.finalize(self, _end_process, self._process, self._stream)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, handle: int, method: str, *arguments: Any) -> Any:
        """Call a method of one of the child's objects. OpenVINO's errors are RuntimeErrors, as in this process."""
        with self._lock:
            if not self.alive:
                raise CrashError(f"the process of environment {self._environment!r} has died, and its state is lost")
            self._output.clear()
            try:
                self._send((handle, method, arguments))
                kind, content = pickle.load(self._stream)
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                raise self._explain_death() from None
            except BaseException:  # an answer that is left unread would be taken for the next call's
                self._end()
                raise
        self._free_unused()
        if kind == "refusal":
            raise RuntimeError(content)
        if kind == "failure":
            raise DeviceError(content)
        if kind == "handle":
            weakref.finalize(proxy := Proxy(self, content), self._free, content)
            return proxy
        return content

    def _send(self, message: tuple[int, str | None, tuple[Any, ...]]) -> None:
        pickle.dump(message, self._stream, openvino_bridge.PICKLE_PROTOCOL)
        self._stream.flush()

    def _free(self, handle: int) -> None:
        self._unused.append(handle)
        self._free_unused()

    def _free_unused(self) -> None:
        """Free what it can without waiting, since the garbage collector may get here in the middle of a call."""
        if self._unused and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(ConnectionError):
                    while self._unused and self.alive:
                        self._send((self._unused.popleft(), None, ()))
            finally:
                self._lock.release()

    def _explain_death(self) -> CrashError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._end()
        self._relay.join(1)
        who = f"the process of environment {self._environment!r}"
        return CrashError.of_exit(who, self._process.returncode, list(self._output))


class Proxy:
    """A proxy stands for one of the bridge's objects in the child process, and has the same methods."""

    def __init__(self, process: BridgeProcess, handle: int = openvino_bridge.ROOT_HANDLE) -> None:
        self._process = process
        self._handle = handle

    def __getattr__(self, method: str) -> Any:
        if not any(hasattr(kind, method) for kind in openvino_bridge.CLASSES):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._process.call(self._handle, method, *arguments)


def _relay_output(stream: IO[bytes], last_lines: collections.deque[str]) -> None:
    with stream:
        for line in stream:
            last_lines.append(text := line.decode(errors="replace").rstrip()[:500])
            logger.info("%s", text)


def _end_process(process: subprocess.Popen[bytes], stream: Any) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver may linger
        process.wait(10)
    for pipe in filter(None, (process.stdin, stream)):
        with contextlib.suppress(ConnectionError):
            pipe.close()
