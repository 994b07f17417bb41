"""Devices in supervised processes, so that a driver's crash or hang is a result and not an outage."""

from twinfer.runtime.workers.host import ModelFiles, ModelSource, Run, SequenceStep, default_memory_budget
from twinfer.runtime.workers.pools import DisposableWorkers, Listing, ServingWorkers, list_devices
from twinfer.runtime.workers.process import ProcessTransport
from twinfer.runtime.workers.transport import Connect, CrashError, LocalTransport, Transport
from twinfer.runtime.workers.worker import DEFAULT_TIMEOUT, Trip, Worker

__all__ = [
    "DEFAULT_TIMEOUT",
    "Connect",
    "CrashError",
    "DisposableWorkers",
    "Listing",
    "LocalTransport",
    "ModelFiles",
    "ModelSource",
    "ProcessTransport",
    "Run",
    "SequenceStep",
    "ServingWorkers",
    "Transport",
    "Trip",
    "Worker",
    "default_memory_budget",
    "list_devices",
]
