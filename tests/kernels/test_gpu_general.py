"""The GPU back end's general schedule, memory and builds, on hand-made kernels."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from gpus import find_gpus, open_altered
from hand_kernels import OUT, SIZE, A, assert_close, at, computed, counters, launch, mapped, normal, reduced, run

from twinfer.kernels import cache
from twinfer.kernels.backend import BackendError, Launch
from twinfer.kernels.gpu.backend import GpuBackend
from twinfer.kernels.gpu.opencl import pocl
from twinfer.kernels.gpu.opencl.discovery import explain_absence, find_devices
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.arithmetic import apply
from twinfer.kernels.ir.expr import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    TRUE,
    U8,
    U16,
    U64,
    const,
    node,
    symbol,
    var,
)
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load

DEVICES = find_gpus()
pytestmark = pytest.mark.skipif(not DEVICES, reason="no GPU")


@pytest.fixture(scope="module")
def backend():
    return GpuBackend(DEVICES[0])


def table(backend, functions, scalar, *arrays):
    """A row of results for each function, from one kernel."""
    (i,) = counters(count := len(arrays[0]))
    inputs = {Buffer(n, scalar): array for n, array in enumerate(arrays, 1)}
    values = [function(*(load(buffer, i) for buffer in inputs)) for function in functions]
    stores = (Store(Buffer(0, value.type), i + n * count, value) for n, value in enumerate(values))
    return run(backend, Kernel((i,), tuple(stores)), np.ones((len(values), count), values[0].type.numpy), inputs)


@pytest.mark.parametrize("scalar", [I8, I16, U16, I32, I64, U64])
def test_integers_wrap_and_never_trap(backend, scalar):
    ops = ["add", "sub", "mul", "div", "rem", "floordiv", "mod", "shl", "shr", "min", "xor"]
    edges = sorted({0, 1, 7, scalar.bits - 1, scalar.bits, scalar.least, scalar.greatest, -1 * scalar.is_signed})
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(edges, scalar.numpy)] * 2))
    actual = table(backend, [lambda x, y, op=op: fn.binary(op, x, y) for op in ops], scalar, a, b)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    assert actual.tolist() == [[apply(op, scalar, scalar, x, y) for x, y in pairs] for op in ops]


def test_casts_saturate(backend):
    x, targets = np.float32([0, -0.9, 1.9, -300, 300, 3e9, 1e19, -np.inf, np.inf, np.nan]), [I8, U8, I32, I64, U64]
    actual = table(backend, [lambda value, to=to: value.to(to).to(U64) for to in targets], F32, x)
    assert actual.tolist() == [[apply(Opcode.CAST, to, F32, value) % 2**64 for value in x.tolist()] for to in targets]


def test_float_arithmetic_rounds_each_step_correctly(backend):
    a, b, c = np.abs(normal(3, 2000))
    steps = [lambda a, b, c: a * b + c, lambda a, b, c: a / b, lambda a, b, c: fn.sqrt(a), lambda a, b, c: a * 1e-40]
    expected = [a * b + c, a / b, np.sqrt(a), a * np.float32(1e-40)]
    np.testing.assert_array_equal(table(backend, steps, F32, a, b, c), expected)


def test_f16_is_rounded_to_nearest_even(backend):
    halves = np.arange(0, 0x7C01, 7).astype(np.uint16).view(np.float16)
    ties = (halves[:-1].astype(np.float32) + np.nextafter(halves[:-1], np.float16(np.inf))) / 2
    x = np.concatenate([halves, -ties, np.float32([65519, 65520, np.nan])])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(mapped(backend, lambda v: formats.rounded(v, "f16"), F32, x), x.astype("f2"))


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_any_length_is_built_once(backend, axis):
    i, j, k = counters(SIZE, 37, (SIZE, 37)[axis])
    term = load(A, at(i, k) if axis else at(k, j))
    peak = reduced("max", term, k)
    value = fn.exp(load(A, at(i, j)) - peak) / reduced("sum", fn.exp(term - peak), k)
    builds = set()
    for size in (1, 3, 150):
        x = normal(size, 37)
        assert_close(computed(backend, [i, j], value, {A: x}, size), scipy.special.softmax(x, axis))
        builds.add(backend.builds)
    assert len(builds) == 1


@pytest.mark.parametrize("length", [200, pytest.param(602, marks=pytest.mark.sweep), 1100])
def test_long_rows_are_summed_in_vectors_by_one_warp_or_several(length):
    backend = open_altered(DEVICES[0], emulated=False)
    i, j, k = counters(SIZE, length, length)
    x = normal(3, length)
    value = load(A, at(i, j)) - reduced("sum", load(A, at(i, k)), k)
    assert_close(computed(backend, [i, j], value, {A: x}, 3), x - x.sum(1, float, keepdims=True))


def test_a_reduction_to_one_boolean(backend):
    j, k = counters(30, 50)
    flags, x = Buffer(1, U8), np.zeros((50, 30), np.uint8)
    value = reduced("max", load(flags, at(k, j)).to(BOOL), j, k).to(U8)
    assert computed(backend, [], value, {flags: x}) == 0
    x[49, 17] = 1
    assert computed(backend, [], value, {flags: x}) == 1


def test_an_empty_reduction_touches_nothing(backend):
    i, k = counters(5, symbol(0, 0))
    kernel = Kernel((i,), (Store(OUT, i, reduced("max", load(A, i, TRUE, k), k)),))
    _, (out, _) = launch(backend, kernel, [backend.allocate(20), backend.allocate(0)], [0])
    assert backend.download(out, 20).view(np.float32).tolist() == [-math.inf] * 5


def test_a_wild_index_stays_outside(backend):
    rows, wanted = normal(10, 8), np.array([9, -1, 1 << 32, (1 << 62) + 2, 4, 10, -(1 << 63)])
    i, j = counters(7, 8)
    position = load(Buffer(2, I64), i).to(INDEX)
    value = load(A, position * 8 + j, fn.inside(position, 10))
    expected = [rows[n] if 0 <= n < 10 else np.zeros(8) for n in wanted]
    np.testing.assert_array_equal(computed(backend, [i, j], value, {A: rows, Buffer(2, I64): wanted}), expected)


def test_a_fold_changes_its_carries_at_once(backend):
    (i,) = counters(12)
    k, (a, b) = var(1, None), (node(Opcode.CARRY, I64, (), n) for n in (2, 3))
    fold = node(Opcode.FOLD, INDEX, (i, k, a, b, const(0, I64), const(1, I64), a + b, a), 2)
    assert computed(backend, [i], node(Opcode.ITEM, I64, (fold,), 0), {}).tolist() == [
        0,
        1,
        1,
        2,
        3,
        5,
        8,
        13,
        21,
        34,
        55,
        89,
    ]


def test_a_serial_axis_sees_its_own_stores(backend):
    x = normal(40, 19)
    k, i = counters(40, 19)
    offset = k % 3 * 19 + i
    kernel = Kernel((i,), (Store(OUT, offset, load(OUT, offset) + load(A, at(k, i))),), (k,))
    assert_close(
        run(backend, kernel, np.zeros((3, 19), np.float32), {A: x}), np.array([x[n::3].sum(0) for n in range(3)])
    )


@pytest.mark.parametrize("size", [5, 100_000, 1 << 40])
def test_positions_widen_when_they_must(backend, size):
    (i,) = counters(4)
    value = (i * SIZE * 30_000 // 7).to(I64)
    assert computed(backend, [i], value, {}, size).tolist() == [n * size * 30_000 // 7 for n in range(4)]


def test_a_batch_follows_new_memories_and_sizes(backend):
    (i,) = counters(SIZE)
    double = backend.schedule(Kernel((i,), (Store(OUT, i, load(A, i) * 2.0),)))
    batch = backend.prepare([Launch(double, (1, 0), (0,)), Launch(double, (2, 1), (0,))])
    middle, out = backend.allocate(1200), backend.allocate(1200)
    for size, shift in ((3, 0), (3, 1), (300, 2), (3, 3)):
        memories = [backend.upload((normal(size) + shift).view("u1")), middle, out]
        batch.run(memories, (size,))
        np.testing.assert_array_equal(backend.download(out, size * 4).view("f4"), (normal(size) + shift) * 4)
    assert len(batch.profile(memories, (3,))) == 2


def test_binaries_are_reused_and_damaged_ones_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))

    def compiles():
        fresh, reports = GpuBackend(DEVICES[0]), []
        (i,) = counters(3)
        routine = fresh.schedule(Kernel((i,), (Store(OUT, i, i.to(F32)),)))
        batch = fresh.prepare([Launch(routine, (0,), ())], lambda *report: reports.append(report))
        batch.run([out := fresh.allocate(12)], ())
        assert fresh.download(out, 12).view("f4").tolist() == [0, 1, 2]
        return reports

    assert (compiles(), compiles()) == ([(1, 1)], [])
    (binary,) = (cache.folder() / ("cuda" if DEVICES[0].platform == "CUDA" else "opencl")).iterdir()
    binary.write_bytes(binary.read_bytes()[:100])
    assert (compiles(), compiles()) == ([(1, 1)], [])


def test_a_failed_build_gives_the_log(backend):
    with pytest.raises(BackendError, match="pair"):
        mapped(backend, lambda x: node(Opcode.PAIR, F32, (x,)), F32, normal(3))  # no back end can print a pair


def test_too_much_memory_is_refused(backend):
    with pytest.raises(MemoryError):
        backend.allocate(1 << 50)


def test_without_pyopencl_there_are_no_devices(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    assert find_devices() == []
    assert "intel-opencl-icd" in explain_absence()


@pytest.mark.skipif(not DEVICES or DEVICES[0].platform != pocl.PLATFORM, reason="PoCL is not the device here")
def test_pocl_is_offered_only_if_it_can_link(monkeypatch):
    monkeypatch.setattr(pocl, "can_link", pocl.can_link.__wrapped__)
    monkeypatch.setattr(pocl, "_USUAL_PLACES", [["/nowhere/ld"]])
    assert find_devices()[0].platform == pocl.PLATFORM
    monkeypatch.setattr(pocl, "_TRIAL", "raise SystemExit(134)")
    assert pocl.PLATFORM not in [each.platform for each in find_devices()]
    assert "libc6-dev" in explain_absence()


SIMULATED = "softmax or long_rows or empty or wild or serial or ragged or no_depth or convolution"
STRAY = """
from hand_kernels import *
from gpus import open_altered
(i,) = counters(20)
run(open_altered(), Kernel((i,), (Store(OUT, i // 2, load(A, i + 1)),)), normal(20), {A: normal(20)})
"""


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize(
    ("parts", "chosen"),
    [
        (["general", "products"], SIMULATED),
        pytest.param(["attention"], "f32_on_ragged and None", marks=pytest.mark.sweep),
    ],
    ids=["products", "attention"],
)
def test_no_stray_access_or_race_under_oclgrind(parts, chosen):
    here = Path(__file__).parent

    def findings(*arguments):
        command = ["oclgrind", "--data-races", "--local-mem-size", "49152", sys.executable, *arguments]
        done = subprocess.run(command, cwd=here.parent / "support", capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr

    planted = findings("-c", STRAY)
    assert "Invalid read" in planted and "data race" in planted
    files = [here / f"test_gpu_{part}.py" for part in parts]
    assert findings("-m", "pytest", "-s", "-p", "no:cacheprovider", *files, "-k", chosen) == ""
