"""The attention template for AMX, where queries, keys and values are bf16.

    for each batch and 32 rows:                              a unit of work
        pack the batch's keys and values in scratch, unless the thread's last unit did
        for each 32 keys:      scores = queries @ keys
        for each row:          weights = exp(scores - their top), as bf16 in place of the scores
        for each 32 columns:   apply the epilogue to weights @ values

Keys that a row does not attend to add exact zeros, so its bits do not depend on the rows beside it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from twinfer.kernels.attention import NO_SCORE, Attention, Partial, larger, weigh
from twinfer.kernels.contraction import Contraction
from twinfer.kernels.cpu import access
from twinfer.kernels.cpu.attention import combine_vectors, reduce_lanes
from twinfer.kernels.cpu.emitter import Emitter
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.microkernels import Microkernel, Operands, list_microkernels
from twinfer.kernels.cpu.module import SCRATCH, Module, StageLoops, Writers
from twinfer.kernels.cpu.nests import write_stores
from twinfer.kernels.cpu.packing import count_parts, note_staged
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.tiles import FREE_SCRATCH, HEIGHT, SIDE, WORDS, Matrix, TileProduct, use_tiles
from twinfer.kernels.cpu.words import find_narrow
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, MEMORY, U16, U32, Expr, const, fresh_var, node
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, load

_KEYS = 2 * SIDE
"""This many keys are a panel of the first product, and a step of the second."""
_WEIGHTS = replace(SCRATCH, type=U16)
_EXP2 = (0.05500894, 0.24221106, 0.69328294, 1.0)
"""This polynomial is within 1.1e-4 of 2ˣ where |x| ≤ 0.5, which is a twentieth of a bf16's rounding."""
_ROUNDER = 1.5 * 2**23 + 127
"""Adding it leaves the nearest whole number in the low bits, biased as an exponent is."""
_UNIT, _FIRST_ROW, _LAST_ROW = map(fresh_var, ("unit", "first_row", "last_row"))
_KEY_STEPS = fresh_var("key_steps")
"""The rows of a unit attend to no more than this many times `_KEYS` keys."""


def plan_tile_attention(attention: Attention, target: Target) -> Writers | None:
    """Return the stage, if the processor has AMX and the operands suit it. Keys in a paged cache do not."""
    microkernel = next((m for m in list_microkernels(Operands.BF16, target) if m.multiply_add is None), None)
    unscaled, factor = attention.query, const(1, F32)
    if unscaled.op is Opcode.MUL and attention.depth not in unscaled.args[1].free:
        unscaled, factor = unscaled.args
    query, key, value = (find_narrow(e, U16) for e in (unscaled, attention.key, attention.value))
    if microkernel is None or query is None or key is None or value is None:
        return None
    if any(e.args[0].holds & MEMORY for e in accesses(key, value)):
        return None
    return Writers([_TileAttention(replace(attention, query=query, key=key, value=value), factor, microkernel).write])


class _TileAttention:
    def __init__(self, attention: Attention, factor: Expr, microkernel: Microkernel) -> None:
        self.attention = attention
        self.factor = factor

        def describe(column: Expr, depth: Expr, left: Expr, right: Expr) -> TileProduct:
            dot = node(Opcode.DOT, F32, (left, right, depth))
            parts = attention.batch, attention.row, column, (depth,), left, right
            return TileProduct(Contraction(attention.epilogue, dot, *parts), microkernel)

        self.scoring = describe(attention.position, attention.depth, attention.query, attention.key)
        self.sums = Matrix(SCRATCH, FREE_SCRATCH, const(2 * SIDE))
        self.statistics = Matrix(SCRATCH, self.sums.locate(HEIGHT), const(2))
        self.queries = Matrix(WORDS, self.statistics.locate(HEIGHT), self.scoring.row_words)
        score_words = count_parts(attention.position.extent, _KEYS) * _KEYS + SIDE
        self.scores = Matrix(SCRATCH, self.queries.locate(HEIGHT), score_words)
        self.weight_offset = self.scores.locate(attention.row - _FIRST_ROW) * 2 + attention.position
        self.mixing = describe(
            attention.column, attention.position, load(_WEIGHTS, self.weight_offset), attention.value
        )
        values_at = self.scores.locate(HEIGHT) + self.scoring.packed_words
        self.keys = self.scoring.locate_panel(WORDS, self.scores.locate(HEIGHT))
        self.values = self.mixing.locate_panel(WORDS, values_at)
        self.scratch = values_at + self.mixing.packed_words

    def write(self, module: Module) -> StageLoops:
        attention, rows = self.attention, self.attention.row.extent
        counts = [attention.batch.extent, count_parts(rows, HEIGHT)]
        batch, block = indices.unflatten(_UNIT, counts)
        span = {_FIRST_ROW: block * HEIGHT, _LAST_ROW: fn.minimum((block + 1) * HEIGHT, rows)}
        top = Emitter(module)
        with use_tiles(top, rows), module.code.loop(module.begin, module.end) as loop:
            unit = top.bind({_UNIT: loop.counter}).bind({attention.batch: batch, **span})
            unit, is_new = note_staged(unit, attention.batch)
            unit.when(is_new, self._pack_operands)
            unit = self._stage_queries(unit)
            self._write_scores(unit)
            with unit.loop(attention.row, _FIRST_ROW, _LAST_ROW) as row:
                self._write_weights(row)
            self._write_results(unit)
        pairs = attention.batch.extent * rows * attention.position.extent
        return StageLoops(indices.product(counts), pairs * SIDE, self.scratch)

    def _pack_operands(self, frame: Frame) -> None:
        for kernel in (self.scoring.pack_right(self.keys), self.mixing.pack_right(self.values)):
            panel, word, lane = kernel.axes
            with frame.loop(panel) as outer, outer.loop(word) as inner:
                for first in range(0, lane.extent.value, SIDE):
                    write_stores(inner.spread(lane, SIDE, inner.value(first)), kernel)

    def _stage_queries(self, frame: Frame) -> Frame:
        """Also find how many keys the rows attend to, and return a frame that knows it."""
        attention, code = self.attention, frame.code
        with code.loop(frame.value(_FIRST_ROW), frame.value(_LAST_ROW), 1, [code.index(0)]) as loop:
            row = frame.bind({attention.row: loop.counter})
            self.scoring.stage_row(row, self.queries.locate(attention.row - _FIRST_ROW))
            loop.carried = [code.intrinsic("smax", loop.carried[0], row.value(count_parts(attention.stop, _KEYS)))]
        return frame.bind({_KEY_STEPS: loop.carried[0]})

    def _write_scores(self, frame: Frame) -> None:
        panel = self.scoring.panel
        with frame.loop(panel, 0, _KEY_STEPS) as inner:
            scores = self.scores.shift(0, panel * _KEYS)
            self.scoring.multiply(inner, (_FIRST_ROW, _LAST_ROW), (self.queries, self.keys), scores)

    def _write_weights(self, frame: Frame) -> None:
        """Turn a row's scores into weights, and keep their top and their total."""
        attention, code = self.attention, frame.code
        position, own_row = attention.position, attention.row - _FIRST_ROW
        offset = self.scores.locate(own_row, position)
        keys = code.index(0), frame.value(_KEY_STEPS * _KEYS), _KEYS
        edge = None if indices.is_multiple(position.extent, _KEYS) else position.extent
        with code.loop(*keys, [code.spread(frame.value(NO_SCORE), _KEYS)]) as loop:
            inner = frame.spread(position, _KEYS, loop.counter, edge)
            scores = inner.value(attention.mask_score(load(SCRATCH, offset) * self.factor))
            if inner.lanes and inner.lanes.active:
                scores = code.select(inner.lanes.active, scores, inner.value(NO_SCORE))
            access.store(frame.spread(position, _KEYS, loop.counter), SCRATCH, offset, scores)
            loop.carried = [combine_vectors(frame, larger, loop.carried[0], scores)]
        top = reduce_lanes(frame, larger, loop.carried[0])
        with code.loop(*keys, [code.spread(code.literal(0, F32), _KEYS)]) as loop:
            inner = frame.spread(position, _KEYS, loop.counter)
            weights = combine_vectors(frame, partial(weigh, exp=_exp_roughly), inner.value(load(SCRATCH, offset)), top)
            inner, weight = inner.name_value(weights, F32)
            # A weight is at most 1, and a NaN among them spoils the total, so rounding needs no care.
            access.store(
                inner, _WEIGHTS, self.weight_offset, inner.value((fn.bitcast(weight, U32) + 0x8000 >> 16).to(U16))
            )
            loop.carried = [code.binary("fadd", loop.carried[0], weights)]
        for n, statistic in enumerate((top, reduce_lanes(frame, Expr.__add__, loop.carried[0]))):
            access.store(frame, SCRATCH, self.statistics.locate(own_row, n), statistic)

    def _write_results(self, frame: Frame) -> None:
        attention, mixing = self.attention, self.mixing
        own_row, first_column = attention.row - _FIRST_ROW, mixing.panel * mixing.width
        places = [self.statistics.locate(own_row, n) for n in range(2)]
        places.append(self.sums.locate(own_row, attention.column - first_column))
        kernel = attention.finish(Partial(*(load(SCRATCH, offset) for offset in places)))
        with frame.loop(mixing.panel) as inner:
            operands = self.scores._replace(buffer=WORDS), self.values
            mixing.multiply(inner, (_FIRST_ROW, _LAST_ROW), operands, self.sums, _KEY_STEPS)
            mixing.finish_panel(inner, (_FIRST_ROW, _LAST_ROW), kernel)


def _exp_roughly(exponent: Expr) -> Expr:
    """Return the exponential of a value from -80 to 0, only as precisely as bf16 needs."""
    shifted = fn.fma(exponent, math.log2(math.e), _ROUNDER)
    rest = fn.fma(exponent, math.log2(math.e), _ROUNDER - shifted)
    fraction = const(_EXP2[0], F32)
    for coefficient in _EXP2[1:]:
        fraction = fn.fma(fraction, rest, coefficient)
    return fraction * fn.bitcast(fn.bitcast(shifted, U32) << 23, F32)
