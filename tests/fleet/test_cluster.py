"""One server over the nodes."""

import hashlib
import io
import itertools
import json
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from building import layer, model
from planting import network
from ray_nodes import RayNode
from server_process import until
from serving import adder, counter, data_of, ended, files_of, infer, ok, refusal, tensor, upload

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType

WIDE = 2**53 + 1


def listed(client):
    return {device["id"]: device for device in ok(client.get("/v2/devices"))["devices"]}


def diff(client, name, *devices, **request):
    report = ok(client.post(f"/v2/models/{name}/diff", json={"devices": devices, **request}))
    return report["verdict"], {result["device"]: result for result in report["results"]}


def matches(result):
    return result["status"] == "ok" and all(comparison["match"] for comparison in result["comparisons"])


def test_every_nodes_devices_are_listed_with_their_versions(client):
    devices = listed(client)
    assert {f"{node}/{name}" for node in "ab" for name in ("REF", "CPU", "GPU.0", "OV:CPU")} <= devices.keys()
    assert devices["b/CPU"]["details"]["NumPy"] == np.__version__
    assert devices["b+ov2024/OV:CPU"]["details"]["OpenVINO"] == "2024.6.0"
    assert devices["b+ov2024/OV:CPU"]["driver"] != devices["b/OV:CPU"]["driver"]


def test_a_named_device_answers_with_wide_integers_intact(client):
    upload(client, "add", adder(WIDE))
    for asked, answers in [("b/CPU", "b/CPU"), ("A/gpu", "a/GPU.0"), ("b/REF@f16", "b/REF@f16")]:
        reply = infer(client, "add", tensor([2]), device=asked)
        assert (data_of(reply), ok(reply)["parameters"]["device"]) == ([WIDE + 2], answers)


def test_what_is_not_there_is_named(client):
    upload(client, "add", adder())
    for device, cause in [
        ("z/CPU", "there is no node 'z'; the nodes are a, b"),
        ("b+z/CPU", "no environment 'z'"),
        ("b/REF.7", "there is no device REF.7"),
        ("b/NPU", "there is no device NPU"),
        ("GPU.7", "no node has a device GPU.7"),
    ]:
        assert cause in refusal(infer(client, "add", tensor([2]), device=device))


def test_a_diff_across_nodes_catches_the_one_at_fault_and_triage_finds_the_layer(client):
    upload(client, "net", network(4))
    verdict, results = diff(client, "net", "a/PLANTED", "b/PLANTED")
    assert (verdict, matches(results["a/PLANTED"]), matches(results["b/PLANTED"])) == ("mismatch", True, False)

    job = ended(client, ok(client.post("/v2/models/net/triage", json={"devices": ["b/PLANTED"]}), 202))
    assert (job["result"]["device"], job["result"]["layers"]) == ("b/PLANTED", ["bias2"])
    with zipfile.ZipFile(io.BytesIO(client.get(f"/v2/jobs/{job['id']}/repro.zip").content)) as bundle:
        assert json.loads(bundle.read("repro.json"))["device"] == "PLANTED"


def test_a_remote_crash_keeps_its_signal(client):
    x = parameter("x", DType.f32, (3,))
    upload(client, "abs", model([x], layer("Abs", x)))
    _, results = diff(client, "abs", "b/PLANTED", "a/PLANTED")
    assert (results["b/PLANTED"]["status"], results["b/PLANTED"]["signal"]) == ("crashed", "SIGFPE")
    assert matches(results["a/PLANTED"])


def test_two_openvino_releases_are_two_devices(client):
    x, y = (parameter(name, DType.i32, (2,)) for name in "xy")
    upload(client, "equal", model([x, y], layer("Equal", x, y)))
    inputs = [tensor([2**24 + 1, 7], "INT32"), tensor([2**24, 7], "INT32", name="y")]
    _, results = diff(client, "equal", "b/OV:CPU", "b+ov2024/OV:CPU", inputs=inputs)
    assert matches(results["b/OV:CPU"])
    assert [comparison["match"] for comparison in results["b+ov2024/OV:CPU"]["comparisons"]] == [False]


def test_weights_travel_once_to_a_node_that_needs_them(cluster, client):
    x, table = parameter("x", DType.i64, (1,)), np.arange(5_000_000) * 3  # more than one chunk
    graph = model([x], layer("Gather", constant("table", table, DType.i64), x, constant("axis", 0)))
    digest = hashlib.sha256(files_of(graph)["bin"]).hexdigest()
    seen = set()
    for name in ("table", "same-table"):
        upload(client, name, graph)
        assert data_of(infer(client, name, tensor([4_999_999]), device="b/REF")) == [14_999_997]
        assert diff(client, name, "b/REF")[0] == "match"
        seen.add((cluster.b.cache / "models").stat().st_mtime_ns)  # any transfer adds and removes an entry
    assert len(seen) == 1
    assert (cluster.b.cache / "models" / digest).exists()
    assert not (cluster.a.cache / "models" / digest).exists()


def test_a_bare_id_spreads_calls_but_not_a_sequence(client):
    upload(client, "add", adder())
    assert {ok(infer(client, "add", tensor([1])))["parameters"]["device"] for _ in range(40)} == {"a/REF", "b/REF"}
    replies = [infer(client, "running-sum", tensor([1]), sequence_id=7, sequence_start=not n) for n in range(30)]
    assert [data_of(reply) for reply in replies] == [[n + 1] for n in range(30)]
    assert "not open" in refusal(infer(client, "running-sum", tensor([1]), sequence_id=8))


def test_a_call_on_a_node_stops_when_its_client_leaves(client):
    upload(client, "count", counter(), nireq=1)
    assert data_of(infer(client, "count", tensor([3]), device="b/REF")) == [3]
    endless = {"inputs": [tensor([-1])], "parameters": {"device": "b/REF"}}
    with pytest.raises(httpx.ReadTimeout):
        client.post("/v2/models/count/infer", json=endless, timeout=1)
    assert data_of(infer(client, "count", tensor([5]), device="b/REF")) == [5]


def test_a_node_joins_and_is_killed_under_load(cluster, client):
    upload(client, "add", adder(WIDE))
    numbers, answered_by, stop = itertools.count(), [], threading.Event()

    def load():
        while not stop.is_set():
            reply = infer(client, "add", tensor([n := next(numbers)]))
            assert data_of(reply) == [WIDE + n]
            answered_by.append(ok(reply)["parameters"]["device"])

    with RayNode("c", cluster.folder, "--join", cluster.address) as node, ThreadPoolExecutor(6) as threads:
        until(lambda: "c/REF" in listed(client))
        opening = {"device": "c/REF", "sequence_id": 1}
        ok(infer(client, "running-sum", tensor([1]), **opening, sequence_start=True))
        callers = [threads.submit(load) for _ in range(6)]
        try:
            until(lambda: answered_by.count("c/REF") > 30 or any(caller.done() for caller in callers))
            node.kill()
            before = len(answered_by)
            until(lambda: len(answered_by) > before + 200 or any(caller.done() for caller in callers))
        finally:
            stop.set()
        for caller in callers:
            caller.result()

    assert "node 'c' was lost" in refusal(infer(client, "running-sum", tensor([1]), **opening), 503)
    verdict, results = diff(client, "add", "c/REF", "b/REF")
    assert (verdict, results["c/REF"]["status"], matches(results["b/REF"])) == ("error", "failed", True)
    assert "node 'c' was lost" in results["c/REF"]["error"]
    job = ended(client, ok(client.post("/v2/models/add/triage", json={"devices": ["c/REF"]}), 202))
    assert (job["state"], "node 'c' was lost" in job["error"]) == ("failed", True)
    until(lambda: ok(client.get("/v2/devices"))["unavailable"].get("c") == "the node was lost")
    assert "c/REF" not in listed(client)


def test_every_socket_is_on_loopback_and_the_dashboard_is_not_run(cluster, server):
    processes = [*cluster.a.processes(), *cluster.b.processes(), psutil.Process(server.process.pid)]
    pids = {process.pid for process in processes}
    sockets = [found for found in psutil.net_connections() if found.pid in pids]
    hosts = {end.ip.removeprefix("::ffff:") for found in sockets for end in (found.laddr, found.raddr) if end}
    assert hosts == {"127.0.0.1"}
    programs = " ".join(" ".join(process.as_dict(["cmdline"], ())["cmdline"]) for process in processes)
    assert "gcs_server" in programs
    assert "dashboard/dashboard.py" not in programs
