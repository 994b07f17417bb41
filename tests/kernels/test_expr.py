"""Fresh counters never clash, opcodes may be named by strings, and generated code does not depend on history."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hand_kernels

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, ZERO, const, fresh_carry, fresh_var
from twinfer.kernels.ir.opcodes import Opcode

_PRINT_SOURCES = """
import sys
from concurrent.futures import ThreadPoolExecutor
from hand_kernels import *
from twinfer.kernels.cpu.compiled import CpuKernel
from twinfer.kernels.cpu.target import host
from twinfer.kernels.ir.expr import U8

m, n, k = counters(SIZE, 80, 96)
codes, scales = Buffer(2, U8, constant=True, nibbles=True), Buffer(3, F32, constant=True)
int4 = dot(load(A, at(m, k)), load(codes, at(n, k)).to(F32) * load(scales, n * 3 + k // 32), k)
y, x, o, c, dy, dx = counters(SIZE, 20, 64, 64, 3, 3)
window = dot(load(A, ((y + dy) * 22 + x + dx) * 64 + c), load(WEIGHTS, at(o, c, dy, dx)), c, dy, dx)
kernels = [Kernel((m, n), (Store(OUT, at(m, n), int4),)), Kernel((y, x, o), (Store(OUT, at(y, x, o), window),))]
threads = int(sys.argv[1])
ordered = kernels if threads == 1 else kernels[::-1] * threads
with ThreadPoolExecutor(threads) as pool:
    sources = pool.map(lambda kernel: CpuKernel(kernel, host(), False).source, ordered)
print(*sorted(set(sources)))
"""


def test_fresh_counters_of_one_name_and_extent_differ():
    first, second = fresh_var("i", const(4)), fresh_var("i", const(4))
    assert first - second is not ZERO
    assert (first * 4 + second).free == {first, second}


def test_a_string_names_an_opcode():
    a, b = fresh_carry("a", F32), fresh_carry("b", F32)
    assert fn.binary("max", a, b) is fn.maximum(a, b)
    assert fn.binary("mod", a, b) is a % b
    assert fn.unary("exp", a).op is Opcode.EXP
    assert (a + b).op == "add"


def test_source_is_the_same_in_any_process_order_and_thread():
    def print_sources(threads):
        variables = {"TWINFER_MAX_CACHE_BYTES": "0", "TWINFER_CACHE": os.devnull, "PYTHONHASHSEED": str(threads)}
        variables["PYTHONPATH"] = str(Path(hand_kernels.__file__).parent)
        command = [sys.executable, "-c", _PRINT_SOURCES, str(threads)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout

    with ThreadPoolExecutor(2) as pool:
        alone, together = pool.map(print_sources, (1, 2))
    assert alone.count("define void") == 2
    assert alone == together
