"""A channel's socket stays registered with the event loop between calls, and never outlives its use there."""

import asyncio
import contextlib
import gc
import socket
import time
from functools import partial

import uvloop

from twinfer.runtime.workers.readiness import ReadWatcher


async def wait(watcher, seconds=60):
    woken = asyncio.get_running_loop().create_future()
    watcher.wait(time.monotonic() + seconds, woken.set_result)
    return await woken


def has_reply(connection):
    with contextlib.suppress(BlockingIOError, ConnectionError):
        return connection.recv(9, socket.MSG_DONTWAIT) == b"reply"
    return False


def test_a_peer_that_dies_with_a_request_unread_leaves_no_trace_on_its_descriptor():
    async def lose_peers():
        for _ in range(2):  # the second round gets the same descriptors
            ours, theirs = socket.socketpair()
            with ours, theirs:
                watcher = ReadWatcher(ours.fileno(), partial(has_reply, ours))
                theirs.send(b"reply")
                assert await wait(watcher)
                assert watcher.is_usable
                ours.send(b"request")
                theirs.close()
                assert not await wait(watcher)
                assert not watcher.is_usable
            del watcher
            gc.collect()

    uvloop.run(lose_peers())


def test_a_wait_for_a_silent_peer_ends_at_its_time():
    ours, theirs = socket.socketpair()

    async def wait_in_vain():
        return await wait(ReadWatcher(ours.fileno(), partial(has_reply, ours)), 0.01)

    with ours, theirs:
        assert not uvloop.run(wait_in_vain())
