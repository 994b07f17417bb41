"""The program that a worker process runs."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import resource
import signal
import sys
import threading
from typing import Any

from twinfer.runtime import heap, interpreter
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.workers import parcels
from twinfer.runtime.workers.channel import Channel
from twinfer.runtime.workers.host import Host


def _die_with_parent() -> None:
    """Standard input is a pipe that only the parent holds, and never writes to."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if hasattr(fcntl, "F_SETSIG"):  # the kernel then does it, even if a driver hangs while it holds the GIL
        with contextlib.suppress(OSError):
            fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


def _answer(host: Host, channel: Channel) -> None:
    def progress(what: str, done: int, total: int) -> None:
        channel.send(("progress", (what[:200], done, total)))

    method, arguments, timeout, wants_progress = channel.receive()
    reply: tuple[str, Any]
    try:
        if method == parcels.METHOD:
            outcomes = host.handle(method, parcels.unpack_calls(*arguments), timeout, None)
            reply = "result", parcels.pack_outcomes(outcomes)
        else:
            reply = "result", host.handle(method, arguments, timeout, progress if wants_progress else None)
    except TwinferError as error:
        reply = "error", error.with_traceback(None)
    channel.send(reply)


def main() -> None:
    _die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and a dump holds every weight
    heap.reuse_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("twinfer").setLevel(logging.INFO)
    socket, memory, budget = map(int, sys.argv[1:])
    for descriptor in (socket, memory):
        os.set_inheritable(descriptor, False)
    host, channel = Host(budget or None), Channel(socket, memory)
    interpreter.interruption = channel.flag
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _answer(host, channel)


if __name__ == "__main__":
    main()
