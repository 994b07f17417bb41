"""One probe, sharded over the devices of a cluster that an id stands for."""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from twinfer.runtime.devices.base import Progress
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.errors import NodeLostError
from twinfer.runtime.probe.cases import Selection
from twinfer.runtime.probe.findings import rank
from twinfer.runtime.probe.report import ProbeReport
from twinfer.runtime.probe.run import probe
from twinfer.runtime.triage.trials import CancelledError
from twinfer.runtime.workers import DisposableWorkers

logger = logging.getLogger(__name__)


def sharded_probe(
    device: str,
    selection: Selection,
    workers: DisposableWorkers,
    folder: Path,
    *,
    budget: float,
    timeout: float,
    progress: Progress | None = None,
) -> ProbeReport:
    """Probe in shards, each with its own folder. A shard whose node is lost starts again on the next device."""
    devices = sorted(map(str, workers.like(DeviceId.parse(device))))
    if len(devices) == 1:
        return probe(devices[0], selection, workers, folder, budget=budget, timeout=timeout, progress=progress)
    deadline, counts = time.monotonic() + budget, [(0, 0)] * len(devices)
    reporting, over = threading.Lock(), threading.Event()

    def run_shard(number: int) -> ProbeReport:
        def count(what: str, done: int, total: int) -> None:
            if over.is_set():
                raise CancelledError("another shard has failed")
            counts[number] = done, total
            with reporting:
                if progress:
                    progress(f"{len(devices)} devices", *map(sum, zip(*counts, strict=True)))

        share = replace(selection, every=selection.every * len(devices), first=selection.every * number)
        for chosen in devices[number:] + devices[:number]:
            try:
                left = deadline - time.monotonic()
                return probe(
                    chosen, share, workers, folder / _name(number), budget=left, timeout=timeout, progress=count
                )
            except NodeLostError as error:
                logger.warning("%s, so %s moves on", error, _name(number))
        raise NodeLostError(f"every node with a device {device} was lost")

    threads = ThreadPoolExecutor(len(devices))
    try:
        report = _merge(device, list(threads.map(run_shard, range(len(devices)))))
    finally:
        over.set()
        threads.shutdown(wait=False)
    report.write(folder)
    return report


def _name(number: int) -> str:
    return f"shard{number}"


def _merge(device: str, shards: list[ProbeReport]) -> ProbeReport:
    """Join the shards' reports. Faults are not grouped across them, as their drivers may differ."""
    drivers = ", ".join(sorted({shard.device["driver"] for shard in shards}))
    described = {"id": device, "driver": drivers, "shards": [shard.device for shard in shards]}
    report = ProbeReport(described, complete=all(shard.complete for shard in shards), seed=shards[0].seed)
    for number, shard in enumerate(shards):
        report.cases += shard.cases
        for group in shard.groups:
            group.fault.reproducer = f"{_name(number)}/{group.fault.reproducer}"
            report.groups.append(group)
    rank(report.groups)
    report.cases.sort(key=lambda case: case.name)
    return report
