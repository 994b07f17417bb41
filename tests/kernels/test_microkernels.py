"""Products of bf16 numbers and of bytes, on this processor's own micro-kernels and on emulations of the others."""

import ml_dtypes
import numpy as np
import pytest
from emulation import PROCESSORS, describe_older, describe_processor, provide_processor
from hand_kernels import OUT, SIZE, C, assert_close, at, computed, counters, dot, mapped, normal

from twinfer.kernels.cpu import jit, target
from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I8, I16, U8, U16
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import load

KINDS = {"bf16": (U16, U16), "bytes": (U8, I8)}


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def open_haswell(threads=3):
    return CpuBackend(threads, checked=True, target=describe_older("haswell"))


@pytest.fixture(params=[swept("host"), "haswell", *PROCESSORS])
def open_backend(request, monkeypatch):
    if request.param == "haswell":
        return open_haswell
    chosen = None if request.param == "host" else provide_processor(monkeypatch, request.param)
    return lambda threads=3: CpuBackend(threads, checked=True, target=chosen)


def buffers(kind, constant=True):
    return Buffer(1, KINDS[kind][0]), Buffer(2, KINDS[kind][1], constant)


def read(buffer, offset, inside=True, padding=0.0):
    bits = load(buffer, offset, fn.as_expr(inside))
    return fn.where(inside, formats.decode(bits, "bf16") if buffer.type is U16 else bits.to(F32), padding)


def draw(buffer, *shape):
    if buffer.type is U16:
        return normal(*shape).astype(ml_dtypes.bfloat16)
    return np.random.default_rng(shape).integers(buffer.type.least, buffer.type.greatest + 1, shape, buffer.type.numpy)


def linear_layer(kind, columns, depth):
    x, w = buffers(kind)
    m, n, k = counters(SIZE, columns, depth)
    return [m, n], dot(read(x, at(m, k)), read(w, at(n, k)), k) + load(C, n)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "depth"), [(9, 44), swept(70, 333), (96, 1024)])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(open_backend, kind, columns, depth):
    x, w = buffers(kind)
    rows, weights, bias = draw(x, 149, depth), draw(w, columns, depth), normal(columns)

    def multiply(rows, threads):
        inputs = {x: rows, w: weights, C: bias}
        return computed(open_backend(threads), *linear_layer(kind, columns, depth), inputs, len(rows))

    whole = multiply(rows, 3)
    assert_close(whole, rows.astype(float) @ weights.astype(float).T + bias)
    for first, count, threads in [(148, 1, 1), (3, 8, 2), (20, 17, 7), (0, 149, 1)]:
        np.testing.assert_array_equal(multiply(rows[first : first + count], threads), whole[first : first + count])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("groups", "channels", "stride", "padding"), [(1, 3, 2, 0), swept(1, 24, 1, 7), swept(1, 64, 2, 0), (2, 8, 1, 7)]
)
def test_a_convolution(open_backend, kind, groups, channels, stride, padding):
    x, w = buffers(kind)
    side = (SIZE - 1) // stride + 1
    y, z, g, o, c, dy, dz = counters(side, side, groups, 40, channels, 3, 3)
    iy, iz = y * stride + dy - 1, z * stride + dz - 1
    inside = fn.inside(iy, SIZE) & fn.inside(iz, SIZE)
    group = g if groups > 1 else 0
    pixel = read(x, ((iy * SIZE + iz) * groups + group) * channels + c, inside, float(padding))
    value = dot(pixel, read(w, group * (40 * channels * 9) + at(o, c, dy, dz)), c, dy, dz)
    for size in (2, 13):
        image, weights = draw(x, size, size, groups, channels), draw(w, groups, 40, channels, 3, 3)
        padded = np.pad(image.astype(float), [(1, 1), (1, 1), (0, 0), (0, 0)], constant_values=padding)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[::stride, ::stride]
        actual = computed(
            open_backend(), [y, z, g, o] if groups > 1 else [y, z, o], value, {x: image, w: weights}, size
        )
        assert_close(actual, np.einsum("yzgcij,gocij->yzgo", windows, weights.astype(float)).reshape(actual.shape))


def schedule(backend, axes, value):
    return backend.schedule(canonicalise(Kernel(tuple(axes), (Store(OUT, at(*axes), value),))).kernel)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "dilation", "stages"), [(20, 1, 2), (600, 1, 2), (20, 2, 1)])
def test_an_operand_is_widened_ahead_unless_its_window_has_gaps(kind, columns, dilation, stages):
    x, w = buffers(kind)
    t, o, c, dt = counters(SIZE, columns, 38, 3)
    position = t + (dt - 1) * dilation
    value = dot(read(x, position * 38 + c, fn.inside(position, SIZE), 7.0), read(w, at(o, c, dt)), c, dt)
    assert schedule(open_haswell(), [t, o], value).source.count("define void") == stages
    for size in (1, 45):
        signal, weights = draw(x, size, 38), draw(w, columns, 38, 3)
        padded = np.pad(signal.astype(float), [(dilation, dilation), (0, 0)], constant_values=7)
        windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * dilation + 1, 0)[..., ::dilation]
        actual = computed(open_haswell(), [t, o], value, {x: signal, w: weights}, size)
        assert_close(actual, np.einsum("tcd,ocd->to", windows, weights.astype(float)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_whose_operand_is_also_added_to_it(kind):
    x, w = buffers(kind)
    m, n, k = counters(SIZE, 32, 32)
    rows, weights = draw(x, 11, 32), draw(w, 32, 32)
    value = dot(read(x, at(m, k)), read(w, at(n, k)), k) + read(x, at(m, n))
    actual = computed(open_haswell(), [m, n], value, {x: rows, w: weights}, 11)
    assert_close(actual, rows.astype(float) @ weights.astype(float).T + rows.astype(float))


@pytest.mark.parametrize(("scalar", "depth"), [(U8, 60_000), (I16, 2048)])
def test_extreme_integers_neither_saturate_nor_overflow(scalar, depth):
    x, w = Buffer(1, scalar), Buffer(2, I8, True)
    m, n, k = counters(SIZE, 16, depth)
    inputs = {x: np.full((7, depth), scalar.greatest, scalar.numpy), w: np.full((16, depth), -128, np.int8)}
    actual = computed(open_haswell(), [m, n], dot(read(x, at(m, k)), read(w, at(n, k)), k), inputs, 7)
    np.testing.assert_allclose(actual, np.full((7, 16), -128.0 * scalar.greatest * depth), rtol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_rounded_weights_are_packed_narrow(name, dtype):
    x, w = Buffer(1, F32), Buffer(2, F32, True)
    m, n, k = counters(SIZE, 48, 700)
    value = dot(load(x, at(m, k)), formats.rounded(load(w, at(n, k)), name), k)
    assert [relayout.size for relayout in schedule(open_haswell(), [m, n], value).relayouts] == [2 * 48 * 700]
    for size in (1, 30):
        rows, weights = normal(size, 700), normal(48, 700)
        actual = computed(open_haswell(), [m, n], value, {x: rows, w: weights}, size)
        assert_close(actual, rows.astype(float) @ weights.astype(dtype).astype(float).T)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_batched_product_of_activations(open_backend, transposed):
    a, b = buffers("bf16", constant=False)
    h, m, n, k = counters(3, SIZE, *((SIZE, 40) if transposed else (40, SIZE)))
    value = dot(read(a, at(m, h, k)), read(b, at(n, h, k) if transposed else at(k, h, n)), k)
    for size in (1, 7, 64, 83):
        left, right = draw(a, size, 3, 40 if transposed else size), -draw(b, size, 3, 40)
        expected = np.einsum("mhk,nhk->hmn" if transposed else "mhk,khn->hmn", left.astype(float), right.astype(float))
        assert_close(computed(open_backend(), [h, m, n], value, {a: left, b: right}, size), expected)


def test_what_is_not_finite_stays_in_its_own_row_and_column(open_backend):
    x, w = buffers("bf16")
    backend = open_backend(1)
    computed(
        backend,
        *linear_layer("bf16", 96, 1024),
        {x: draw(x, 40, 1024) * np.nan, w: draw(w, 96, 1024), C: normal(96)},
        40,
    )
    rows, weights = draw(x, 20, 44), draw(w, 9, 44)
    rows[3, 0], rows[17, 43], weights[8, 43] = np.nan, np.inf, -np.inf
    actual = computed(backend, *linear_layer("bf16", 9, 44), {x: rows, w: weights, C: normal(9)}, 20)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual, rows.astype(float) @ weights.astype(float).T + normal(9), atol=1e-4)


@pytest.mark.skipif(not target.host().is_x86, reason="llvmlite has only the host's code generator")
@pytest.mark.parametrize(
    ("processor", "kind", "instruction"),
    [
        ("sapphirerapids", "bf16", "tdpbf16ps"),
        ("sapphirerapids", "bytes", "tdpbusd"),
        ("cooperlake", "bf16", "vdpbf16ps"),
        ("cooperlake", "bytes", "vpdpbusd"),
    ],
)
def test_llvm_assembles_the_real_instructions(processor, kind, instruction):
    chosen = describe_processor(processor)
    source = schedule(CpuBackend(target=chosen), *linear_layer(kind, 64, 128)).source
    assert f"\t{instruction}\t" in jit._machine(chosen).emit_assembly(jit.llvm.parse_assembly(source))


def test_amx_is_left_alone_where_the_system_refuses_it(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", PROCESSORS["sapphirerapids"])
    for is_granted in (False, True):
        monkeypatch.setattr(target, "_request_tiles", lambda: is_granted)  # noqa: B023
        found = target.host.__wrapped__()
        assert (found.has("amx-bf16"), found.has("amx-int8"), found.has("avx512bf16")) == (is_granted, is_granted, True)


@pytest.mark.parametrize(
    ("function", "reference"),
    [(lambda a, b: a, None), (lambda a, b: a * b + 1.0, None), (fn.maximum, np.maximum)],
)
def test_each_shortcut_in_rounding_to_bf16_is_exact(function, reference):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    x = (upper[:, None] | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).ravel()
    y = np.random.default_rng(0).permutation(x)
    stored = mapped(
        CpuBackend(),
        lambda *pair: formats.encode(function(*[formats.rounded(v, "bf16") for v in pair]), "bf16"),
        F32,
        x,
        y,
    )
    with np.errstate(all="ignore"):
        a, b = (v.astype(ml_dtypes.bfloat16).astype(np.float32) for v in (x, y))
        expected = (reference or function)(a, b).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(stored.view(ml_dtypes.bfloat16).astype(np.float32), expected)


def test_weights_that_are_broadcast_along_a_depth_of_any_size(open_backend):
    x, w = buffers("bf16")
    m, n, j, k = counters(3, 20, 32, SIZE)
    rows, weights = draw(x, 3, 32, 5), draw(w, 20, 32)
    value = dot(read(x, at(m, j, k)), read(w, at(n, j)), j, k)
    actual = computed(open_backend(), [m, n], value, {x: rows, w: weights}, 5)
    assert_close(actual, rows.astype(float).sum(2) @ weights.astype(float).T)
