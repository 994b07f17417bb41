"""Runs the code for processors that this one is not, with their dot and tile instructions spelled out in plain IR.

Packing, staging and loops are the real ones. The definitions follow Intel's manual, but keep subnormal numbers.
"""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from twinfer.kernels.cpu import compiled
from twinfer.kernels.cpu.jit import ENTRY, MachineCode
from twinfer.kernels.cpu.target import host

OLDER_PROCESSORS = {"haswell": "+avx2,+fma,+f16c", "x86-64": ""}
_AVX512 = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq"
PROCESSORS = {
    "cooperlake": f"{_AVX512},+avx512vnni,+avx512bf16",
    "sapphirerapids": f"{_AVX512},+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16,+amx-int8",
}
_WORDS, _FLOATS = "<16 x i32>", "<16 x float>"
_CONFIGURATION = 8 * 1024
"""The tile registers' state is eight tiles, and then their configuration."""


def describe_older(name):
    """Return a processor whose code this one runs as it is."""
    if not host().has("avx2"):
        pytest.skip("this processor cannot run AVX2 code")
    return replace(host(), cpu=name, features=OLDER_PROCESSORS[name])


def describe_processor(name):
    return replace(host(), triple="x86_64-unknown-linux-gnu", cpu=name, features=PROCESSORS[name])


def provide_processor(monkeypatch, name):
    """Gives a target whose kernels run here: as they are if the host has all its features, and otherwise emulated."""
    if not all(host().has(feature[1:]) for feature in PROCESSORS[name].split(",")):
        monkeypatch.setattr(compiled, "MachineCode", lambda source, _: MachineCode(spell_out(source), host()))
    return describe_processor(name)


def spell_out(source):
    used = dict.fromkeys(re.findall(r"@llvm\.x86\.([\w.]+)\(", source))
    source = re.sub(r"declare .*@llvm\.x86\..*\n", "", source).replace("x bfloat>", "x i16>")
    source = re.sub(r"@llvm\.x86\.([\w.]+)\((\)?)", lambda m: f"@{m[1]}(ptr %tiles{m[2] or ', '}", source)
    source = re.sub(rf"(@{ENTRY}\(.*\n)", rf"\1%tiles = alloca [{_CONFIGURATION + 64} x i8], align 64\n", source)
    return "\n".join([source, *([_SHARED] if used else []), *[_DEFINITIONS[name] for name in used]])


def _repeat(name, count, body):
    """Gives a loop that runs at least once, with the counter %name."""
    return f"""br label %{name}.start
        {name}.start: br label %{name}.body
        {name}.body: %{name} = phi i64 [0, %{name}.start], [%{name}.next, %{name}.latch]
        {body}
        br label %{name}.latch
        {name}.latch: %{name}.next = add i64 %{name}, 1
        %{name}.more = icmp ult i64 %{name}.next, {count}
        br i1 %{name}.more, label %{name}.body, label %{name}.done
        {name}.done:"""


def _move_tile(name, target, source):
    copy = f"""%offset = mul i64 %r, %stride
        %memory = getelementptr i8, ptr %base, i64 %offset
        %row = call ptr @row(ptr %tiles, i8 %tile, i64 %r)
        call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 %bytes, i1 false)"""
    return f"""define internal void @{name}(ptr %tiles, i8 %tile, ptr %base, i64 %stride) {{
        %rows = call i64 @rows(ptr %tiles, i8 %tile)
        %bytes = call i64 @bytes(ptr %tiles, i8 %tile)
        {_repeat("r", "%rows", copy)}
        ret void }}"""


def _add_pairs():
    return f"""%a.low = shl {_WORDS} %a, splat (i32 16)
        %b.low = shl {_WORDS} %b, splat (i32 16)
        %a.high = and {_WORDS} %a, splat (i32 -65536)
        %b.high = and {_WORDS} %b, splat (i32 -65536)
        {" ".join(f"%{x}.f = bitcast {_WORDS} %{x} to {_FLOATS}" for x in ("a.low", "b.low", "a.high", "b.high"))}
        %high = fmul {_FLOATS} %a.high.f, %b.high.f
        %low = fmul {_FLOATS} %a.low.f, %b.low.f
        %half = fadd {_FLOATS} %sum, %high
        %result = fadd {_FLOATS} %half, %low"""


def _add_quads():
    steps = (
        f"""%a{n}.top = shl {_WORDS} %a, splat (i32 {24 - 8 * n})
        %b{n}.top = shl {_WORDS} %b, splat (i32 {24 - 8 * n})
        %a{n} = lshr {_WORDS} %a{n}.top, splat (i32 24)
        %b{n} = ashr {_WORDS} %b{n}.top, splat (i32 24)
        %product{n} = mul {_WORDS} %a{n}, %b{n}
        {after} = add {_WORDS} {before}, %product{n}"""
        for n, (before, after) in enumerate(pairwise(["%sum", "%sum1", "%sum2", "%sum3", "%result"]))
    )
    return "\n".join(steps)


def _multiply_vectors(name, sums, operands, add):
    return f"""define internal {sums} @{name}(ptr %tiles, {sums} %sum, {operands} %left, {operands} %right) #0 {{
        %a = bitcast {operands} %left to {_WORDS}
        %b = bitcast {operands} %right to {_WORDS}
        {add}
        ret {sums} %result }}"""


def _multiply_tiles(name, sums, add):
    step = f"""%at = getelementptr i32, ptr %left.row, i64 %k
        %word = load i32, ptr %at
        %first = insertelement {_WORDS} poison, i32 %word, i32 0
        %a = shufflevector {_WORDS} %first, {_WORDS} poison, {_WORDS} zeroinitializer
        %right.row = call ptr @row(ptr %tiles, i8 %right, i64 %k)
        %b = load {_WORDS}, ptr %right.row
        %sum = load {sums}, ptr %sums.row
        {add}
        store {sums} %result, ptr %sums.row"""
    row = f"""%left.row = call ptr @row(ptr %tiles, i8 %left, i64 %r)
        %sums.row = call ptr @row(ptr %tiles, i8 %sums, i64 %r)
        {_repeat("k", "%depth", step)}"""
    return f"""define internal void @{name}(ptr %tiles, i8 %sums, i8 %left, i8 %right) {{
        %rows = call i64 @rows(ptr %tiles, i8 %sums)
        %depth = call i64 @rows(ptr %tiles, i8 %right)
        {_repeat("r", "%rows", row)}
        ret void }}"""


def _read_field(name, scalar, start):
    return f"""define internal i64 @{name}(ptr %tiles, i8 %tile) {{
        %fields = getelementptr i8, ptr %tiles, i64 {_CONFIGURATION + start}
        %at = getelementptr {scalar}, ptr %fields, i8 %tile
        %field = load {scalar}, ptr %at
        %wide = zext {scalar} %field to i64
        ret i64 %wide }}"""


_SHARED = f"""define internal ptr @row(ptr %tiles, i8 %tile, i64 %r) {{
    %at = getelementptr [16 x [64 x i8]], ptr %tiles, i8 %tile, i64 %r
    ret ptr %at }}
    {_read_field("rows", "i8", 48)}
    {_read_field("bytes", "i16", 16)}"""
_DEFINITIONS = {
    "ldtilecfg": f"""define internal void @ldtilecfg(ptr %tiles, ptr %from) {{
        %to = getelementptr i8, ptr %tiles, i64 {_CONFIGURATION}
        call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 64, i1 false)
        ret void }}""",
    "tilerelease": "define internal void @tilerelease(ptr %tiles) { ret void }",
    "tilezero": """define internal void @tilezero(ptr %tiles, i8 %tile) {
        %at = call ptr @row(ptr %tiles, i8 %tile, i64 0)
        call void @llvm.memset.p0.i64(ptr %at, i8 0, i64 1024, i1 false)
        ret void }""",
    "tileloadd64": _move_tile("tileloadd64", "%row", "%memory"),
    "tilestored64": _move_tile("tilestored64", "%memory", "%row"),
    "tdpbf16ps": _multiply_tiles("tdpbf16ps", _FLOATS, _add_pairs()),
    "tdpbusd": _multiply_tiles("tdpbusd", _WORDS, _add_quads()),
    "avx512bf16.dpbf16ps.512": _multiply_vectors("avx512bf16.dpbf16ps.512", _FLOATS, "<32 x i16>", _add_pairs()),
    "avx512.vpdpbusd.512": _multiply_vectors("avx512.vpdpbusd.512", _WORDS, _WORDS, _add_quads()),
}
