"""Streams on a GPU: each has its own queue, and its own arguments for a shared command list."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import find_gpus, open_altered
from hand_kernels import OUT, SIZE, A, counters

from twinfer.kernels.backend import Launch
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.rewrite import load

pytestmark = pytest.mark.skipif(not find_gpus(), reason="no GPU")


@pytest.fixture(scope="module")
def backend():
    return open_altered(find_gpus()[0], emulated=False)  # with the pools that a card gets


@pytest.fixture(scope="module")
def quadruple(backend):
    (i,) = counters(SIZE)
    double = backend.schedule(Kernel((i,), (Store(OUT, i, load(A, i) * 2.0),)))
    commands = backend.prepare([Launch(double, (1, 0), (0,)), Launch(double, (2, 1), (0,))])

    def call(x, stream):
        memories = [backend.upload(x.view("u1"), stream), *(backend.allocate(x.nbytes, stream) for _ in range(2))]
        commands.run(memories, (len(x),), stream)
        return backend.download(memories[2], x.nbytes, stream).view("f4")

    return call


@pytest.mark.parametrize("shares_a_stream", [False, True])
def test_threads_run_one_command_list_at_once(backend, quadruple, shares_a_stream):
    def call_often(size):
        stream = None if shares_a_stream else backend.open_stream()
        for n in range(40):
            x = np.arange(size + n % 3, dtype=np.float32) + n
            np.testing.assert_array_equal(quadruple(x, stream), x * 4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call_often, [5, 300, 20_000, 20_000]))


def hold(backend, stream):
    """Stop a stream's work, and return the function that lets it go on."""
    if backend.hardware.language != "opencl":
        pytest.skip("the gate is one of OpenCL's events")
    import pyopencl as cl

    gate = cl.UserEvent(stream.queue.context)
    cl.enqueue_barrier(stream.queue, [gate])
    return lambda: gate.set_status(cl.command_execution_status.COMPLETE)


def test_a_held_stream_holds_up_no_other(backend, quadruple):
    x = np.arange(20_000, dtype=np.float32)
    release = hold(backend, backend.default_stream)
    with ThreadPoolExecutor(2) as pool:
        held = pool.submit(quadruple, x, None)
        try:
            for stream in (backend.open_stream(), backend.loading_stream):
                np.testing.assert_array_equal(pool.submit(quadruple, x + 1, stream).result(120), (x + 1) * 4)
            assert not held.done()
        finally:
            release()
        np.testing.assert_array_equal(held.result(), x * 4)


def test_many_small_uploads_behind_other_work_leave_other_threads_running(backend):
    stream = backend.open_stream()
    threading.Timer(0.2, hold(backend, stream)).start()
    memories = [backend.upload(np.uint8([n]), stream) for n in range(100)]
    assert [backend.download(memory, 1, stream).item() for memory in memories] == list(range(100))


@pytest.mark.parametrize("size", [70_000, (9 << 20) + 5])
def test_large_inputs_may_change_as_soon_as_they_are_uploaded(backend, size):
    x = np.arange(size, dtype=np.int32)
    memories = []
    for _ in range(3):
        memories.append(backend.upload(x.view("u1")))
        x += 1
    for n, memory in enumerate(memories):
        assert (backend.download(memory, x.nbytes).view("i4") == x - 3 + n).all()


def test_a_command_list_does_not_keep_a_stream(backend, quadruple):
    stream = backend.open_stream()
    quadruple(np.ones(3, np.float32), stream)
    reference = weakref.ref(stream)
    del stream
    gc.collect()
    assert reference() is None


def test_an_emulated_device_stops_between_kernels():
    backend = open_altered(find_gpus()[0], emulated=True)
    (i,) = counters(SIZE)
    double = backend.schedule(Kernel((i,), (Store(OUT, i, load(A, i) * 2.0),)))
    commands = backend.prepare([Launch(double, (1, 0), (0,)), Launch(double, (2, 1), (0,))])
    memories = [backend.upload(np.float32([1]).view("u1")) for _ in range(3)]
    with pytest.raises(StopIteration):
        commands.run(memories, (1,), stop=iter([None]).__next__)
    assert [backend.download(memory, 4).view("f4").item() for memory in memories] == [1, 2, 1]
