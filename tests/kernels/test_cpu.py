"""The CPU back end on kernels written directly in the IR, against NumPy, with every access bounds-checked."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from emulation import OLDER_PROCESSORS, describe_older
from hand_kernels import (
    OUT,
    SIZE,
    WEIGHTS,
    A,
    B,
    C,
    assert_close,
    at,
    computed,
    counters,
    dot,
    launch,
    mapped,
    normal,
    reduced,
    run,
)

from twinfer.kernels.backend import BackendError
from twinfer.kernels.cpu import compiled as scheduling
from twinfer.kernels.cpu import jit
from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.kernels.cpu.target import host
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.arithmetic import apply
from twinfer.kernels.ir.expr import BOOL, F32, F64, I8, I32, I64, INDEX, U8, U16, U64, const, node, symbol, var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load


@pytest.fixture(params=["host", *OLDER_PROCESSORS])
def backend(request):
    target = host() if request.param == "host" else describe_older(request.param)
    return CpuBackend(threads=3, checked=True, target=target)


@pytest.mark.parametrize("scalar", [I8, U16, I64, U64])
@pytest.mark.parametrize("op", ["div", "mod", "shl", "shr", "max", "lt"])
def test_integer_edges_match_the_host(scalar, op):
    edges = sorted({0, 1, 7, scalar.bits, scalar.least, scalar.greatest, -1 * scalar.is_signed})
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(edges, scalar.numpy)] * 2))
    actual = mapped(CpuBackend(checked=True), lambda x, y: fn.binary(op, x, y), scalar, a, b)
    result = BOOL if op == "lt" else scalar
    assert actual.tolist() == [apply(op, result, scalar, x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]


@pytest.mark.parametrize("target", [I8, U8, I32, U64, F64, BOOL])
def test_casts_saturate(backend, target):
    x = np.array([0, -0.9, 1.9, -300, 300, 3e9, 1e19, 1e30, -np.inf, np.inf], np.float32)
    expected = x != 0 if target is BOOL else [apply(Opcode.CAST, target, F32, value) for value in x.tolist()]
    assert mapped(backend, lambda value: value.to(target), F32, x).tolist() == list(expected)


def test_every_f16_survives_a_round_trip(backend):
    bits = np.arange(1 << 16).astype(np.uint16)
    values = mapped(backend, lambda x: formats.decode(x, "f16"), U16, bits)
    np.testing.assert_array_equal(values, bits.view(np.float16).astype(np.float32))
    np.testing.assert_array_equal(mapped(backend, lambda x: formats.encode(x, "f16"), F32, values).view("f2"), values)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin"])
def test_functions_are_within_two_ulp(backend, name):
    spread = np.arange(0, 1 << 32, 9973).astype(np.uint32).view(np.float32)
    x = np.concatenate([spread, normal(50_000) * 2, np.float32([0, -0.0, np.inf, -np.inf, 88.72, -103.9, 1])])
    actual = mapped(backend, getattr(fn, name), F32, x)
    with np.errstate(all="ignore"):
        exact = (scipy.special.erf if name == "erf" else getattr(np, name))(x.astype(np.float64))
        nearest = exact.astype(np.float32)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(actual[~finite], nearest[~finite])
    assert (np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))).max() <= 2
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(nearest[finite]))


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_any_length_is_compiled_once(backend, axis):
    def softmax(size):
        i, j, peak_at, sum_at = counters(SIZE, 37, *[(SIZE, 37)[axis]] * 2)
        x = normal(size, 37)

        def along(k):
            return load(A, at(i, k) if axis else at(k, j))

        peak = reduced("max", along(peak_at), peak_at)
        value = fn.exp(load(A, at(i, j)) - peak) / reduced("sum", fn.exp(along(sum_at) - peak), sum_at)
        assert_close(computed(backend, [i, j], value, {A: x}, size), scipy.special.softmax(x, axis))

    softmax(1)
    builds = backend.builds
    for size in (3, 16, 5000):
        softmax(size)
    assert backend.builds == builds


def test_a_long_chain_of_ops():
    def chain(x):
        for n in range(200):
            x = fn.maximum(x, -float(n))
        return x

    assert mapped(CpuBackend(), chain, F32, np.float32([-1, 2])).tolist() == [0, 2]


def test_a_long_sum_stays_accurate(backend):
    (k,) = counters(SIZE)
    total = computed(backend, [], reduced("sum", load(A, k), k), {A: np.full(3_000_001, 0.1, np.float32)}, 3_000_001)
    assert total == pytest.approx(300_000.1, rel=2e-5)


def test_an_empty_reduction_touches_nothing(backend):
    i, k = var(0, const(5)), var(1, symbol(0, 0))
    value = reduced("max", load(A, i, fn.as_expr(True), k), k)
    kernel = Kernel((i,), (Store(OUT, i, value),))
    _, (out, _) = launch(backend, kernel, [backend.allocate(20), backend.allocate(0)], [0])
    assert backend.download(out, 20).view(np.float32).tolist() == [-math.inf] * 5


def test_a_padded_window(backend):
    x = normal(9, 21)
    row, channel, dy, dx = counters(9, 21, 3, 2)
    source = row + dy + dx - 1
    value = reduced("sum", load(A, source * 21 + channel, fn.inside(source, 9)), dy, dx)
    padded = np.pad(x, [(1, 2), (0, 0)])
    assert_close(computed(backend, [row, channel], value, {A: x}), sum(padded[s : s + 9] for s in (0, 1, 1, 2, 2, 3)))


def test_depthwise_weights(backend):
    x, w = normal(9, 21), normal(21, 3)
    row, channel, tap = counters(7, 21, 3)
    value = reduced("sum", load(A, (row + tap) * 21 + channel) * load(WEIGHTS, at(channel, tap)), tap)
    expected = sum(x[n : n + 7] * w[:, n] for n in range(3))
    assert_close(computed(backend, [row, channel], value, {A: x, WEIGHTS: w}), expected)


def test_gathers_with_a_mask(backend):
    table, where = np.arange(100, 110, dtype=np.uint8), np.array([9, -1, 0, 1 << 62, 4, 10, 3])
    (i,) = counters(7)
    position = load(Buffer(2, I64), i).to(INDEX)
    value = load(Buffer(1, U8), position, fn.inside(position, 10))
    actual = computed(backend, [i], value, {Buffer(1, U8): table, Buffer(2, I64): where})
    assert actual.tolist() == [109, 0, 100, 0, 104, 0, 103]


@pytest.mark.parametrize("ragged", [False, True])
def test_a_fold(backend, ragged):
    x = normal(6, 19)
    (i,) = counters(19)
    extent = i % 7 if ragged else const(6)
    k, total = var(1, extent), node(Opcode.CARRY, F32, (), 2)
    fold = node(Opcode.FOLD, F32, (extent, k, total, const(1, F32), total * 0.5 + load(A, k * 19 + i)), 1)
    expected = np.ones(19, np.float32)
    for step, row in enumerate(x):
        expected = np.where(step < np.arange(19) % 7 if ragged else True, expected * 0.5 + row, expected)
    assert_close(computed(backend, [i], node(Opcode.ITEM, F32, (fold,), 0), {A: x}), expected)


def test_a_serial_axis_sees_its_own_stores(backend):
    x = normal(40, 19)
    k, i = counters(40, 19)
    for offset, expected in ((k % 3 * 19 + i, [x[n::3].sum(0) for n in range(3)]), (i, [x.sum(0)])):
        kernel = Kernel((i,), (Store(OUT, offset, load(OUT, offset) + load(A, at(k, i))),), (k,))
        assert_close(run(backend, kernel, np.zeros((len(expected), 19), np.float32), {A: x}), np.array(expected))


@pytest.mark.parametrize(("stored", "loaded"), [(1, 0), (0, 1), (0, -1)])
def test_checking_catches_a_stray_access(backend, stored, loaded):
    (i,) = counters(20)
    with pytest.raises(BackendError, match="outside"):
        run(backend, Kernel((i,), (Store(OUT, i + stored, load(A, i + loaded)),)), normal(20), {A: normal(20)})


def test_concurrent_runs_share_the_threads():
    backend, x = CpuBackend(threads=4), normal(400_000)

    def shifted(amount):
        return [
            np.array_equal(mapped(backend, fn.Expr.__add__, F32, x, x + amount), x + (x + amount)) for _ in range(5)
        ]

    with ThreadPoolExecutor(3) as pool:
        assert np.all(list(pool.map(shifted, range(6))))


def test_a_warm_cache_needs_no_code_generator(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))
    m, n, k = counters(SIZE, 23, 11)
    kernel = Kernel((m, n), (Store(OUT, at(m, n), dot(load(A, at(m, k)), load(WEIGHTS, at(n, k)), k)),))
    cold = scheduling.CpuKernel(kernel, host(), False)
    cold.build()
    monkeypatch.delattr(scheduling, "Module")
    monkeypatch.delattr(jit, "_machine")
    warm = scheduling.CpuKernel(kernel, host(), False)
    warm.build()
    assert (warm.source, warm.relayouts, warm.unused) == (cold.source, cold.relayouts, cold.unused)
    assert warm.measure_stages((2, 50))[0][1:] == cold.measure_stages((2, 50))[0][1:]


def test_a_profile_has_a_time_for_each_launch():
    (i,) = counters(100)
    backend = CpuBackend()
    commands, memories = launch(backend, Kernel((i,), (Store(OUT, i, i.to(F32)),)), [backend.allocate(400)])
    (seconds,) = commands.profile(memories, ())
    assert seconds > 0


@pytest.mark.parametrize("threads", ["0", "many"])
def test_a_bad_thread_count_is_refused(monkeypatch, threads):
    monkeypatch.setenv("TWINFER_THREADS", threads)
    with pytest.raises(BackendError, match=threads):
        CpuBackend()


@pytest.mark.parametrize(("columns", "depth"), [(5, 1), (70, 33), (96, 2500)])
def test_a_product_with_weights(backend, columns, depth):
    m, n, k = counters(SIZE, columns, depth)
    value = fn.maximum(dot(load(A, at(m, k)), load(WEIGHTS, at(n, k)), k) + load(C, n), 0.0)
    for rows in (1, 11, 100, 301):
        a, w, bias = normal(rows, depth), normal(columns, depth), normal(columns)
        actual = computed(backend, [m, n], value, {A: a, WEIGHTS: w, C: bias}, rows)
        assert_close(actual, np.maximum(a.astype(float) @ w.T + bias, 0))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_batched_product_of_activations(backend, transposed):
    h, m, n, k = counters(3, SIZE, *((SIZE, 32) if transposed else (32, SIZE)))
    value = dot(load(A, at(m, h, k)), load(B, at(n, h, k) if transposed else at(k, h, n)), k)
    for size in (1, 7, 83):
        a, b = normal(size, 3, 32 if transposed else size), normal(size, 3, 32) + 1
        expected = np.einsum("mhk,nhk->hmn" if transposed else "mhk,khn->hmn", a.astype(float), b)
        assert_close(computed(backend, [h, m, n], value, {A: a, B: b}, size), expected)


def test_a_product_of_no_depth_is_zero(backend):
    m, n, k = counters(7, 20, symbol(0, 0))
    kernel = Kernel((m, n), (Store(OUT, at(m, n), dot(load(A, at(m, k)), load(B, at(k, n)), k)),))
    _, (out, *_) = launch(backend, kernel, [backend.upload(normal(140).view("u1")), *[backend.allocate(0)] * 2], [0])
    assert not backend.download(out, 560).any()


def convolution(backend, x, w, stride=1, pad=1):
    """Gives the result and the exact one. The image is square, of a size that is an argument, with channels last."""
    outputs, channels = w.shape[:2]
    side = (SIZE + 2 * pad - 3) // stride + 1
    y, z, o, c, dy, dz = counters(side, side, outputs, channels, 3, 3)
    iy, iz = y * stride + dy - pad, z * stride + dz - pad
    inside = fn.inside(iy, SIZE) & fn.inside(iz, SIZE)
    image, weights = (A, WEIGHTS) if x.dtype == np.float32 else (Buffer(1, U8), Buffer(2, I8, constant=True))
    pixel = fn.where(inside, load(image, (iy * SIZE + iz) * channels + c, inside).to(F32), 0.0)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(pad, pad), (pad, pad), (0, 0)]), (3, 3), (0, 1))
    exact = np.einsum("yzcij,ocij->yzo", windows[::stride, ::stride].astype(float), w)
    value = dot(pixel, load(weights, at(o, c, dy, dz)).to(F32), c, dy, dz) + load(C, at(y, z, o))
    residual = np.rint(normal(*exact.shape))
    return computed(backend, [y, z, o], value, {image: x, weights: w, C: residual}, len(x)), exact + residual


@pytest.mark.parametrize(
    ("channels", "stride", "pad"), [(3, 2, 1), (40, 1, 1), (64, 2, 1), (67, 1, 1), (64, 1, 0), (241, 1, 1)]
)
def test_a_convolution(backend, channels, stride, pad):
    for size in (3, 8, 9, 53):
        assert_close(*convolution(backend, normal(size, size, channels), normal(70, channels, 3, 3), stride, pad))


@pytest.mark.parametrize(("outputs", "stages"), [(64, 1), (260, 3)])
def test_winograd_keeps_a_nan_in_its_window(monkeypatch, tmp_path, outputs, stages):
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))
    chosen, winograd = [], scheduling.plan_winograd
    monkeypatch.setattr(scheduling, "plan_winograd", lambda *given: chosen.append(winograd(*given)) or chosen[-1])
    x = normal(9, 9, 65)
    x[4, 3, 5] = x[8, 8, 0] = np.nan
    actual, exact = convolution(CpuBackend(), x, normal(outputs, 65, 3, 3))
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    assert [len(writers.stages) for writers in chosen] == [stages]


@pytest.mark.parametrize("spoilt", ["pixel", "weight", "large pixels"])
@pytest.mark.parametrize("outputs", [70, 270])
def test_winograd_gives_the_infinities_of_the_direct_sum(backend, spoilt, outputs):
    x, w = normal(7, 7, 65), normal(outputs, 65, 3, 3) / 100
    if spoilt == "pixel":
        x[3, 2, 5], x[6, 6, 0], x[5, 6, 1] = np.inf, -np.inf, np.inf
    elif spoilt == "weight":
        w[69, 3, 1, 1] = np.inf
    else:
        x[2, 2, 0], x[2, 4, 0] = 3e38, -3e38  # their difference overflows
        w[:, 0] = np.arange(1, 10).reshape(3, 3) / 100
    with np.errstate(invalid="ignore"):
        actual, exact = convolution(backend, x, w)
    assert np.isinf(exact).any() == (spoilt != "large pixels")
    np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("extreme", [False, True])
def test_products_of_bytes_are_exact(backend, extreme):
    rng = np.random.default_rng(0)
    x = rng.integers(250 * extreme, 256, (5, 5, 200), np.uint8)
    w = rng.integers(-128, -120 if extreme else 128, (21, 200, 3, 3), np.int8)
    actual, exact = convolution(backend, x, w)
    assert (np.abs(actual - exact) <= np.spacing(np.abs(actual)) * extreme).all()


@pytest.mark.parametrize(("groups", "fixed_rows"), [(3, None), (90, None), (3, 5), (3, 6), (3, 13), (3, 23)])
def test_four_bit_weights_stay_compressed(backend, groups, fixed_rows):
    codes, scales = np.random.default_rng(0).integers(0, 16, (80, 32 * groups), np.uint8), normal(80, groups)
    scales = np.rint(scales * 4) / 4  # with whole activations, even a long sum is exact
    m, n, k = counters(fixed_rows or SIZE, 80, 32 * groups)
    stored, scale = Buffer(2, U8, constant=True, nibbles=True), Buffer(3, F32, constant=True)
    value = dot(load(A, at(m, k)), (load(stored, at(n, k)).to(F32) - 8.0) * load(scale, n * groups + k // 32), k)
    for rows in [fixed_rows] if fixed_rows else (1, 2, 5, 6, 15, 301):
        inputs = {A: np.rint(normal(rows, 32 * groups)), stored: codes[:, ::2] | codes[:, 1::2] << 4, scale: scales}
        expected = inputs[A] @ ((codes - 8.0) * scales.repeat(32, 1)).T
        assert_close(computed(backend, [m, n], value, inputs, rows), expected)
    compiled = backend.schedule(canonicalise(Kernel((m, n), (Store(OUT, at(m, n), value),))).kernel)
    assert 0 < sum(relayout.size for relayout in compiled.relayouts) < codes.size
