"""`make bench-serve`: requests a second beside other Python servers, and what HTTP adds to an image. Needs wrk."""

import argparse
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import numpy as np
from server_process import Server, until
from serving import adder, data_of, tensor, upload
from timing import alternate, print_table, require_close, verdict

import twinfer
from twinfer.runtime.dtypes import DType

BENCH = Path(__file__).resolve().parent
PEERS = {"kserve": (".venv-clients", "serve_kserve.py"), "MLServer": (".venv-mlserver", "serve_mlserver.py")}
TINY = json.dumps({"inputs": [tensor([1.0, 2.0, 3.0, 4.0], "FP32", [1, 4])]})
JSON = {"Content-Type": "application/json"}
ROUNDS = 3


@contextlib.contextmanager
def peer(environment, script, scratch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [BENCH.parent / environment / "bin/python", BENCH / script, str(port)]
    with (log := scratch / f"{script}.log").open("w") as sink:
        process = subprocess.Popen(command, cwd=scratch, stdout=sink, stderr=sink)

    def is_ready():
        if process.poll() is not None:
            raise SystemExit(log.read_text())
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v2/models/tiny/ready", trust_env=False).is_success

    try:
        until(is_ready)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def load_with_wrk(url, seconds, scratch):
    """Return the requests a second, and the p99 latency in milliseconds."""
    url += "/v2/models/tiny/infer"
    if data_of(httpx.post(url, content=TINY, headers=JSON, trust_env=False, timeout=120)) != [2, 3, 4, 5]:
        raise SystemExit(f"{url} gives a wrong answer")
    script = scratch / "post.lua"
    script.write_text(f'wrk.method = "POST"\nwrk.body = [[{TINY} ]]\nwrk.headers["Content-Type"] = "application/json"')
    report = subprocess.check_output(["wrk", "-t1", "-c16", "--latency", f"-d{seconds}s", "-s", script, url], text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"requests failed:\n{report}")
    p99, unit = re.search(r"99%\s*([\d.]+)(us|ms|s)", report).groups()
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]), float(p99) * {"us": 1e-3, "ms": 1, "s": 1e3}[unit]


def throughput(server, seconds, scratch):
    upload(server.client, "tiny", adder(1, (1, 4), DType.f32))
    with contextlib.ExitStack() as stack:
        urls = {"twinfer": server.url} | {name: stack.enter_context(peer(*how, scratch)) for name, how in PEERS.items()}
        rounds = [{name: load_with_wrk(url, seconds, scratch) for name, url in urls.items()} for _ in range(ROUNDS)]
    medians = {name: np.median([taken[name] for taken in rounds], axis=0) for name in urls}
    rows = []
    for name, (rate, p99) in medians.items():
        share = rate / medians["twinfer"][0]
        rows.append([name, f"{rate:,.0f}", f"{p99:.1f}", f"{share:.2f}", verdict(share, 0.5) if name in PEERS else ""])
    print_table("x + 1 on [1,4], 16 connections", ["server", "requests/s", "p99 ms", "of twinfer's", "target"], rows)


def overhead(server, models):
    """The bodies are encoded beforehand. The rest of the work of the client, about 0.3 ms, is counted."""
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    library = twinfer.load(models / "convnet/1/model.xml")
    described = {"name": "image", "datatype": "FP32", "shape": image.shape}
    head = json.dumps({"inputs": [described | {"parameters": {"binary_data_size": image.nbytes}}]}).encode()
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))

    def post(body, headers):
        def call():
            connection.request("POST", "/v2/models/convnet/infer", body, headers)
            return np.array([json.loads(connection.getresponse().read())["outputs"][0]["data"]])

        return call

    calls = {
        "library": lambda: library({"image": image})["logits"],
        "binary": post(head + image.tobytes(), {"Inference-Header-Content-Length": len(head)}),
        "JSON": post(json.dumps({"inputs": [described | {"data": image.ravel().tolist()}]}).encode(), JSON),
    }
    for name, call in calls.items():
        require_close(name, call(), calls["library"](), 1e-6)
    times = {name: seconds * 1e3 for name, seconds in alternate(calls, rounds=25, burst=20).items()}
    rows = [["library", f"{times['library']:.2f}", "", ""]]
    for name, limit in (("binary", 2), ("JSON", 30)):
        added = times[name] - times["library"]
        rows.append([name, f"{times[name]:.2f}", f"{added:.2f}", verdict(added, limit)])
    print_table("The example `convnet` on a 224×224 f32 image", ["call", "ms", "ms added", "target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5, help="of load on each server in each round")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("the load comes from wrk: apt install wrk, or brew install wrk")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start")
    with tempfile.TemporaryDirectory() as folder, Server(models := Path(folder, "models"), "--examples") as server:
        throughput(server, options.seconds, Path(folder))
        overhead(server, models)


if __name__ == "__main__":
    main()
