"""Runs on the CPU share the thread pool and the weights, give the same bits on any threads, and can be stopped."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hand_kernels import OUT, SIZE, WEIGHTS, A, B, at, counters, dot, launch, normal

from twinfer.kernels.backend import BackendError, Launch
from twinfer.kernels.container import count_usable_cores
from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.kernels.cpu.run_layout import HELD, ORDER, SEAT_SHIFT
from twinfer.kernels.cpu.thread_pool import share_threads
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import U16
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.rewrite import load


def make_gemm(compressed):
    m, n, k = counters(SIZE, 70, 2500)
    weights = normal(70, 2500)
    right = load(WEIGHTS, at(n, k))
    if compressed:
        weights = weights.astype(np.float16)
        right = formats.decode(load(Buffer(2, U16, constant=True), at(n, k)), "f16")
    return Kernel((m, n), (Store(OUT, at(m, n), dot(load(A, at(m, k)), right, k)),)), (203, 2500), weights, 203 * 70


def make_winograd(outputs):
    """With many outputs, its stages hand their results on through the workspace."""
    y, x, o, c, dy, dx = counters(SIZE, 20, outputs, 64, 3, 3)
    value = dot(load(A, ((y + dy) * 22 + x + dx) * 64 + c), load(WEIGHTS, at(o, c, dy, dx)), c, dy, dx)
    kernel = Kernel((y, x, o), (Store(OUT, at(y, x, o), value),))
    return kernel, (203, 22, 64), normal(outputs, 64, 3, 3), 201 * 20 * outputs


@pytest.mark.parametrize(
    ("make", "setting"), [(make_gemm, False), (make_gemm, True), (make_winograd, 64), (make_winograd, 260)]
)
def test_threads_run_one_command_list_at_once_and_get_the_same_bits(make, setting):
    backend = CpuBackend(threads=8)
    kernel, shape, weights, count = make(setting)
    sizes = (203 if make is make_gemm else 201,)
    inputs = [backend.upload(normal(*shape) + n) for n in range(5)]
    commands, memories = launch(
        backend, kernel, [backend.allocate(4 * count), inputs[0], backend.upload(weights)], sizes
    )

    def compute(x, stream):
        out = backend.upload(np.full(count, np.nan, np.float32))
        commands.run([out, x, *memories[2:]], sizes, stream)
        return out.bytes.tobytes()

    expected = [compute(x, backend.open_stream(1)) for x in inputs]
    assert len(set(expected)) == 5
    assert not np.isnan(np.frombuffer(expected[0], np.float32)).any()
    assert all(compute(inputs[0], backend.open_stream(threads)) == expected[0] for threads in (2, 3, 8))
    streams = [backend.open_stream(), backend.open_stream(2), backend.open_stream(), None, None]
    with ThreadPoolExecutor(5) as callers:
        results = list(callers.map(lambda x, stream: {compute(x, stream) for _ in range(3)}, inputs, streams))
    assert results == [{bits} for bits in expected]


class Counting:
    """Each of its launches adds one to every element, slowly."""

    def __init__(self, backend, launches):
        (i,) = counters(1 << 16)
        slow_one = fn.ceil(fn.sin(load(B, i)))
        compiled = backend.schedule(Kernel((i,), (Store(OUT, i, load(A, i) + slow_one),)))
        self.commands = backend.prepare([Launch(compiled, (1 - n % 2, n % 2, 2), ()) for n in range(launches)])
        self.arrays = [np.full(1 << 16, value, np.float32) for value in (0, 0, 1)]
        self.memories = [backend.upload(array) for array in self.arrays]

    def run(self, stop=None):
        self.commands.run(self.memories, (), stop=stop)
        return set(self.arrays[0].tolist())


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_run_stops_early_and_leaves_the_pool_usable(threads, error):
    def stop():
        raise error

    backend = CpuBackend(threads)
    long = Counting(backend, 20_000)
    with pytest.raises(error):
        long.run(stop)
    reached = long.arrays[0].copy()
    assert reached.max() < 20_000
    assert Counting(backend, 10).run() == {10}
    np.testing.assert_array_equal(long.arrays[0], reached)


def test_a_short_run_takes_its_share_from_a_long_one_and_gives_it_back(monkeypatch):
    backend = CpuBackend(threads=4)
    long, short = Counting(backend, 20_000), Counting(backend, 10)
    pool = backend.default_stream.pool
    seats, rebalance = [], pool._rebalance
    monkeypatch.setattr(pool, "_rebalance", lambda: (rebalance(), seats.append([run.seats for run in pool._runs])))
    started, finished = threading.Event(), threading.Event()

    def stop_once_finished():
        started.set()
        if finished.is_set():
            raise TimeoutError

    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(long.run, stop_once_finished)
        assert started.wait(60)
        try:
            assert short.run() == {10}
        finally:
            finished.set()
        assert isinstance(running.exception(), TimeoutError)
    assert seats == [[4], [2, 2], [4], []]


def test_helpers_sleep_when_no_run_comes_and_wake_for_the_next():
    def wait_until_asleep():
        deadline = time.monotonic() + 60
        while not all(h._is_asleep and h._mailbox.words[HELD] == h._mailbox.words[ORDER] for h in helpers):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        return [helper._mailbox.words[HELD] for helper in helpers]

    backend = CpuBackend(threads=3)
    counting, helpers = Counting(backend, 10), backend.default_stream.pool._helpers
    assert counting.run() == {10}
    first = wait_until_asleep()
    assert counting.run() == {20}
    second = wait_until_asleep()
    assert len({0, *first, *second}) == 5
    assert [order >> SEAT_SHIFT for order in first] == [order >> SEAT_SHIFT for order in second]


def test_pauses_and_changing_shares_lose_no_work():
    backend = CpuBackend(threads=4)
    long, short = Counting(backend, 600), Counting(backend, 4)
    pauses, shorts = [], 0
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(long.run, lambda: pauses.append(None))
        while not running.done():
            shorts += 1
            assert short.run() == {4 * shorts}
    assert running.result() == {600}
    assert pauses


@pytest.mark.parametrize(
    ("wanted", "shares"),
    [
        ([16], [16]),
        ([3], [3]),
        ([16, 16], [8, 8]),
        ([16, 2, 16], [7, 2, 7]),
        ([16] * 6, [2, 2, 3, 3, 3, 3]),
        ([16] * 15, [1] * 15),
        ([16] * 40, [1] * 40),
    ],
)
def test_sixteen_cores_are_shared_fairly(wanted, shares):
    assert share_threads(16, wanted) == shares


def test_a_stream_needs_a_thread():
    with pytest.raises(BackendError, match="at least 1"):
        CpuBackend().open_stream(0)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": 500, "cpu,cpuacct/cpu.cfs_period_us": 100}, 5),
        ("2:cpuset:/\n1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 16),
    ],
)
def test_cores_are_those_of_the_cgroup_and_the_affinity(monkeypatch, tmp_path, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        contents["proc/self/cgroup"] = membership
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert count_usable_cores(tmp_path) == cores
