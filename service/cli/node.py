"""`twinfer node`"""

import re
import socket
import time
from typing import Annotated

from typer import Option

from twinfer.runtime.errors import DeviceError
from twinfer.service.cli.workers import add_environments


def node(
    name: Annotated[
        str | None, Option(help="The NODE of this machine's device ids.", show_default="the host name")
    ] = None,
    join: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The head. Without it, this node is the head.")
    ] = None,
    ip: Annotated[str, Option(help="This machine's address on the cluster's private network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The head's port; 0 takes a free one.")] = 6379,
    environments: Annotated[
        list[str] | None,
        Option("--environment", metavar="NAME=PYTHON", help="Another Python with twinfer in it, as NODE+NAME/..."),
    ] = None,
    store_mib: Annotated[
        int | None, Option(min=80, help="The size of Ray's object store.", show_default="30% of RAM")
    ] = None,
) -> None:
    """Make this machine a node of a Ray cluster, until it is stopped. Prints the cluster's address."""
    from twinfer.runtime.fleet.launch import start_node

    add_environments(environments)
    name = name or re.sub("[^a-z0-9]+", "-", socket.gethostname().lower().partition(".")[0])
    running = start_node(name, ip, port, join, store_mib and store_mib << 20)
    print(running.gcs_address, flush=True)
    while not (dead := running.dead_processes()):
        time.sleep(1)
    raise DeviceError(f"Ray's {dead[0][0]} has ended; its logs are in {running.get_logs_dir_path()}")
