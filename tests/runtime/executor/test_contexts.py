"""A compiled model is shared, and each execution context has its own scratch, state and cancellation."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from building import layer, model
from planting import stored
from running import assert_agree, device, run
from server_process import until

import twinfer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.deadline import Deadline
from twinfer.runtime.devices import fair_semaphore
from twinfer.runtime.devices.base import Executable, Outcome
from twinfer.runtime.devices.fair_semaphore import FairSemaphore
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError
from twinfer.runtime.graph import Extent
from twinfer.runtime.ops.detection import boxes
from twinfer.runtime.ops.elementwise.unary import Tanh

COMPILED = pytest.mark.parametrize("name", ["CPU", "GPU"])
rng = np.random.default_rng(0)


def perceptron():
    x = y = parameter("x", DType.f32, (Extent(), 64))
    for _ in range(3):
        y = layer("Tanh", layer("MatMul", y, constant("w", rng.standard_normal((64, 64)) / 8, DType.f32)))
    return model([x], y)


def rows(count):
    return [rng.standard_normal((count, 64)).astype(np.float32)]


@COMPILED
def test_contexts_run_side_by_side_from_a_cold_start(name):
    graph, calls = perceptron(), [rows(count) for count in (300, 7, 300, 129)]
    executable, start = device(name).compile(graph), threading.Barrier(len(calls))

    def call_often(inputs):
        context = executable.open_context()
        start.wait()
        return [context.run(inputs).outputs for _ in range(25)]

    with ThreadPoolExecutor(len(calls)) as pool:
        for inputs, results in zip(calls, pool.map(call_often, calls), strict=True):
            expected = run("REF", graph, inputs).outputs
            for outputs in results:
                assert_agree(graph, outputs, expected, 1e-4)


@COMPILED
def test_a_second_context_compiles_nothing_and_copies_no_weights(name, monkeypatch):
    executable, inputs, backend = device(name).compile(perceptron()), rows(2), device(name).backend
    first = executable.run(inputs).outputs[0]
    sizes, allocate, upload, builds = [], backend.allocate, backend.upload, backend.builds
    monkeypatch.setattr(backend, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest))
    monkeypatch.setattr(backend, "upload", lambda data, *rest: sizes.append(data.nbytes) or upload(data, *rest))
    np.testing.assert_array_equal(executable.open_context().run(inputs).outputs[0], first)
    assert (max(sizes), backend.builds) == (inputs[0].nbytes, builds)


@pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])
def test_cancelling_one_call_leaves_the_others_alone(name):
    executable, inputs = device(name).compile(perceptron()), rows(2)
    with pytest.raises(DeadlineError, match="given up"):
        executable.open_context().run(inputs, deadline=Deadline(math.inf, lambda: True))
    assert executable.run(inputs, deadline=Deadline(math.inf, lambda: False)).outputs[0].shape == (2, 64)


@pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])
def test_the_library_runs_calls_from_threads_at_the_same_time(name, tmp_path, monkeypatch):
    graph, calls = perceptron(), [rows(3), rows(40)]
    stored(graph, tmp_path)
    expected = [run("REF", graph, inputs).outputs for inputs in calls]
    both_inside, kind = threading.Barrier(2, timeout=120), type(device(name).compile(graph))
    run_alone = kind.run
    monkeypatch.setattr(kind, "run", lambda *args: (both_inside.wait(), run_alone(*args))[1])
    loaded = twinfer.load(tmp_path / "model.xml", name)
    with ThreadPoolExecutor(2) as pool:
        for outputs, wanted in zip(pool.map(lambda inputs: loaded({"x": inputs[0]}), calls), expected, strict=True):
            assert_agree(graph, [outputs["y0"]], wanted, 1e-4)


def test_a_thread_that_calls_in_a_loop_waits_behind_those_who_came_first(monkeypatch):
    monkeypatch.setattr(fair_semaphore, "_SLICE_SECONDS", 0)
    semaphore, served = FairSemaphore(1), []

    def take_turn(caller):
        with semaphore:
            served.append(caller)

    with ThreadPoolExecutor(3) as pool:
        with semaphore:
            for caller in range(3):
                pool.submit(take_turn, caller)
                until(lambda caller=caller: len(semaphore._waiting) > caller)
        take_turn("again")
    assert served == [0, 1, 2, "again"]


def test_an_interrupted_wait_for_a_stream_takes_no_turn_away(monkeypatch):
    semaphore = FairSemaphore(1)
    monkeypatch.setattr(threading.Condition, "wait", Mock(side_effect=KeyboardInterrupt))
    with semaphore, pytest.raises(KeyboardInterrupt), semaphore:
        pass
    with semaphore:
        assert threading.Condition.wait.call_count == 1


def test_a_device_without_contexts_takes_one_call_at_a_time(tmp_path, monkeypatch):
    busy = threading.Lock()

    class Lone(Executable):
        def run(self, inputs, state=None, deadline=None):
            was_free = busy.acquire(blocking=False)
            time.sleep(0.001)
            if was_free:
                busy.release()
            return Outcome([was_free])

    stored(perceptron(), tmp_path)
    monkeypatch.setattr(type(device("REF")), "compile", lambda *_: Lone())
    loaded, (x,) = twinfer.load(tmp_path / "model.xml", "REF"), rows(1)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: loaded({"x": x})["y0"], range(40)))


@COMPILED
def test_a_sequence_can_move_between_contexts(name):
    x = parameter("x", DType.f32, (2,))
    total = layer("Add", layer("ReadValue", x, variable_id="total"), x)
    last = layer("ReadValue", x, variable_id="last")  # this one stays on the host until the next call reads it
    sinks = layer("Assign", total, variable_id="total").node, layer("Assign", x, variable_id="last").node
    executable, state = device(name).compile(replace(model([x], layer("Subtract", total, last)), sinks=sinks)), {}
    steps = [executable.open_context().run([np.float32([n, -n])], state).outputs[0][0] for n in (1, 2, 4, 8)]
    assert steps == [1, 3, 6, 12]


def cancel_when(condition):
    return Deadline(math.inf, condition)


@pytest.mark.parametrize("name", ["REF", "CPU"])
def test_a_host_op_stops_in_the_middle_when_its_caller_leaves(name, monkeypatch):
    corners, scores = parameter("boxes", DType.f32, (1, 50, 4)), parameter("scores", DType.f32, (1, 1, 50))
    graph = model([corners, scores], layer("MulticlassNms", corners, scores, iou_threshold=0.5))
    apart = np.float32([[[0, 2 * n, 1, 2 * n + 1] for n in range(50)]]), np.ones((1, 1, 50), np.float32)
    rounds, exceeds = [], boxes.exceeds
    monkeypatch.setattr(boxes, "exceeds", lambda *args: rounds.append(1) or exceeds(*args))
    with pytest.raises(DeadlineError):
        device(name).compile(graph).run(apart, deadline=cancel_when(lambda: len(rounds) >= 3))
    assert len(rounds) == 3


def test_a_compile_stops_in_the_middle_and_spoils_nothing(monkeypatch):
    graph, inputs, lowered, lower = perceptron(), rows(2), [], Tanh.lower
    monkeypatch.setattr(Tanh, "lower", lambda *args: lowered.append(1) or lower(*args))
    executable = device("CPU").compile(graph)
    with pytest.raises(DeadlineError):
        executable.run(inputs, deadline=cancel_when(lambda: lowered))
    assert len(lowered) == 1
    assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs, 1e-4)
