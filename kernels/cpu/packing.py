"""Packs or stages a GEMM's right operand, a panel of columns and a K block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from twinfer.kernels.backend import Relayout
from twinfer.kernels.contraction import Contraction, pack_weights
from twinfer.kernels.cpu import access, reductions
from twinfer.kernels.cpu.code import LlvmValue
from twinfer.kernels.cpu.dequantisation import simplify_dequantisation
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.memory import CACHE_LINE
from twinfer.kernels.cpu.microkernels import FMA, Microkernel
from twinfer.kernels.cpu.module import SCRATCH
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import BOOL, I32, ONE, U8, ZERO, Expr, Like, const, fresh_var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, load, mask_accesses, substituter, walk

_K_BLOCK_VALUES = 1 << 16
_SMALL_BYTES = 1 << 18
_PAGE = _STREAMED_K_BLOCK_BYTES = 1 << 12
_LONGEST_UNROLLED = 4
_CODES_IN_A_WORD = 8

DepthStep = Callable[[Frame, Expr, Sequence[LlvmValue]], Sequence[LlvmValue]]
"""A step of K gets the right operand there and the carried values, and returns the next step's."""


def plan_panels(product: Contraction, target: Target) -> Panel:
    """Cut the right operand into panels. Weights are packed as they are stored, so compressed ones stay so."""
    number, lane = _make_counters(product.column.extent, target)
    if not product.can_pack:
        return Panel(product, number, lane, target.lanes, ())
    return pack_stored(product, number, lane, target.lanes)


def pack_stored(product: Contraction, number: Expr, lane: Expr, lanes: int, unrolled: int = 1) -> Panel:
    """Pack weights as they are stored. At least `unrolled` steps of K, which must divide it, are taken at a time."""
    product = _split_groups(product, unrolled)
    right, relayouts = pack_weights(product, lane, number, I32)
    product, inner = replace(product, right=right), product.depth[-1]
    place = (inner % _CODES_IN_A_WORD * 4).to(I32)
    if indices.is_multiple(inner.extent, _CODES_IN_A_WORD) and place in set(walk([right])):
        unrolled = _CODES_IN_A_WORD
    if unrolled == 1:
        return Panel(product, number, lane, lanes, relayouts)
    product = _split_depth(product, unrolled)
    return Panel(product, number, lane, lanes, relayouts, unrolled=product.depth[-1])


def pack_computed(product: Contraction, rights: Sequence[Expr], buffer_id: int, target: Target) -> Panel:
    """Pack the values of the right operand, in terms of one constant: one expression, or one for each batch."""
    number, lane = _make_counters(product.column.extent, target)
    buffer = Buffer(buffer_id, rights[0].type, constant=True)
    column = number * lane.extent + lane
    batches = [product.batch] if product.batch in rights[0].free else []
    axes = (*batches, number, *product.depth, lane)
    extents = [axis.extent for axis in axes]
    offset = indices.flatten(axes, extents)
    size = indices.product(extents).value
    placed = substituter({product.column: column})
    inside = column < product.column.extent
    stores = tuple(Store(buffer, offset + n * size, mask_accesses(placed(e), inside)) for n, e in enumerate(rights))
    source = accesses(*rights)[0].value.id
    relayout = Relayout(
        source, canonicalise(Kernel(axes, stores)).kernel, len(rights) * size * buffer.type.numpy.itemsize
    )
    right = load(buffer, offset + product.batch * size if len(rights) > 1 else offset)
    return Panel(replace(product, right=right), number, lane, target.lanes, (relayout,))


def note_staged(frame: Frame, number: Expr) -> tuple[Frame, Expr]:
    """Note which part of an operand the thread's scratch is to hold. Return the condition that it held another."""
    note = frame.value(number + 1)
    return frame.name_value(frame.code.binary("icmp ne", frame.module.swap_note(note), note), BOOL)


def count_parts(size: Expr, part: Like) -> Expr:
    return (size - 1) // fn.maximum(part, 1) + 1


def widest(target: Target) -> int:
    return target.registers // 8 * target.lanes


def _make_counters(columns: Expr, target: Target) -> tuple[Expr, Expr]:
    """Return counters of the panels and of the columns in one: as many as registers allow, unless lanes go idle."""
    widths = range(widest(target), 0, -target.lanes)

    def cost(width: int) -> float:
        return -(-columns.value // width) * width * (1 + (target.lanes / width) ** 2 / 4)

    width = min(widths, key=cost) if columns.is_const else widths[0]
    return fresh_var("panel", (columns + width - 1) // width), fresh_var("panel_column", const(width))


def _split_groups(product: Contraction, unrolled: int) -> Contraction:
    """Give the groups of quantised weights their own counter, so that a group's scale is stored and read once."""
    inner = product.depth[-1]
    sizes = {e.args[1].value for e in walk([product.right]) if e.op is Opcode.FLOORDIV and e.args[0] is inner}
    size = math.gcd(*sizes)
    if size <= _LONGEST_UNROLLED or size % unrolled or not indices.is_multiple(inner.extent, size):
        return product
    return _split_depth(product, size)


def _split_depth(product: Contraction, size: int) -> Contraction:
    *outer, inner = product.depth
    group = fresh_var(f"group{len(outer)}", inner.extent // size)
    member = fresh_var(f"member{len(outer)}", const(size))
    split = substituter({inner: group * size + member})
    return replace(product, depth=(*outer, group, member), left=split(product.left), right=split(product.right))


@dataclass(frozen=True)
class Panel:
    product: Contraction
    """If there are relayouts, the product's right operand reads them, in terms of `number` and `lane`."""
    number: Expr
    """This counts the panels."""
    lane: Expr
    """This counts the columns in a panel."""
    lanes: int
    relayouts: tuple[Relayout, ...]
    given_k_block_length: int = 0
    given_k_block: Expr | None = None
    microkernel: Microkernel = FMA
    unrolled: Expr | None = None
    """This depth counter, if there is one, is always unrolled: it runs over the elements in a word."""
    is_streamed: bool = False
    """This says whether so few rows meet the weights that fetching them takes most of the time."""

    @property
    def count(self) -> Expr:
        return self.number.extent

    @property
    def right(self) -> Expr:
        return self.product.right

    @property
    def is_small(self) -> bool:
        """Tell whether all the panels stay in the cache together, so that the rows need be read only once."""
        return self.is_ready and self.relayouts[0].size <= _SMALL_BYTES

    @property
    def width(self) -> int:
        return self.lane.extent.value

    @property
    def is_ready(self) -> bool:
        """Tell whether the packed weights can be multiplied as they are."""
        return bool(self.relayouts) and self.right.op is Opcode.LOAD

    @property
    def is_compressed(self) -> bool:
        return bool(self.relayouts) and not self.is_ready

    @property
    def columns(self) -> tuple[Expr, Expr]:
        first = self.number * self.lane.extent
        return first, fn.minimum(first + self.lane.extent, self.product.column.extent)

    @cached_property
    def k_block(self) -> Expr:
        """Return the counter of K blocks. There is one even if there is no depth."""
        if self.given_k_block is not None:
            return self.given_k_block
        return fresh_var(
            "k_block", fn.maximum((self.product.depth[0].extent + self._k_block_length - 1) // self._k_block_length, 1)
        )

    @property
    def staging_size(self) -> Expr:
        return self._inner_steps * self._k_block_length * self.lane.extent

    def staged_offset(self, lane: Expr) -> Expr:
        return self._step * self.lane.extent + lane

    def vectors(self, frame: Frame) -> list[Frame]:
        """Return a frame for each register's worth of the panel's columns."""
        firsts = range(0, self.width, self.lanes)
        return [frame.spread(self.lane, self.lanes, frame.value(first)) for first in firsts]

    def over_k_block(
        self, frame: Frame, step: DepthStep, carried: Sequence[LlvmValue], tile: tuple[Expr, Expr] | None = None
    ) -> Sequence[LlvmValue]:
        """Take each step of a K block. In tile i of n, also prefetch that share of the next K block."""

        def nested(
            frame: Frame, counters: Sequence[Expr], right: Expr, carried: Sequence[LlvmValue]
        ) -> Sequence[LlvmValue]:
            if not counters:
                if tile is not None:
                    self._prefetch(frame, *tile)
                return step(frame, simplify_dequantisation(right), carried)
            counter, *rest = counters
            is_short = counter.extent.is_const and counter.extent.value <= _LONGEST_UNROLLED
            if counter is self.unrolled or (
                is_short and not rest and (len(self.product.depth) > 1 or self.k_block.extent is ONE)
            ):
                for position in map(const, range(counter.extent.value)):
                    carried = nested(
                        frame.bind({counter: position}), rest, substituter({counter: position})(right), carried
                    )
                return carried
            span = self._span(counter)
            return frame.sweep(counter, span, 1, lambda inner, values: nested(inner, rest, right, values), carried)

        return nested(frame, self.product.depth, self.right, carried)

    def stream(self) -> Panel:
        """Return the panel for very few rows. Its K blocks are short, so that it is prefetched only a little ahead."""
        length = _STREAMED_K_BLOCK_BYTES // max(1, self._measure_step(self._streams[0]))
        return replace(self, given_k_block_length=max(1, length), is_streamed=True)

    def prefetch_scales(self, frame: Frame) -> None:
        """Prefetch the scales and zero points that follow those of the K block."""
        outer = self.product.depth[0]
        for e in self._streams[1:]:
            size = self._measure_step(e) * self._k_block_length or self.width * e.type.numpy.itemsize
            start = self._locate(e, self._span(outer)[0])
            access.prefetch(frame, replace(e.value, type=U8), start + size, min(size, _STREAMED_K_BLOCK_BYTES))

    def merge_depth(self) -> Panel:
        """Return the panel with one K counter. Once it is staged, those that decompression split off only cost time."""
        depth, steps = self.product.depth, self._inner_steps
        if len(depth) == 1 or not self.is_compressed or not steps.is_const:
            return self
        joint = fresh_var("k", depth[0].extent * steps)
        merge = substituter(dict(zip(depth, indices.unflatten(joint, [c.extent for c in depth]), strict=True)))
        product = replace(self.product, depth=(joint,), left=merge(self.product.left), right=merge(self.right))
        if any(e.op in (Opcode.FLOORDIV, Opcode.MOD) and joint in e.free for e in walk([product.left])):
            return self
        return replace(
            self, product=product, given_k_block_length=self._k_block_length * steps.value, given_k_block=self.k_block
        )

    def stage(self, frame: Frame) -> None:
        """Compute the K block into scratch memory."""
        column = self.product.column

        def copy_packed(step: Frame, right: Expr, _: Sequence[LlvmValue]) -> Sequence[LlvmValue]:
            for vector in self.vectors(step):
                access.store(vector, SCRATCH, self.staged_offset(self.lane), vector.value(right))
            return ()

        def copy_columns(step: Frame, right: Expr, _: Sequence[LlvmValue]) -> Sequence[LlvmValue]:
            offset = self.staged_offset(column - self.columns[0])
            width = reductions.lane_width(column, [right], self.lanes)
            return step.sweep(
                column, self.columns, width, lambda f, _: access.store(f, SCRATCH, offset, f.value(right))
            )

        if self._runs_along_depth:
            self._stage_transposed(frame)
        else:
            self.over_k_block(frame, copy_packed if self.relayouts else copy_columns, ())

    @property
    def _runs_along_depth(self) -> bool:
        """Tell whether the right operand is contiguous along K, as the keys of attention are."""
        depth, lanes = self.product.depth, self.lanes
        if self.relayouts or len(depth) > 1 or not indices.is_multiple(depth[0].extent, lanes):
            return False
        along = reductions.strides(self.right, depth[0], lanes)
        return set(along) == {ONE} and reductions.lane_width(depth[0], [self.right], lanes) == lanes

    def _stage_transposed(self, frame: Frame) -> None:
        """Transpose squares of the operand in registers, which is several times faster than gathering."""
        (counter,) = self.product.depth
        column, lanes = self.product.column, self.lanes
        left_edge, top = fresh_var("left_edge"), fresh_var("top")
        with (
            frame.loop(left_edge, *self.columns, lanes) as strip,
            strip.loop(top, *self._span(counter), lanes) as square,
        ):
            along = square.spread(counter, lanes, square.value(top))
            sources = [fn.minimum(left_edge + n, column.extent - 1) for n in range(lanes)]
            rows = frame.code.transposed([along.bind({column: n}).value(self.right) for n in sources])
            across = square.spread(self.lane, lanes, square.value(left_edge - self.columns[0]))
            for n, row in enumerate(rows):
                access.store(across.bind({counter: top + n}), SCRATCH, self.staged_offset(self.lane), row)

    @cached_property
    def _inner_steps(self) -> Expr:
        return indices.product(counter.extent for counter in self.product.depth[1:])

    @cached_property
    def _k_block_length(self) -> int:
        """Return how many values of the first depth counter a K block takes."""
        if self.given_k_block_length:
            return self.given_k_block_length
        extent, inner = self.product.depth[0].extent, self._inner_steps
        values = _K_BLOCK_VALUES * (1 if self.is_ready else 2)  # a ready K block shares the cache with the next
        most = max(1, values // (self.width * max(inner.value, 1))) if inner.is_const else 1
        if not extent.is_const or extent.value <= most:
            return max(1, int(min(extent.high, most)))
        even = math.ceil(extent.value / math.ceil(extent.value / most))
        return even if len(self.product.depth) > 1 else -(-even // self.lanes) * self.lanes

    def _span(self, counter: Expr) -> tuple[Expr | int, Expr]:
        if counter is not self.product.depth[0] or self.k_block.extent is ONE:
            return 0, counter.extent
        return self.k_block * self._k_block_length, fn.minimum(
            (self.k_block + 1) * self._k_block_length, counter.extent
        )

    @cached_property
    def _step(self) -> Expr:
        """Return the position of a step within its K block."""
        depth = self.product.depth
        return indices.flatten([depth[0] - self._span(depth[0])[0], *depth[1:]], [c.extent for c in depth])

    @cached_property
    def _streams(self) -> list[Expr]:
        """Return the loads of packed constants: first the weights themselves, and then any scales and zero points."""
        packed = [e for e in accesses(self.right) if self.lane in e.args[0].free] if self.relayouts else []
        return sorted(packed, key=lambda e: -len(e.free))

    def _locate(self, stream: Expr, position: Expr | int) -> Expr:
        """Return the byte at which a packed constant reaches this value of the first depth counter."""
        depth = self.product.depth
        index = {self.lane: ZERO, **dict.fromkeys(depth, ZERO), depth[0]: fn.as_expr(position)}
        return substituter(index)(stream.args[0]) * stream.type.numpy.itemsize

    def _measure_step(self, stream: Expr) -> int:
        """Return how many bytes of a packed constant there are for each value of the first depth counter."""
        return int((self._locate(stream, _CODES_IN_A_WORD) - self._locate(stream, 0)).high) // _CODES_IN_A_WORD

    def _prefetch(self, frame: Frame, tile: Expr, tiles: Expr) -> None:
        """Prefetch the next K block's weights, which costs nothing when it is spread over this block's work."""
        if not self._streams or self.product.depth[0] not in self._streams[0].free:
            return
        stream = self._streams[0]
        start, stop = (self._locate(stream, edge) for edge in self._span(self.product.depth[0]))
        lines = max(1, self._measure_step(stream) // (self._inner_steps.value * CACHE_LINE)) if self.is_streamed else 1
        count = self._inner_steps * self._k_block_length * lines
        stride = fn.minimum((stop - start - 1) // (count * tiles) + 1, CACHE_LINE)
        for line in range(lines):
            position = self._step * lines + line
            if self.is_streamed and tiles is ONE:
                size = self._measure_step(stream) // (self._inner_steps.value * lines)
                ahead = _alternate_pages(start + position * size)
            else:
                ahead = stop + (tile * count + position) * stride
            access.prefetch(frame, replace(stream.value, type=U8), ahead)


def _alternate_pages(byte: Expr) -> Expr:
    """Return what to prefetch on reaching a byte: the next two pages, a line of each in turn.

    The processor's own prefetcher runs ahead within each page, so two at once keep more lines in flight.
    """
    pair, line = byte // (2 * _PAGE), byte % (2 * _PAGE) // CACHE_LINE
    return (pair + 1) * 2 * _PAGE + line % 2 * _PAGE + line // 2 * CACHE_LINE
