"""Devices on the nodes of a Ray cluster. Every module here may import Ray, and finds it already silenced."""

import importlib.util
import os

from twinfer.runtime.errors import InputError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too. Without it, Ray finds its own address with a socket towards 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise a call that comes after disconnecting starts a cluster of its own, dashboard and all.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Otherwise Ray may hide the GPUs from an actor that has reserved none.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Otherwise a Serve proxy sends every request to the replica on its own node, and the others stay idle.
    "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
}
"""Ray reads some of these as it is imported, and its processes inherit them."""

NAME_LABEL = "twinfer-node"

if importlib.util.find_spec("ray") is None:
    raise InputError("a cluster needs the ray extra: pip install '.[ray]' in a checkout")
os.environ.update(QUIET)
# Ray lowers its workers' priority, so that any busy process on a node would starve the devices.
os.environ.setdefault("RAY_worker_niceness", "0")
