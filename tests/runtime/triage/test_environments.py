"""The OpenVINO of another environment. This interpreter stands in for the other, which may not import twinfer."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
from building import layer, model
from planting import network, repro_command, stored
from serving import infer, local_server, ok, refusal, tensor

import twinfer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices import catalog, environments, openvino_bridge
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.diff import DiffRequest
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import CrashError
from twinfer.runtime.triage import triage
from twinfer.runtime.workers import DisposableWorkers, LocalTransport
from twinfer.service.cli import main

OTHER = "+other/OV:CPU"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def other(monkeypatch):
    monkeypatch.setenv(environments.VARIABLE, f"other={sys.executable}")


def bridges():
    children = psutil.Process().children()
    return [child for child in children if child.status() != "zombie" and openvino_bridge.__file__ in child.cmdline()]


def running_sum():
    x = parameter("x", DType.f32, (1,))
    total = layer("Add", layer("ReadValue", constant("zero", [0], DType.f32), variable_id="sum"), x)
    return replace(model([x], total), sinks=(layer("Assign", total, variable_id="sum").node,))


def test_ids_and_lists_of_environments():
    device = DeviceId.parse("+Old-1/ov:cpu@BF16")
    assert (str(device), device.node, str(device.local)) == ("+old-1/OV:CPU@bf16", "", "OV:CPU@bf16")
    assert DeviceId.parse("rack+old/OV:CPU").node == "rack"
    assert environments.parse(["a=/x,y/python, B=/z", "c=~/p"]) == {"a": "/x,y/python", "b": "/z", "c": "~/p"}


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: DeviceId.parse("+other/CPU"), "only OV: devices"),
        (lambda: catalog.find(DeviceId.parse("+absent/OV:CPU")), "no environment 'absent'; the environments are other"),
        (lambda: catalog.find(DeviceId.parse("+other/OV:TPU")), r"here are \+other/OV:CPU"),
        (lambda: twinfer.add_environment("a/b", sys.executable), "cannot name an environment"),
        (lambda: twinfer.add_environment("old", "/no/python"), "not a Python interpreter"),
        (lambda: environments.parse(["/bin/python"]), "NAME=PYTHON"),
        (lambda: environments.parse(["a=x", "a=y"]), "given twice"),
    ],
)
def test_refusals_name_their_cause(attempt, words):
    with pytest.raises(twinfer.InputError, match=words):
        attempt()


def test_an_environment_without_openvino_says_so_whatever_our_own_path_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    twinfer.add_environment("bare", script(tmp_path / "python", f'exec {sys.executable} -S "$@"'))
    with pytest.raises(twinfer.InputError, match=r"'bare' cannot load openvino.*No module named 'openvino'"):
        catalog.find(DeviceId.parse("+bare/OV:CPU"))


def test_it_is_listed_with_its_own_versions():
    (info,) = (device.info for device in catalog.devices_of("+other/OV") if device.info.id == OTHER)
    assert catalog.list_environment_families() == ["+other/OV"]
    assert info.driver == catalog.find(DeviceId.parse("OV:CPU")).info.driver == f"OpenVINO {info.details['OpenVINO']}"
    assert info.details["NumPy"] == np.__version__


def test_every_kind_of_tensor_crosses_intact():
    types = [DType.f32, DType.bf16, DType.f8e4m3, DType.i4, DType.u8, DType.boolean]
    arrays = [dtype.cast(np.arange(6).reshape(2, 3)) for dtype in types]
    arrays += [np.array([b"a", "é".encode()], object), np.zeros((0, 2), np.float32), np.array(3, np.int32)]
    inputs = [parameter(f"x{n}", DType.of(array), array.shape) for n, array in enumerate(arrays)]
    outputs = catalog.find(DeviceId.parse(OTHER)).compile(model(inputs, *inputs)).run(arrays).outputs
    assert [(y.dtype, y.shape, y.tolist()) for y in outputs] == [(x.dtype, x.shape, x.tolist()) for x in arrays]


def test_options_and_the_precision_really_used(tmp_path):
    xml = stored(network(2), tmp_path).xml
    options = {"INFERENCE_PRECISION_HINT": "bf16"}
    report = twinfer.diff(xml, devices=[OTHER, "OV:CPU"], options={OTHER: options, "OV:CPU": options})
    there, here = (result for result in report.results if result.device != "REF")
    assert (there.precision, there.options) == (here.precision, options)
    assert np.array_equal(there.outputs["y0"], here.outputs["y0"])
    (refused, *_) = (r for r in twinfer.diff(xml, devices=[OTHER], options={OTHER: {"NO": 1}}).results if r.error)
    assert "refuses the options" in refused.error


def test_a_model_that_it_cannot_take_is_unsupported_in_its_words():
    x = parameter("x", DType.f32, None)
    with pytest.raises(twinfer.UnsupportedError, match=r"(?s)does not compile the model: Exception from.*dynamic rank"):
        catalog.find(DeviceId.parse(OTHER)).compile(model([x], layer("Tanh", x)))


def test_triage_ends_at_a_layer_that_is_right_in_the_other_release(plant, tmp_path):
    plant(("tanh1", "zeros"))
    request = DiffRequest(devices=["PLANTED"], baseline=OTHER)
    with DisposableWorkers(LocalTransport) as workers:
        (fault,) = triage(network(3), request, workers, tmp_path / "repro").faults
    driver = catalog.find(DeviceId.parse(OTHER)).info.driver
    assert (fault.layers, fault.baseline.outcome, fault.baseline.driver) == (["tanh1"], "right", driver)
    both = f"It is right on {OTHER} ({driver}), and fails on PLANTED (none)."
    assert both in (tmp_path / "repro/report.md").read_text()
    shown = subprocess.run(repro_command(tmp_path / "repro"), capture_output=True, text=True)
    assert (shown.returncode, both in shown.stderr) == (1, True)


def test_a_command_takes_the_flag_and_its_workers_find_the_environment(tmp_path, capsys):
    xml = stored(running_sum(), tmp_path).xml
    with pytest.raises(SystemExit) as ending:
        main(["run", xml, "-d", "+flagged/ov:cpu", "--environment", f"flagged={sys.executable}"])
    assert (ending.value.code, "computed by +flagged/OV:CPU" in capsys.readouterr().out) == (0, True)


def test_state_is_kept_and_a_death_is_an_error_that_the_next_call_outlives(tmp_path):
    loaded = twinfer.load(stored(running_sum(), tmp_path).xml, OTHER)
    first, second = {}, {}
    assert [loaded({"x": [2]}, state)["y0"][0] for state in (first, first, second, None, first)] == [2, 4, 2, 2, 6]
    del second
    gc.collect()
    children = bridges()
    for child in children:
        child.suspend()
    threading.Timer(0.3, lambda: [(child.send_signal(signal.SIGFPE), child.resume()) for child in children]).start()
    with pytest.raises(CrashError, match="environment 'other' died of SIGFPE") as crash:
        loaded({"x": [2]})
    assert crash.value.signal == "SIGFPE"
    assert loaded({"x": [5]})["y0"][0] == 5
    with pytest.raises(twinfer.DeviceError, match="its state is lost"):
        loaded({"x": [2]}, first)


def test_a_server_ends_a_sequence_whose_state_died_with_the_other_process(tmp_path):
    (folder := tmp_path / "sum/1").mkdir(parents=True)
    stored(running_sum(), folder)
    with local_server(tmp_path) as client:
        step = partial(infer, client, "sum", tensor([2], "FP32"), device=OTHER, sequence_id=1)
        ok(step(sequence_start=True))
        assert ok(step())["outputs"][0]["data"] == [4]
        for child in bridges():
            child.kill()
            while child.status() != "zombie":
                time.sleep(0.01)
        # The death is found before the step or during it, as the process's last threads happen to end.
        assert re.fullmatch("the process of environment 'other' .*died.*; sequence 1 has ended", refusal(step(), 500))
        assert ok(step(sequence_start=True))["outputs"][0]["data"] == [2]
