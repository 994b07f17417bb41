import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
from asking import ask_on_loop
from building import layer, model
from planting import network, stored
from serving import until

from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError, DeviceError, InputError
from twinfer.runtime.graph import Extent
from twinfer.runtime.workers import (
    Call,
    CrashError,
    DisposableWorkers,
    LocalTransport,
    ProcessTransport,
    Request,
    SequenceStep,
    ServingWorkers,
    Worker,
    list_devices,
)
from twinfer.service.examples import running_sum

X = [np.ones((6, 16), np.float32)]
REF = DeviceId.parse("REF")


@pytest.fixture(scope="module")
def workers():
    with ServingWorkers() as workers:
        yield workers


def run_together(workers, files, *inputs):
    deadline = time.monotonic() + 120
    calls = [Call(arrays, deadline) for arrays in inputs]
    return asyncio.run(ask_on_loop(workers, Request("run", deadline, REF, files, calls=calls)))


@pytest.mark.parametrize("dtype", [DType.u64, DType.bf16, DType.string])
@pytest.mark.parametrize("size", [0, 3, 50_000])
def test_tensors_cross_intact(workers, tmp_path, dtype, size):
    x = parameter("x", dtype, (Extent(),))
    numbers = np.arange(size, dtype=np.uint64) + 2**63
    sent = np.array([b"%d\0" % n for n in numbers], object) if dtype is DType.string else dtype.cast(numbers)
    files = stored(model([x], x), tmp_path)
    for run in (workers.run("ref", files, [sent]), *run_together(workers, files, [sent], [sent])):
        (got,) = run.outputs
        assert (got.dtype, got.tolist(), got.flags.writeable) == (sent.dtype, sent.tolist(), True)


@pytest.mark.parametrize("sent", [np.array(True), np.eye(3, 2, 1, np.float16).T, np.arange(6, dtype=np.uint64)[::2]])
def test_scalars_and_views_cross_intact(workers, tmp_path, sent):
    x = parameter("x", DType.of(sent), sent.shape)
    (run,) = run_together(workers, stored(model([x], x), tmp_path), [sent])
    np.testing.assert_array_equal(run.outputs[0], sent, strict=True)


def test_threads_get_their_own_answers(workers, tmp_path):
    x = parameter("x", DType.i64, (9000,))
    files = stored(model([x], layer("Add", x, 1)), tmp_path)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda n: set(workers.run("REF", files, [np.full(9000, n)]).outputs[0]), range(40))
    assert list(answers) == [{n + 1} for n in range(40)]


def test_a_bad_input_stays_an_input_error(workers, tmp_path):
    x = parameter("x", DType.f32, (Extent(),))
    files = stored(model([x], layer("Reshape", x, [2, 2], special_zero=False, name="square")), tmp_path)
    with pytest.raises(InputError, match="square"):
        workers.run("REF", files, [np.ones(3, np.float32)])
    assert workers.by_device["REF"].deaths == 0


def test_sequences_are_apart_until_they_end_or_the_model_is_unloaded(workers, tmp_path):
    files = stored(running_sum(), tmp_path)

    def add(amount, *step):
        return workers.run("REF", files, [np.array([amount])], sequence=SequenceStep(*step)).outputs[0].item()

    assert [add(1, "a", True), add(10, "b", True), add(2, "a", False, True), add(20, "b")] == [1, 10, 3, 30]
    with pytest.raises(InputError, match="'a' is not open"):
        add(1, "a")
    workers.unload(files)
    with pytest.raises(InputError, match="'b' is not open"):
        add(1, "b")


def test_a_crash_and_a_hang_are_reported_and_survived(plant, tmp_path):
    files, steps = stored(network(1), tmp_path), []
    with ServingWorkers(partial(ProcessTransport, grace=0.1)) as workers:
        plant(("tanh0", "crash"))
        with pytest.raises(CrashError, match="SIGFPE") as crash:
            workers.run("planted", files, X, progress=lambda *step: steps.append(step))
        assert (crash.value.signal, steps) == ("SIGFPE", [("planting", 1, 1)])
        plant(("tanh0", "hang"))
        workers.by_device["PLANTED"].load(DeviceId.parse("planted"), files)
        with pytest.raises(DeadlineError, match="killed"):
            workers.run("planted", files, X, timeout=0.5)
        plant()
        assert workers.run("planted", files, X).device == "PLANTED"
        last = workers.by_device["PLANTED"].pid
    assert not psutil.pid_exists(last)


def test_a_hung_worker_dies_with_its_parent(plant, tmp_path):
    plant(("tanh0", "hang"))
    script = """
import sys, numpy
from twinfer.runtime.workers import ModelFiles, ServingWorkers
inputs = [numpy.ones((6, 16), "f")]
ServingWorkers().run("PLANTED", ModelFiles(sys.argv[1]), inputs, progress=lambda *_: print(flush=True))
"""
    command = [sys.executable, "-P", "-c", script, stored(network(1), tmp_path).xml]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        until(lambda: child.status() == psutil.STATUS_SLEEPING)
        os.kill(parent.pid, signal.SIGKILL)
    with contextlib.suppress(psutil.NoSuchProcess):
        until(lambda: child.status() == psutil.STATUS_ZOMBIE, patience=30)


def test_restarts_back_off(monkeypatch):
    class Dying(LocalTransport):
        def submit(self, request):
            self.kill()
            raise CrashError("gone")

    pauses, worker = [], Worker(Dying, longest_pause=0.4)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    monkeypatch.setattr("time.sleep", pauses.append)
    for _ in range(6):
        with pytest.raises(CrashError):
            worker.describe(REF)
    assert pauses == [0, 0, 0.1, 0.2, 0.4, 0.4]


def test_a_disposable_worker_is_reused_only_while_healthy():
    with DisposableWorkers(LocalTransport) as pool:
        with pool.lease(REF) as first, pool.lease(REF) as second:
            assert first is not second
        with pytest.raises(KeyError), pool.lease(REF) as again:
            raise KeyError
        with pool.lease(REF) as fresh:
            assert again is second is not fresh
    with pytest.raises(DeviceError, match="stopped"):
        fresh.describe(REF)


def test_device_ids():
    assert DeviceId.parse("gpu.0@F16") == DeviceId.parse("GPU@f16") != DeviceId.parse("GPU")
    assert str(DeviceId.parse("ov:gpu.1@default")) == "OV:GPU.1@default"
    for text, words in [("TPU", "unknown device"), ("", "unknown device"), ("CPU@default", "f16, bf16")]:
        with pytest.raises(InputError, match=words):
            DeviceId.parse(text)
    with ServingWorkers(LocalTransport) as workers, pytest.raises(InputError, match=r"no device REF\.3"):
        workers.run("REF.3", None, [])
    assert not workers.by_device


def test_without_opencl_the_listing_says_what_to_install(plant, monkeypatch):
    monkeypatch.setenv("TWINFER_GPU_DRIVER", "opencl")
    monkeypatch.setattr("twinfer.kernels.gpu.opencl.discovery.list_devices", list)
    monkeypatch.setattr(catalog, "devices_of", catalog.devices_of.__wrapped__)
    monkeypatch.setattr(catalog, "families", lambda: ["GPU", "PLANTED"])
    listing = list_devices(LocalTransport)
    assert [device.id for device in listing.devices] == ["PLANTED"]
    assert "install" in listing.unavailable["GPU"].lower()


@pytest.mark.parametrize("device", ["REF", "CPU"])
def test_a_sequence_keeps_its_own_copy_of_a_lent_input(workers, tmp_path, device):
    x = parameter("x", DType.i64, (9000,))
    variable = {"variable_id": "v", "variable_type": DType.i64, "variable_shape": (9000,)}
    before = layer("ReadValue", x, **variable)
    graph = replace(model([x], before), sinks=(layer("Assign", x, variable_id="v").node,))
    files = stored(graph, tmp_path)
    for n in range(3):
        run = workers.run(device, files, [np.full(9000, n + 1)], sequence=SequenceStep(1, start=n == 0))
        assert set(run.outputs[0]) == {max(n, 1)}
