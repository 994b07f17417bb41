"""Warm calls, which the event loop sends to a real worker by itself, when something goes wrong on the way."""

import errno
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import psutil
import pytest
from server_process import Server, until
from serving import ANY, adder, counter, data_of, echo, infer, local_server, refusal, tensor, upload

from twinfer.runtime.dtypes import DType
from twinfer.runtime.workers import ProcessTransport

ENDLESS = tensor([-1])


def warmed(client):
    upload(client, "m", counter())
    assert data_of(infer(client, "m", tensor([3]))) == [3]


def wait_for_work(worker):
    idle = sum(worker.cpu_times()[:2])
    until(lambda: sum(worker.cpu_times()[:2]) > idle + 0.2)


@pytest.mark.parametrize("device", ["REF", "CPU"])
def test_a_running_call_stops_when_its_client_leaves(models, device):
    with Server(models, "--device", device) as server:
        warmed(server.client)
        (worker,) = server.workers()
        with pytest.raises(httpx.ReadTimeout):
            server.client.post("/v2/models/m/infer", json={"inputs": [ENDLESS]}, timeout=0.3)
        assert data_of(infer(server.client, "m", tensor([5]))) == [5]
        assert server.workers() == [worker]


def test_a_call_outlives_a_kill_of_its_worker_but_not_the_drain(models):
    with Server(models, "--device", "REF", "--drain-timeout", "1") as server, ThreadPoolExecutor() as pool:
        warmed(server.client)
        (first,) = server.workers()
        call = pool.submit(infer, server.client, "m", ENDLESS)
        wait_for_work(first)
        first.kill()
        (second,) = until(lambda: [worker for worker in server.workers() if worker != first])
        wait_for_work(second)
        assert not call.done()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert "--drain-timeout" in refusal(call.result(), 503)
        assert not psutil.pid_exists(second.pid)


def test_a_hung_worker_is_replaced_and_does_not_hold_up_the_end(models):
    ones = tensor([1])
    with local_server(models, partial(ProcessTransport, 0.1)) as client:
        upload(client, "m", adder())
        right = data_of(infer(client, "m", ones))
        worker = client.core.serving.by_device["REF"]
        psutil.Process(worker.pid).suspend()
        assert "timeout" in refusal(infer(client, "m", ones, timeout=100_000), 408)
        assert (data_of(infer(client, "m", ones)), worker.deaths) == (right, 1)
        last = worker.pid
        psutil.Process(last).suspend()
        worker._transport.grace = 600
        assert "timeout" in refusal(infer(client, "m", ones, timeout=100_000), 408)
    assert not psutil.pid_exists(last)


def test_tensors_of_every_size_cross_intact(models):
    with local_server(models, ProcessTransport) as client:
        upload(client, "m", echo(DType.u8, (ANY,)))
        for size in (1, 1, 20_001, 3 << 20, 6 << 20, 9 << 20, 20_001):
            sent = np.random.default_rng(size).bytes(size)
            reply = client.post("/v2/models/m/infer", content=sent, headers={"Inference-Header-Content-Length": "0"})
            assert reply.content[int(reply.headers["Inference-Header-Content-Length"]) :] == sent


def test_a_lack_of_descriptors_is_a_503_that_costs_no_sequence(models, monkeypatch):
    def refuse(transport):
        raise OSError(errno.EMFILE, "Too many open files")

    with local_server(models, ProcessTransport, examples=True) as client:
        assert data_of(infer(client, "running-sum", tensor([1]), sequence_id=1, sequence_start=True)) == [1]
        with monkeypatch.context() as patch:
            patch.setattr(ProcessTransport, "_take_channel", refuse)
            assert "Too many open files" in refusal(infer(client, "running-sum", tensor([1])), 503)
        assert data_of(infer(client, "running-sum", tensor([1]), sequence_id=1)) == [2]
