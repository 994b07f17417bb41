"""The OpenCL matrix product template: every tile shape, with and without a split depth."""

import numpy as np
import pytest
from gpus import open_altered
from hand_kernels import OUT, SIZE, WEIGHTS, A, B, C, assert_close, at, computed, counters, dot, launch, normal

from twinfer.kernels.gpu import gemm, tiles
from twinfer.kernels.gpu.opencl.discovery import find_devices
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U8, U16, symbol
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import load

DEVICES = find_devices()
pytestmark = pytest.mark.skipif(not DEVICES, reason="no OpenCL device")


def as_a_large_gpu():
    return open_altered(emulated=False, compute_units=100, has_few_registers=False)


def routine(backend, axes, value):
    return backend.schedule(canonicalise(Kernel(tuple(axes), (Store(OUT, at(*axes), value),))).kernel)


@pytest.fixture
def backend(monkeypatch):
    """Uses the template however small the product is."""
    monkeypatch.setattr(tiles, "PLAIN", tiles.EMULATED if DEVICES[0].emulated else tiles.PLAIN)
    return as_a_large_gpu()


@pytest.mark.parametrize(
    ("tile", "in_bands"),
    [*((tile, False) for tile in (*tiles.PLAIN, tiles.FEW_REGISTERS[1])), (tiles.EMULATED[0], True)],
)
def test_each_tile_on_ragged_edges_with_a_split_depth(monkeypatch, tile, in_bands):
    if in_bands:  # as the sums of the largest tile for tensor cores must leave
        monkeypatch.setattr(gemm, "_MOST_STAGED_BYTES", tile.rows * tile.columns * 3)
    monkeypatch.setattr(tiles, "PLAIN", (tile,))
    monkeypatch.setattr(tiles, "_FINISH_NS", -1e9)
    backend, depth = as_a_large_gpu(), 2 * tile.depth + 4
    m, n, k = counters(SIZE, 36, depth)
    monkeypatch.setattr("twinfer.kernels.gpu.gemm_schedule._LEAST_SPLIT_DEPTH", depth)
    value = fn.maximum(dot(load(A, at(m, k)), load(WEIGHTS, at(n, k)), k) + load(C, n), 0.0)
    a, w, bias = normal(tile.rows - 3, depth), normal(36, depth), normal(36)
    assert routine(backend, [m, n], value).plan((len(a),))[0].splits == 2
    actual = computed(backend, [m, n], value, {A: a, WEIGHTS: w, C: bias}, len(a))
    assert_close(actual, np.maximum(a.astype(float) @ w.T + bias, 0))


def test_a_new_size_changes_the_tile_and_builds_nothing():
    backend = as_a_large_gpu()
    m, n, k = counters(SIZE, 128, 16)
    value, w = dot(load(A, at(m, k)), load(B, at(k, n)), k), normal(16, 128)
    builds, chosen = set(), set()
    for rows in (1, 200, 30_001):
        a = normal(rows, 16)
        assert_close(computed(backend, [m, n], value, {A: a, B: w}, rows), a.astype(float) @ w)
        builds.add(backend.builds)
        chosen.add(routine(backend, [m, n], value).plan((rows,))[0].grids[0].function)
    assert len(builds) == 1 < len(chosen)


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


def test_four_bit_weights_stay_compressed(backend):
    codes, scales, a = np.random.default_rng(0).integers(0, 16, (80, 96), np.uint8), normal(80, 3), normal(15, 96)
    m, n, g, k = counters(SIZE, 80, 3, 32)
    stored, scale = Buffer(2, U8, constant=True, nibbles=True), Buffer(3, F32, constant=True)
    value = dot(load(A, at(m, g, k)), (load(stored, at(n, g, k)).to(F32) - 8.0) * load(scale, at(n, g)), g, k)
    inputs = {A: a, stored: codes[:, ::2] | codes[:, 1::2] << 4, scale: scales}
    assert_close(computed(backend, [m, n], value, inputs, 15), a @ ((codes - 8.0) * scales.repeat(32, 1)).T)
    assert 0 < sum(relayout.size for relayout in routine(backend, [m, n], value).relayouts) < codes.size


@pytest.mark.parametrize("layouts", [("mk", "kn"), ("km", "nk")])
@pytest.mark.parametrize("tile", tiles.TENSOR, ids=lambda tile: f"{tile.rows}x{tile.columns}x{tile.depth}")
def test_f16_operands_are_summed_in_f32(monkeypatch, backend, tile, layouts):
    has_tensor_cores = backend.hardware.has_tensor_cores
    if not has_tensor_cores and tile is not tiles.TENSOR[0]:
        pytest.skip("no tensor cores")
    monkeypatch.setattr(tiles, "TENSOR", (tile,))
    sizes = {"m": 152, "n": 136, "k": 328}
    axes = dict(zip(sizes, counters(*sizes.values()), strict=True))
    inputs = {Buffer(n, U16): normal(*map(sizes.get, layout)).astype("f2") for n, layout in enumerate(layouts, 1)}
    sides = (
        formats.decode(load(b, at(*map(axes.get, layout))), "f16") for b, layout in zip(inputs, layouts, strict=True)
    )
    value, result = dot(*sides, axes["k"]), [axes["m"], axes["n"]]
    expected = np.einsum(f"{','.join(layouts)}->mn", *(x.astype(float) for x in inputs.values()))
    assert_close(computed(backend, result, value, inputs), expected)
    assert ("mma.sync" in routine(backend, result, value).source) == has_tensor_cores
