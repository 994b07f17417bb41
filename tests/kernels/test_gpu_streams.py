"""Streams on a GPU: each has its own queue, and its own arguments for a shared command list."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import find_gpus, open_altered
from hand_kernels import OUT, SIZE, A, counters

from twinfer.kernels.backend import Launch
from twinfer.kernels.ir.expr import ZERO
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


@pytest.fixture(scope="module")
def spin(backend):
    """Gives a function that starts a chain of dependent steps in one work item, and returns the memory of its result.

    A user event is no stand-in for it. Behind one, NVIDIA's driver locks differently, and can hang or crash.
    """
    (step,) = counters(SIZE)
    chain = backend.schedule(Kernel((), (Store(OUT, ZERO, 2.0 / (load(OUT, ZERO) + 1.0)),), serial=(step,)))
    commands = backend.prepare([Launch(chain, (0,), (0,))])

    def start(steps, stream):
        memory = backend.upload(np.zeros(4, np.uint8), stream)
        commands.run([memory], (steps,), stream)
        return memory

    return start


@pytest.mark.parametrize("uploads", [[], [1 << 20], [1] * 100], ids=["download", "large upload", "small uploads"])
def test_a_stream_that_waits_for_its_kernel_holds_up_no_other(backend, quadruple, spin, uploads):
    if backend.hardware.compute_units < 2:
        pytest.skip("the device runs one kernel at a time")
    slow, quick, x = backend.open_stream(), backend.open_stream(), np.arange(20_000, dtype=np.float32)
    weights = []

    def call_slow(steps):
        started = time.perf_counter()
        result = spin(steps, slow)
        memories = [backend.upload(np.full(size, n, np.uint8), slow) for n, size in enumerate(uploads)]
        assert [backend.download(memory, 1, slow).item() for memory in memories] == list(range(len(uploads)))
        assert backend.download(result, 4, slow).view("f4").item() == pytest.approx(1)
        return time.perf_counter() - started

    def call_quick():
        started = time.perf_counter()
        weights.append(backend.upload(np.zeros(4, np.uint8), backend.loading_stream))
        np.testing.assert_array_equal(quadruple(x, quick), x * 4)
        time.sleep(0.01)
        return time.perf_counter() - started

    # A driver may wait for the whole card when it builds or frees something, so both are done beforehand.
    call_slow(100), call_quick(), gc.collect()
    with ThreadPoolExecutor(1) as pool:
        for steps in (1 << n for n in range(22, 40)):
            call = pool.submit(call_slow, steps)
            waits = [call_quick(), *(call_quick() for _ in iter(call.done, True))]
            if call.result() > 1 and max(waits) < call.result() / 2:
                break
            assert call.result() < 4, f"a short call took {max(waits):.1f} s"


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
