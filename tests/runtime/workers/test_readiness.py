"""A channel's socket stays registered with the event loop between calls, and never outlives its use there."""

import gc
import socket

import uvloop

from twinfer.runtime.workers.readiness import ReadWatcher


def test_a_peer_that_dies_with_a_request_unread_leaves_no_trace_on_its_descriptor():
    async def lose_peers():
        for _ in range(2):  # the second round gets the same descriptors
            ours, theirs = socket.socketpair()
            with ours, theirs:
                watcher = ReadWatcher(ours.fileno())
                theirs.send(b"reply")
                assert await watcher.wait(60, lambda ours=ours: ours.recv(9) == b"reply")
                assert watcher.is_usable
                ours.send(b"request")
                theirs.close()
                assert not await watcher.wait(60, lambda: False)
                assert not watcher.is_usable
            del watcher
            gc.collect()

    uvloop.run(lose_peers())
