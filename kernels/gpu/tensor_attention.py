"""Fused attention on NVIDIA's tensor cores, for many queries whose operands are 16-bit floats.

    a work-group for each batch and 64 rows, and in it a warp for each 16:
        copy the queries to local memory
        for each span of 64 keys that some row attends to:
            copy its keys and values to local memory, and fetch the biases meanwhile
            multiply queries by keys, and turn the scores into weights where they lie, in registers
            round the weights to the operands' format, and multiply them by the values
        divide by each row's total weight, and store

A lane holds parts of two rows, eight apart, and of each a pair of columns in every eight.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from itertools import product

from twinfer.kernels.attention import EMPTY, Attention, Partial, larger, weigh
from twinfer.kernels.gpu.blocks import BlockCopier, PaddedBlock
from twinfer.kernels.gpu.dialect import BARRIER, Dialect
from twinfer.kernels.gpu.function import GpuFunction, finish_function
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.operands import Operand
from twinfer.kernels.gpu.tensor_cores import FORMATS, find_bits, load_fragments, multiply_fragments, take_bits
from twinfer.kernels.gpu.tiles import WARP, WIDEST_HEAD
from twinfer.kernels.gpu.writer import WHOLLY, Writer
from twinfer.kernels.ir import formats
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, U16, ZERO, Expr, const
from twinfer.kernels.ir.kernel import Kernel, Store
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import substituter

ROWS = 64
_SPAN = 64
_ITEMS = ROWS // 16 * WARP
_PARTS = tuple(product(range(2), range(2)))
"""A fragment of sums has these four places: the lower or the upper row, and the first or the second of the pair."""


def write_tensor_attention(
    kernel: Kernel, attention: Attention, hardware: Hardware, dialect: Dialect
) -> GpuFunction | None:
    """Return the function, which is launched for each batch and `ROWS` rows, or None if tensor cores cannot serve."""
    widths = attention.depth.extent.value, attention.column.extent.value
    if not hardware.has_ptx or any(width % 16 or width > WIDEST_HEAD for width in widths):
        return None
    query, factor = attention.query, const(1, F32)
    if query.op is Opcode.MUL:
        query, factor = sorted(query.args, key=lambda e: attention.depth not in e.free)
    for name in FORMATS if factor.free <= {attention.batch} else ():
        if all(find_bits(e, name) is not None for e in (query, attention.key, attention.value)):
            template = _Template(Writer(hardware, dialect), replace(attention, query=query), factor, name)
            return template.write(kernel) if template.local_bytes <= hardware.local_bytes else None
    return None


class _Template:
    def __init__(self, writer: Writer, attention: Attention, factor: Expr, format_name: str) -> None:
        self.writer, self.attention, self.factor, self.format_name = writer, attention, factor, format_name
        self.depth, self.width = attention.depth.extent.value, attention.column.extent.value
        self.query = Operand(attention.query, attention.row, [attention.depth])
        self.key = Operand(attention.key, attention.position, [attention.depth])
        self.value = Operand(attention.value, attention.column, [attention.position])
        self.queries = PaddedBlock(0, ROWS, self.depth, self.query.along_depth, 8)
        self.keys = PaddedBlock(self.queries.size, _SPAN, self.depth, self.key.along_depth, 8)
        self.values = PaddedBlock(self.keys.start + self.keys.size, self.width, _SPAN, self.value.along_depth, 8)
        self.local_bytes = 2 * (self.values.start + self.values.size)

    def write(self, kernel: Kernel) -> GpuFunction:
        writer, attention = self.writer, self.attention
        writer.declare_shared(self.local_bytes)
        self.item = item = writer.counter("item", "get_local_id(0)", _ITEMS)
        tile = writer.new_counter((attention.row.extent + ROWS - 1) // ROWS)
        writer.spread(writer.counter("group", "get_group_id(0)", None), [attention.batch, tile])
        self.wanted = [tile * ROWS + item // WARP * 16 + item // 4 % 8 + down for down in (0, 8)]
        self.rows = [substituter({attention.row: writer.clamp(row, attention.row.extent)}) for row in self.wanted]
        first, stop = self._find_keys(tile)
        copier = BlockCopier(writer, item, U16, partial(take_bits, format_name=self.format_name))
        copier.start(copier.list_copies(self.query, self.queries, tile, ZERO))
        writer.line(f"float sums[{self.width // 8}][4] = {{{{0}}}}, totals[2] = {{0}};")
        writer.line(f"float tops[2] = {{{writer(EMPTY.top)}, {writer(EMPTY.top)}}};")
        span = writer.new_counter((attention.position.extent + _SPAN - 1) // _SPAN)
        value = Operand(
            fn.where(attention.position < stop, attention.value, 0.0), attention.column, [attention.position]
        )
        with writer.loop(span, writer(first // _SPAN), end=(stop + _SPAN - 1) // _SPAN, unroll=1):
            copier.start(copier.list_copies(self.key, self.keys, span, ZERO))
            copier.start(copier.list_copies(value, self.values, ZERO, span))
            self._write_scores(span)
            self._write_weights()
            self._add_values()
            writer.line(BARRIER)
        writer.ptx("cp.async.wait_all;")  # with no span, the queries are still on their way
        self._write_results()
        stored = {store.buffer.id for store in kernel.stores}
        return finish_function("tensor_attention", writer, _ITEMS, kernel.buffers, stored, 4 if self.width <= 64 else 1)

    def _find_keys(self, tile: Expr) -> tuple[Expr, Expr]:
        """Return the range of the keys that any of the tile's rows attends to."""
        writer, attention = self.writer, self.attention
        bounds = []
        for bound, kind in ((attention.first, "min"), (attention.stop, "max")):
            if attention.row in bound.free:  # each warp takes all the rows, two to a lane
                rows = (writer.clamp(tile * ROWS + self.item % WARP + n, attention.row.extent) for n in (0, WARP))
                own = fn.combine(kind, *(substituter({attention.row: row})(bound) for row in rows))
                name = writer.declare("uint", writer(own), "bound")
                writer.line(f'asm volatile("redux.sync.{kind}.u32 %0, %0, -1;" : "+r"({name}));')
                bounds.append(writer.counter("keys", name, None))
            else:
                bounds.append(writer.counter("keys", bound, None))
        return bounds[0], bounds[1]

    def _write_scores(self, span: Expr) -> None:
        writer, attention, item = self.writer, self.attention, self.item
        eight = writer.new_counter(_SPAN // 8)

        def locate(across: int) -> Expr:
            return span * _SPAN + eight * 8 + item % 4 * 2 + across

        writer.line(f"float biases[{_SPAN // 8}][4], scores[{_SPAN // 8}][4] = {{{{0}}}};")
        with writer.loop(eight, unroll=WHOLLY):
            for n, (down, across) in enumerate(_PARTS):
                at_key = substituter({attention.position: writer.clamp(locate(across), attention.position.extent)})
                writer.line(f"biases[{writer(eight)}][{n}] = {writer(at_key(self.rows[down](attention.bias)))};")
        writer.ptx("cp.async.wait_all;")
        writer.line(BARRIER)
        k = writer.new_counter(self.depth)
        with writer.loop(k, step=16, unroll=WHOLLY):
            left = load_fragments(writer, self.queries, self.queries.place(item // WARP * 16, k), item, is_left=True)
            self._multiply("scores", left, self.keys, k)
        with writer.loop(eight, unroll=WHOLLY):
            for n, (down, across) in enumerate(_PARTS):
                name = f"scores[{writer(eight)}][{n}]"
                bias = (
                    attention.bias if attention.bias.is_const else writer.opaque(F32, f"biases[{writer(eight)}][{n}]")
                )
                masked = replace(attention, position=locate(across), bias=bias)
                score = masked.mask_score(writer.opaque(F32, name) * self.factor)
                writer.line(f"{name} = {writer(self.rows[down](score))};")

    def _multiply(self, sums: str, left: list[str], block: PaddedBlock, k: Expr | int) -> None:
        for across in range(0, block.extent, 16):
            right = load_fragments(self.writer, block, block.place(across, k), self.item, is_left=False)
            for half in range(2):
                names = [f"{sums}[{across // 8 + half}][{n}]" for n in range(4)]
                multiply_fragments(self.writer, self.format_name, names, left + right[2 * half : 2 * half + 2])

    def _write_weights(self) -> None:
        """Turn the scores into weights, and scale what has been added up so far to the new top scores."""
        writer = self.writer

        def read(text: str) -> Expr:
            return writer.opaque(F32, text)

        for down in range(2):
            top = writer.declare("float", f"tops[{down}]", "top")
            eight, places = writer.new_counter(_SPAN // 8), (2 * down, 2 * down + 1)
            with writer.loop(eight, unroll=WHOLLY):
                for n in places:
                    writer.line(f"{top} = {writer(larger(read(top), read(f'scores[{writer(eight)}][{n}]')))};")
            for distance in (1, 2):
                other = writer.declare("const float", f"shuffle_xor({top}, {distance})")
                writer.line(f"{top} = {writer(larger(read(top), read(other)))};")
            factor = writer(weigh(read(f"tops[{down}]"), read(top)))
            writer.line(f"tops[{down}] = {top}; totals[{down}] *= {factor};")
            writer.line(" ".join(f"sums[{j}][{n}] *= {factor};" for j in range(self.width // 8) for n in places))
            base = fn.where(read(top).eq(EMPTY.top), 0.0, read(top))
            with writer.loop(eight, unroll=WHOLLY):
                for name in (f"scores[{writer(eight)}][{n}]" for n in places):
                    power = writer((read(name) - base) * math.log2(math.e))  # the weight is to be rounded anyway
                    writer.line(f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({name}) : "f"({power}));')
                    writer.line(f"totals[{down}] += {name};")

    def _add_values(self) -> None:
        """Two fragments of sums, side by side, have the layout of one of a left operand."""
        writer = self.writer
        step = writer.new_counter(_SPAN // 16)
        with writer.loop(step, unroll=WHOLLY):
            words = []
            for half, down in _PARTS:
                names = (f"scores[{writer(step * 2 + half)}][{2 * down + across}]" for across in range(2))
                low, high = (writer(formats.encode(writer.opaque(F32, name), self.format_name)) for name in names)
                words.append(writer.declare("const uint", f"{low} | (uint){high} << 16", "word"))
            self._multiply("sums", words, self.values, step * 16)

    def _write_results(self) -> None:
        writer, attention = self.writer, self.attention
        for down, distance in product(range(2), (1, 2)):
            writer.line(f"totals[{down}] += shuffle_xor(totals[{down}], {distance});")
        eight = writer.new_counter(self.width // 8)
        with writer.loop(eight, unroll=WHOLLY):
            stores = []
            insides = [row < attention.row.extent for row in self.wanted]
            for n, (down, across) in enumerate(_PARTS):
                texts = f"tops[{down}]", f"totals[{down}]", f"sums[{writer(eight)}][{n}]"
                result = attention.finish(Partial(*(writer.opaque(F32, text) for text in texts)))
                at_column = substituter({attention.column: eight * 8 + self.item % 4 * 2 + across})
                for store in result.stores:
                    offset, value, mask = (at_column(self.rows[down](e)) for e in store[1:])
                    stores.append(Store(store.buffer, offset, value, mask & insides[down]))
            writer.store(stores)
