"""Products with weights in each stored type, as the CPU streams them past a few rows or stages them for many."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from emulation import provide_processor
from hand_kernels import OUT, SIZE, WEIGHTS, A, assert_close, at, computed, counters, dot, normal

from twinfer.kernels.cpu.backend import CpuBackend
from twinfer.kernels.ir import formats
from twinfer.kernels.ir.expr import F32, I8, U8, U16
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.rewrite import load

COLUMNS, GROUP, GROUPS = 70, 32, 8
DEPTH = GROUP * GROUPS


def store_floats(name, n, k):
    values = normal(COLUMNS, DEPTH).astype({"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[name])
    if name == "f32":
        return load(WEIGHTS, at(n, k)), {WEIGHTS: values}, values
    buffer = replace(WEIGHTS, type=U16)
    return formats.decode(load(buffer, at(n, k)), name), {buffer: values}, values.astype(np.float32)


def store_codes(name, number, offset, *shape):
    bits = int(name[1])
    codes = np.random.default_rng(shape).integers(0, 1 << bits, shape, np.uint8)
    buffer = Buffer(number, I8 if name == "i8" else U8, constant=True, nibbles=bits == 4)
    code = load(buffer, offset).to(I8) << 4 >> 4 if name == "i4" else load(buffer, offset)
    values = codes.view(np.int8) << 8 - bits >> 8 - bits if name[0] == "i" else codes
    flat = codes.reshape(-1)
    return code.to(F32), {buffer: flat[::2] | flat[1::2] << 4 if bits == 4 else flat}, values.astype(np.float32)


def store_quantised(name, scale_type, n, k):
    group = n * GROUPS + k // GROUP
    code, inputs, values = store_codes(name, 2, at(n, k), COLUMNS, DEPTH)
    if name[0] == "u":
        zero, more, zeros = store_codes(name, 3, group, COLUMNS, GROUPS)
        code, inputs, values = code - zero, inputs | more, values - zeros.repeat(GROUP, 1)
    scales = normal(COLUMNS, GROUPS).astype(scale_type)
    buffer = Buffer(4, F32 if scale_type == "f4" else U16, constant=True)
    scale = load(buffer, group) if scale_type == "f4" else formats.decode(load(buffer, group), "f16")
    return code * scale, inputs | {buffer: scales}, values * scales.repeat(GROUP, 1)


@pytest.mark.parametrize(
    "stored",
    [
        "bf16",
        "u4 f2",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("f32", "f16", "u8 f2", "i8 f2", "i4 f2", "u4 f4")),
    ],
)
def test_a_row_has_the_same_bits_among_any_number_of_rows(stored):
    m, n, k = counters(SIZE, COLUMNS, DEPTH)
    weight, inputs, values = store_quantised(*stored.split(), n, k) if " " in stored else store_floats(stored, n, k)

    def multiply(rows, threads):
        value = dot(load(A, at(m, k)), weight, k)
        return computed(CpuBackend(threads, checked=True), [m, n], value, inputs | {A: rows}, len(rows))

    rows = np.concatenate([np.eye(DEPTH, dtype=np.float32), normal(256, DEPTH)])
    whole = multiply(rows, 3)
    np.testing.assert_array_equal(whole[:DEPTH], values.T)
    assert_close(whole, rows.astype(float) @ values.T)
    for count in (1, 2, 3, 7, 8, 9, 13):
        np.testing.assert_array_equal(multiply(rows[-count:], 1 + count % 2), whole[-count:])


@pytest.mark.parametrize("name", ["u4", "i8"])
def test_amx_takes_weights_that_stay_compressed(monkeypatch, name):
    backend = CpuBackend(3, checked=True, target=provide_processor(monkeypatch, "sapphirerapids"))
    m, n, k = counters(SIZE, COLUMNS, DEPTH)
    weight, inputs, values = store_quantised(name, "f2", n, k)
    x = replace(A, type=U16)
    value = dot(formats.decode(load(x, at(m, k)), "bf16"), formats.rounded(weight, "bf16"), k)
    rows = normal(70, DEPTH).astype(ml_dtypes.bfloat16)
    whole = computed(backend, [m, n], value, inputs | {x: rows}, 70)
    assert_close(whole, rows.astype(float) @ values.astype(ml_dtypes.bfloat16).astype(float).T)
    np.testing.assert_array_equal(computed(backend, [m, n], value, inputs | {x: rows[:1]}, 1), whole[:1])
    compiled = backend.schedule(canonicalise(Kernel((m, n), (Store(OUT, at(m, n), value),))).kernel)
    assert "tdpbf16ps" in compiled.source
    assert sum(relayout.size for relayout in compiled.relayouts) < 2 * values.size
