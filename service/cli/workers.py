"""Where a command's devices are: on this machine, or on a cluster."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twinfer.runtime.workers import DisposableWorkers, Listing


def add_environments(texts: list[str] | None) -> None:
    """Take up the environments that the flags and the variable name, and refuse any that cannot run."""
    from twinfer.runtime.devices import catalog, environments

    catalog.add_environments(environments.parse(texts or ()))


def device_listing(ray: str | None) -> Listing:
    if ray:
        from twinfer.runtime.fleet.cluster import joined

        with joined(ray) as cluster:
            cluster.wait_for_surveys()
            return cluster.listing()
    from twinfer.runtime.workers import list_devices

    return list_devices()


def disposable_workers(ray: str | None) -> AbstractContextManager[DisposableWorkers]:
    if ray:
        from twinfer.runtime.fleet import pools

        return pools.disposable_workers(ray)
    from twinfer.runtime.workers import DisposableWorkers

    return DisposableWorkers()
