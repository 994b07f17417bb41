"""The program that a worker process runs."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from functools import partial
from typing import Any

from twinfer.runtime import heap
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.workers import serialisation
from twinfer.runtime.workers.arena import Arena
from twinfer.runtime.workers.channel import Channel
from twinfer.runtime.workers.host import Host

_TIDY_SECONDS = 10.0
_GIL_SWITCH_SECONDS = 0.0005
"""A short call takes the GIL many times, and by default would wait 5 ms for it each time beside a busy stream."""


def _die_with_parent() -> None:
    """Exit when standard input ends. It is a pipe that only the parent holds, and never writes to."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if hasattr(fcntl, "F_SETSIG"):  # the kernel then does it, even if a driver hangs while it holds the GIL
        with contextlib.suppress(OSError):
            fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


def _spare_the_parent() -> None:
    """Have woken threads wait their turn, or the one that gets a request would take its sender's core."""
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve_request(host: Host, channel: Channel, arena: Arena | None) -> None:
    def send_progress(what: str, done: int, total: int) -> None:
        channel.send(("progress", (what[:200], done, total)))

    serial, packed = channel.receive()
    request = serialisation.unpack_request(packed, send_progress, arena)
    reply: tuple[str, Any]
    try:
        result = host.handle(request, partial(channel.is_cancelled, serial))
        reply = "result", serialisation.pack_result(request, result)
    except TwinferError as error:
        reply = "error", error.with_traceback(None)
    channel.send(reply)


def _serve_channel(host: Host, channel: Channel, arena: Arena | None) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _serve_request(host, channel, arena)


def _accept_channels(host: Host, control: socket.socket, arena: Arena | None) -> None:
    while channel := Channel.accept(control):
        threading.Thread(target=_serve_channel, args=[host, channel, arena], daemon=True).start()


def _tidy_regularly(host: Host) -> None:
    while True:
        time.sleep(_TIDY_SECONDS)
        host.tidy()


def _exit_on_failure(failure: threading.ExceptHookArgs) -> None:
    """End the process as a failure of the main thread would, or the parent would wait for an answer in vain."""
    threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    _spare_the_parent()
    _die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and a dump holds every weight
    heap.reuse_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("twinfer").setLevel(logging.INFO)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    threading.excepthook = _exit_on_failure
    descriptor, budget, *shared = map(int, sys.argv[1:])
    control = socket.socket(fileno=descriptor)
    for inherited in (descriptor, *shared):
        os.set_inheritable(inherited, False)
    arena = Arena(*shared) if shared else None
    host = Host(budget or None)
    threading.Thread(target=_tidy_regularly, args=[host], daemon=True).start()
    # The first channel takes most requests, and gets the main thread, whose heap `reuse_freed_memory` governs best.
    if first := Channel.accept(control):
        threading.Thread(target=_accept_channels, args=[host, control, arena], daemon=True).start()
        _serve_channel(host, first, arena)


if __name__ == "__main__":
    main()
