"""The GPU's matrix product template: every tile shape, with and without a split depth."""

import numpy as np
import pytest
from gpus import find_gpus, open_altered
from hand_kernels import OUT, SIZE, WEIGHTS, A, B, C, assert_close, at, computed, counters, dot, launch, normal

import twinfer
from twinfer.kernels.gpu import autotune, epilogue, gemm_schedule, tiles
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U8, U16, symbol
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import load
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.writer import write_model
from twinfer.service.examples.tensor_models import convnet

DEVICES = find_gpus()
pytestmark = pytest.mark.skipif(not DEVICES, reason="no GPU")


def as_a_large_gpu():
    return open_altered(DEVICES[0], emulated=False, compute_units=100, has_few_registers=False)


def routine(backend, axes, value):
    return backend.schedule(canonicalise(Kernel(tuple(axes), (Store(OUT, at(*axes), value),))).kernel)


@pytest.fixture
def backend(monkeypatch):
    """Uses the template however small the product is."""
    monkeypatch.setattr(tiles, "PLAIN", tiles.EMULATED if DEVICES[0].emulated else tiles.PLAIN)
    monkeypatch.setattr(tiles, "GEMV", () if DEVICES[0].emulated else tiles.GEMV)
    return as_a_large_gpu()


@pytest.fixture
def each_plan(monkeypatch):
    """Gives a function that yields every plan of a kernel, which is then the one that the autotuner chooses."""

    def choose_each(compiled, *sizes):
        for n, plan in enumerate(compiled.plan(sizes)[0].plans):
            monkeypatch.setattr(
                autotune.Autotuner, "recall", lambda _, choice, n=n: choice.plans[n % len(choice.plans)]
            )
            yield plan

    return choose_each


@pytest.mark.parametrize(
    ("tile", "in_bands"),
    [
        *((tile, False) for tile in (*tiles.PLAIN, *tiles.SMALL_PLAIN, tiles.FEW_REGISTERS[1])),
        (tiles.EMULATED[0]._replace(rows=64), True),
    ],
)
def test_each_tile_on_ragged_edges_with_a_split_depth(monkeypatch, each_plan, tile, in_bands):
    if in_bands:  # as the sums of the largest tile for tensor cores must leave
        monkeypatch.setattr(epilogue, "_MOST_STAGED_BYTES", 0)
    monkeypatch.setattr(tiles, "PLAIN", (tile,))
    monkeypatch.setattr(tiles, "SMALL_PLAIN", ())
    monkeypatch.setattr(tiles, "GEMV", ())
    monkeypatch.setattr(tiles, "DEEP_GEMV", ())
    monkeypatch.setattr(gemm_schedule, "_LEAST_SPLIT_DEPTH", 0)
    monkeypatch.setattr(gemm_schedule, "_LEAST_SHARE", 0)
    backend, depth = as_a_large_gpu(), 3 * tile.depth + 4
    m, n, k = counters(SIZE, 36, depth)
    value = fn.maximum(dot(load(A, at(m, k)), load(WEIGHTS, at(n, k)), k) + load(C, n), 0.0)
    a, w, bias = normal(tile.rows - 3, depth), normal(36, depth), normal(36)
    splits = []
    for plan in each_plan(routine(backend, [m, n], value), len(a)):
        actual = computed(backend, [m, n], value, {A: a, WEIGHTS: w, C: bias}, len(a))
        assert_close(actual, np.maximum(a.astype(float) @ w.T + bias, 0))
        splits.append(plan.splits)
    assert splits == ([1] if in_bands else [1, 2, 3])


def store_weights(kind, n, g, k):
    """Return 80 columns of weights that are 17 groups of 64 deep: as a kernel reads them, as stored, and as numbers."""
    if kind == "rounded":
        weight, inputs, numbers = store_weights("bf16", n, g, k)
        return formats.rounded(weight, "f16"), inputs, numbers.astype("f2").astype(float)
    if kind in ("f16", "bf16"):
        stored, values = Buffer(2, U16, constant=True), normal(80, 1088).astype(DType[kind].numpy)
        return formats.decode(load(stored, at(n, g, k)), kind), {stored: values}, values.astype(float)
    codes, scales = (
        np.random.default_rng(0).integers(0, 16 if kind == "u4" else 256, (80, 1088), np.uint8),
        normal(80, 17),
    )
    stored, scale = Buffer(2, U8, constant=True, nibbles=kind == "u4"), Buffer(3, F32, constant=True)
    inputs = {stored: codes[:, ::2] | codes[:, 1::2] << 4 if kind == "u4" else codes, scale: scales}
    value = (load(stored, at(n, g, k)).to(F32) - 8.0) * load(scale, at(n, g))
    return value, inputs, (codes - 8.0) * scales.repeat(64, 1)


@pytest.mark.parametrize(
    "kind", ["u4", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in ("u8", "f16", "bf16", "rounded"))]
)
def test_a_few_rows_over_weights_that_stay_compressed(monkeypatch, each_plan, kind):
    monkeypatch.setattr(tiles, "PLAIN", tiles.EMULATED if DEVICES[0].emulated else tiles.PLAIN)
    backend, a = as_a_large_gpu(), normal(3, 1088)
    m, n, g, k = counters(SIZE, 80, 17, 64)
    weight, inputs, numbers = store_weights(kind, n, g, k)
    value = dot(load(A, at(m, g, k)), weight, g, k)
    compiled, tried = routine(backend, [m, n], value), set()
    for plan in each_plan(compiled, len(a)):
        assert_close(computed(backend, [m, n], value, {A: a, **inputs}, len(a)), a @ numbers.T)
        tried.add((plan.grids[0].function.name.partition("x")[0], plan.splits))
    assert tried >= {("product_1", 1), ("product_1", 2), ("product_4", 2), ("product_32", 1)}
    assert 0 < sum(relayout.size for relayout in compiled.relayouts) <= 1.6 * sum(x.nbytes for x in inputs.values())


def test_the_fastest_plan_is_found_once_for_a_class_of_sizes(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))
    monkeypatch.setattr(tiles, "PLAIN", (tiles.EMULATED[0], tiles.EMULATED[0]._replace(rows=64)))
    monkeypatch.setattr(tiles, "SMALL_PLAIN", ())
    m, n, k = counters(SIZE, 32, 16)
    value, w = dot(load(A, at(m, k)), load(B, at(k, n)), k), normal(16, 32)
    timed = {}

    def measure(recording, stream):  # each recording seems faster than those before it
        return timed.setdefault(recording, 2.0 ** -len(timed))

    def count_trials(backend, rows):
        timed.clear()
        a = normal(rows, 16)
        assert_close(computed(backend, [m, n], value, {A: a, B: w}, rows), a.astype(float) @ w)
        return len(timed)

    backend = as_a_large_gpu()
    monkeypatch.setattr(type(backend._driver.record(0)), "measure", measure)
    assert [count_trials(backend, rows) for rows in (100, 128, 129)] == [3, 0, 3]
    assert backend.builds == 2
    restarted = as_a_large_gpu()
    assert count_trials(restarted, 200) == 0
    choice, _ = routine(restarted, [m, n], value).plan((200,))
    assert restarted._autotuner.recall(choice) is choice.plans[1]


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_attention_products(backend, transposed):
    h, m, n, k = counters(2, SIZE, *((SIZE, 32) if transposed else (32, SIZE)))
    value = dot(load(A, at(m, h, k)), load(B, at(n, h, k) if transposed else at(k, h, n)), k)
    for size in (1, 35):
        a, b = normal(size, 2, 32 if transposed else size), normal(size, 2, 32) + 1
        expected = np.einsum("mhk,nhk->hmn" if transposed else "mhk,khn->hmn", a.astype(float), b)
        assert_close(computed(backend, [h, m, n], value, {A: a, B: b}, size), expected)


def test_results_stay_intact_while_any_view_of_them_lives(backend):
    first, second = (backend.upload(np.full(1 << 17, value, np.uint8)) for value in (1, 2))
    kept = backend.download(first, 1 << 17).view(np.uint16)[5:]
    for _ in range(3):
        assert (backend.download(second, 1 << 17) == 2).all()
    assert (kept == 0x101).all()


def test_a_product_of_no_depth_is_zero(backend):
    m, n, k = counters(7, 20, symbol(0, 0))
    kernel = Kernel((m, n), (Store(OUT, at(m, n), dot(load(A, at(m, k)) + 1.0, load(B, at(k, n)) + 1.0, k)),))
    _, (out, *_) = launch(backend, kernel, [backend.upload(normal(140).view("u1")), *[backend.allocate(0)] * 2], [0])
    assert not backend.download(out, 560).any()


@pytest.mark.parametrize(("channels", "stride", "layout"), [(3, 2, "oyz"), (32, 1, "yzo")])
def test_a_padded_convolution(backend, channels, stride, layout):
    x, w = normal(7, 7, channels), normal(24, channels, 3, 3)
    y, z, o, c, dy, dz = counters(6 // stride + 1, 6 // stride + 1, 24, channels, 3, 3)
    iy, iz = y * stride + dy - 1, z * stride + dz - 1
    pixel = load(A, (iy * 7 + iz) * channels + c, fn.inside(iy, 7) & fn.inside(iz, 7))
    value = dot(pixel, load(WEIGHTS, at(o, c, dy, dz)), c, dy, dz)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
    expected = np.einsum(f"yzcij,ocij->{layout}", windows[::stride, ::stride].astype(float), w)
    axes = [{"y": y, "z": z, "o": o}[name] for name in layout]
    assert_close(computed(backend, axes, value, {A: x, WEIGHTS: w}), expected)


@pytest.mark.parametrize("name", ["f16", "bf16"])
@pytest.mark.parametrize("layouts", [("mk", "kn"), ("km", "nk")])
@pytest.mark.parametrize("sizes", [(152, 264, 648), (130, 131, 77)], ids=["aligned", "odd"])
def test_narrow_operands_are_summed_in_f32(backend, each_plan, name, layouts, sizes):
    if not backend.hardware.has_ptx and (name, layouts[0], sizes[0]) != ("f16", "mk", 130):
        pytest.skip("no tensor cores")
    axes = dict(zip("mnk", counters(*sizes), strict=True))
    shapes = ([axes[letter].extent.value for letter in layout] for layout in layouts)
    inputs = {Buffer(n, U16): normal(*shape).astype(DType[name].numpy) for n, shape in enumerate(shapes, 1)}
    sides = (formats.decode(load(b, at(*map(axes.get, order))), name) for b, order in zip(inputs, layouts, strict=True))
    value, result = dot(*sides, axes["k"]), [axes["m"], axes["n"]]
    expected = np.einsum(f"{','.join(layouts)}->mn", *(x.astype(float) for x in inputs.values()))
    compiled = routine(backend, result, value)
    for _ in each_plan(compiled):
        assert_close(computed(backend, result, value, inputs), expected)
    assert ("mma.sync" in compiled.source) == backend.hardware.has_ptx
    assert ("wgmma" in compiled.source) == backend.hardware.has_wgmma


def test_strided_f16_layers_of_dynamic_sizes_agree_with_the_reference(tmp_path):
    write_model(convnet(), tmp_path / "model.xml")
    assert twinfer.diff(tmp_path / "model.xml", devices=["GPU@f16"]).verdict == "match"
