"""A server's parts, with its devices on a cluster."""

import contextlib
from collections.abc import Iterator
from functools import partial

from twinfer.runtime.fleet.cluster import Cluster, joined
from twinfer.runtime.fleet.pools import ClusterDisposableWorkers, ClusterServingWorkers
from twinfer.service.core import SERVING_GRACE, Core
from twinfer.service.fleet.scheduler import SpreadingScheduler
from twinfer.service.fleet.sequences import SharedDirectory
from twinfer.service.settings import Settings


def core_on(cluster: Cluster, settings: Settings) -> Core:
    """Return the parts, once the nodes that are there have listed their devices."""
    cluster.wait_for_surveys()
    serving = ClusterServingWorkers(cluster, SERVING_GRACE, settings.memory_budget and int(settings.memory_budget))
    sequences = SharedDirectory(cluster.scope) if settings.replicas else None
    return Core(settings, serving, ClusterDisposableWorkers(cluster), partial(SpreadingScheduler, cluster), sequences)


@contextlib.contextmanager
def cluster_core(address: str, settings: Settings) -> Iterator[Core]:
    with joined(address) as cluster:
        yield core_on(cluster, settings)
