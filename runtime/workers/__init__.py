"""Devices in supervised processes, so that a driver's crash or hang is a result and not an outage."""

from twinfer.runtime.errors import CrashError
from twinfer.runtime.workers.arena import Arena
from twinfer.runtime.workers.host import default_memory_budget
from twinfer.runtime.workers.messages import MAX_CALLS, Call, Request, Run, SequenceStep
from twinfer.runtime.workers.pools import DisposableWorkers, Listing, ServingWorkers, list_devices
from twinfer.runtime.workers.process import ProcessTransport
from twinfer.runtime.workers.sequences import SequenceNotOpenError
from twinfer.runtime.workers.sources import ModelFiles, ModelSource, RoutedSource
from twinfer.runtime.workers.transport import (
    INLINE_COPY_BYTES,
    Connect,
    LocalTransport,
    OnOutcome,
    PendingCall,
    Transport,
    pass_on_outcome,
    wait_in_thread,
)
from twinfer.runtime.workers.worker import DEFAULT_TIMEOUT, Worker

__all__ = [
    "DEFAULT_TIMEOUT",
    "INLINE_COPY_BYTES",
    "MAX_CALLS",
    "Arena",
    "Call",
    "Connect",
    "CrashError",
    "DisposableWorkers",
    "Listing",
    "LocalTransport",
    "ModelFiles",
    "ModelSource",
    "OnOutcome",
    "PendingCall",
    "ProcessTransport",
    "Request",
    "RoutedSource",
    "Run",
    "SequenceNotOpenError",
    "SequenceStep",
    "ServingWorkers",
    "Transport",
    "Worker",
    "default_memory_budget",
    "list_devices",
    "pass_on_outcome",
    "wait_in_thread",
]
