"""What the hop through Ray costs a request, beside a local worker. One client calls the three servers in turn.

`--without-serve` leaves out Ray Serve, whose health checks end its proxy on an overloaded machine.
"""

import contextlib
import json
import os
import sys
import time
from functools import partial

import numpy as np
import psutil
from building import layer, model
from ray_nodes import RayNode, free_port, private_cluster
from server_process import Server
from serving import place
from timing import alternate, print_table

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType

SHAPES = {"16 bytes": (4,), "602 kB": (1, 3, 224, 224)}
COUNTED_CALLS = 300
PARTS = {"server": ("twinfer serve", "ray::ServeReplica"), "proxy": ("ray::ProxyActor",), "agent": ("ray::Agent",)}


def largest(shape):
    """Return a model with next to no work, so that only the round trip is timed."""
    x = parameter("x", DType.f32, shape)
    return model([x], layer("ReduceMax", x, constant("axes", list(range(len(shape))))))


def caller(server, device, name, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    tensor = {"name": "x", "datatype": "FP32", "shape": shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"device": device}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    post = partial(server.client.post, f"/v2/models/{name}/infer", content=head + x.tobytes(), headers=headers)

    expected = x.max()

    def call():
        if np.float32((reply := post()).json()["outputs"][0]["data"][0]) != expected:
            raise SystemExit(f"{device} answered wrongly: {reply.text}")

    return call


def processor_ms(call, processes):
    """For one call, in each kind of process. Ray's threads are counted too, less what they use when idle."""

    def used():
        totals = dict.fromkeys(PARTS, 0.0)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                for part in (part for part, signs in PARTS.items() if any(map(title(process).count, signs))):
                    totals[part] += sum(process.cpu_times()[:2])
        return np.array(list(totals.values()))

    before, started = used(), time.monotonic()
    for _ in range(COUNTED_CALLS):
        call()
    busy, elapsed = used(), time.monotonic() - started
    time.sleep(elapsed)
    return ((busy - before) - (used() - busy)) * 1000 / COUNTED_CALLS


def title(process):
    return " ".join(process.cmdline())


def measure(servers, nodes, name, shape):
    calls = {way: caller(server, "CPU" if way == "local" else "b/CPU", name, shape) for way, server in servers.items()}
    medians = alternate(calls, rounds=10, burst=20)
    for way, server in servers.items():
        others = [] if way == "local" else [process for node in nodes for process in node.processes()]
        costs = processor_ms(calls[way], [psutil.Process(server.process.pid), *others])
        figures = medians[way] * 1000, (medians[way] - medians["local"]) * 1000, *np.maximum(costs, 0)
        yield [name, way, *(f"{figure:.1f}" for figure in figures)]


def main():
    with private_cluster() as folder, contextlib.ExitStack() as stack:
        head = stack.enter_context(RayNode("a", folder))
        nodes = head, stack.enter_context(RayNode("b", folder, "--join", head.address))
        ways = {
            "local": [],
            "`--ray`": ["--ray", head.address],
            "`--replicas 2`": ["--ray", head.address, "--replicas", "2", "--port", free_port()],
        }
        if "--without-serve" in sys.argv:
            ways.popitem()
        servers = {}
        for number, (way, flags) in enumerate(ways.items()):
            for name, shape in SHAPES.items():
                place(largest(shape), folder / f"models{number}" / name / "1")
            servers[way] = stack.enter_context(Server(folder / f"models{number}", *flags, patience=600))
        rows = [row for name, shape in SHAPES.items() for row in measure(servers, nodes, name, shape)]
    header = ["input", "way", "median ms", "extra ms", *(f"{part} CPU ms" for part in PARTS)]
    print_table(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}", header, rows)


if __name__ == "__main__":
    main()
