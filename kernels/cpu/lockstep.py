"""The template for a recurrence: a lockstep kernel, whose dots read what the round before has stored.

    for each round (a value of the serial counters):                       the threads meet after each
        for each unit of work (direction, block of columns, block of rows):
            for each tile of rows, for each vector of columns:
                for k:  accumulators[dot][row] += broadcast(left[row, k]) * right[dot][k, columns]
                apply the epilogue, which has every gate at hand, and store it

A thread takes the same columns in every round, so its share of the weights stays in its own cache. Every other
round takes them backwards, so that much of a share which is too large for that is still there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.module import ROUND, Module, StageLoops
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.cpu.weights import WeightPacker, find_packable
from twinfer.kernels.cpu.words import find_narrow, join_word
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import DOT, ONE, U16, Expr, fresh_carry, fresh_var
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import Rewriter, substituter, walk

_CHAINS = 4
"""A row has about this many accumulators, so that no multiply-add waits for the one before."""
_WEIGHTS_IN_A_UNIT = 1 << 16
_TILES_IN_A_UNIT = 4


def write_lockstep(module: Module, kernel: Kernel) -> StageLoops:
    """The dots must be of one depth, and the last axis must be their columns."""
    dots = [e for e in walk(kernel.roots, lambda e: e.holds & DOT) if e.op is Opcode.DOT]
    column = kernel.axes[-1] if dots else fresh_var("column", ONE)
    depth = dots[0].args[2] if dots else fresh_var("k", ONE)
    pairs = [[substituter({dot.args[2]: depth})(side) for side in dot.args[:2]] for dot in dots]
    in_weights = frozenset([column]).union(*(right.free for _, right in pairs))
    row = next((axis for axis in kernel.axes if axis not in in_weights), fresh_var("row", ONE))
    outer = [axis for axis in kernel.axes if axis not in (row, column)]

    columns, lanes = column.extent.value, module.target.lanes
    width = min(lanes * max(1, _CHAINS // max(1, len(dots))), 1 << (columns - 1).bit_length())
    packer = WeightPacker(kernel)
    weights = [e for _, right in pairs for e in find_packable(right) if column in e.free]
    in_a_word = (
        2 if indices.is_multiple(depth.extent, 2) and all(_is_bf16(right, weights, depth) for _, right in pairs) else 1
    )
    word = fresh_var("k_word", depth.extent // in_a_word)
    steps = [substituter({depth: word * in_a_word + n}) for n in range(in_a_word)]
    parts = {e: [at(e) for at in steps] for e in weights}
    words = {e: packer.pack(join_word(x) if x[1:] else x[0], column, [word], width) for e, x in parts.items()}
    halves = [
        Rewriter({e: (w >> 16 * n).to(e.type) if steps[1:] else w for e, w in words.items()})
        for n in (0, 1)[:in_a_word]
    ]
    unrolled = [[[at(left), at(half(right))] for left, right in pairs] for at, half in zip(steps, halves, strict=True)]
    sums = [fresh_carry(f"sum{n}", dot.type) for n, dot in enumerate(dots)]
    epilogue = replace(kernel, serial=()).map_roots(Rewriter(dict(zip(dots, sums, strict=True))))

    tallest = module.target.registers // (2 * _CHAINS)
    products = depth.extent.value * max(1, len(dots))
    block_width = max(1, _WEIGHTS_IN_A_UNIT // (products * width)) * width
    block_height = tallest * _TILES_IN_A_UNIT
    blocks = (column.extent + block_width - 1) // block_width, (row.extent + block_height - 1) // block_height
    counts = [*(axis.extent for axis in outer), *blocks]
    unit, top = fresh_var("unit", indices.product(counts)), fresh_var("top")
    *place, across, down = indices.unflatten(unit, counts)

    def write_tile(frame: Frame, _: object, height: int) -> None:
        code = frame.code

        def add_products(step: Frame, totals: Sequence[LlvmValue]) -> list[LlvmValue]:
            rows = [step.bind({row: top + n}) for n in range(height)]
            for operands in unrolled:
                factors = ((each.value(left), step.value(right)) for each in rows for left, right in operands)
                totals = [code.intrinsic("fmuladd", *pair, total) for pair, total in zip(factors, totals, strict=True)]
            return list(totals)

        zeros = [code.spread(code.literal(0, dot.type), width) for dot in dots] * height
        totals = iter(frame.sweep(word, (0, word.extent), 1, add_products, zeros))
        for n in range(height):
            write_stores(frame.bind({row: top + n, **{name: next(totals) for name in sums}}), epilogue)

    rounds = [counter.extent for counter in kernel.serial]
    with module.code.loop(module.begin, module.end) as loop:
        is_odd = Emitter(module).value((ROUND % 2).eq(1))
        frame = Emitter(module).bind({unit: module.code.select(is_odd, module.mirror(loop.counter), loop.counter)})
        frame = frame.bind(
            dict(zip((*outer, *kernel.serial), (*place, *indices.unflatten(ROUND, rounds)), strict=True))
        )
        span = across * block_width, fn.minimum((across + 1) * block_width, columns)
        start, stop = down * block_height, fn.minimum((down + 1) * block_height, row.extent)
        for height in (n for n in (tallest, 1) if n <= row.extent.high):
            end = start + (stop - start) // height * height
            with frame.loop(top, start, end, height) as tile:
                tile.sweep(column, span, width, partial(write_tile, height=height))
            start = end
    work = indices.product(axis.extent for axis in kernel.axes) * products // 8
    return StageLoops(unit.extent, work, relayouts=packer.relayouts, rounds=indices.product(rounds))


def _is_bf16(right: Expr, weights: Sequence[Expr], depth: Expr) -> bool:
    """Tell whether an operand is packed bf16. Two steps of it then share a word, and take one instruction each."""
    bits = find_narrow(right, U16)
    return bits is not None and bits in weights and depth in bits.free
