"""Starts a Ray node that calls no address outside its cluster.

`ray start --head` cannot: even with the dashboard and usage statistics off, it runs the dashboard's process, which asks
three clouds' metadata services where it is, and then reports that reporting is off. Leaving that process out takes
Ray's private Node class, which is why the `ray` extra admits one minor release.
"""

from __future__ import annotations

import re
from typing import Any

from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node
from ray._private.parameter import RayParams

from twinfer.runtime.devices.environments import NAME_PATTERN
from twinfer.runtime.errors import InputError
from twinfer.runtime.fleet import NAME_LABEL
from twinfer.runtime.fleet.cluster import require_listener, require_token


class QuietNode(Node):
    """This Ray node's processes end with this one."""

    def start_api_server(self, **options: Any) -> None:
        """The dashboard's process is never started."""


def start_node(name: str, ip: str, port: int, join: str | None, store_bytes: int | None) -> QuietNode:
    """Start the head, listening on `port`, unless there is a cluster to `join`. The node offers our environments."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{name!r} cannot name a node: use a-z, 0-9 and inner hyphens")
    if join:
        require_listener(join)
    require_token(create=not join)
    parameters = RayParams(
        node_ip_address=ip,
        gcs_address=join,
        gcs_server_port=None if join else port,
        labels={NAME_LABEL: name},
        object_store_memory=store_bytes,
        # A stated count stops Ray from looking for accelerators, which for TPUs asks a metadata service.
        num_gpus=0,
        resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
        no_monitor=True,  # the autoscaler, whose providers call their clouds
        include_log_monitor=False,
        dashboard_agent_listen_port=0,
    )
    return QuietNode(parameters, head=not join)
