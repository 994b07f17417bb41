"""Recognises the convolutions that the direct template is quicker for: depthwise ones, and those with few weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from twinfer.kernels.contraction import sides
from twinfer.kernels.cpu.microkernels import FMA, Microkernel, Operands, list_microkernels
from twinfer.kernels.cpu.padding import drop_padding_choice
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.weights import can_pack
from twinfer.kernels.cpu.words import find_narrow, is_widened_byte, join_word
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import F32, LOOP, ONE, Expr, bound_by, fresh_var
from twinfer.kernels.ir.kernel import Kernel
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, substituter, walk

_MOST_TAPS = 81
_WIDEST_DENSE_WINDOW = 7
_MOST_DENSE_WORDS = 1 << 15
"""Every tile reads all the weights, so they must stay near. More are better off with the GEMM's panels."""
_FEWEST_CHANNELS = 4


@dataclass(frozen=True)
class DirectConvolution:
    """The kernel's last axis is the output channel, and the one before it runs along a row."""

    kernel: Kernel
    dot: Expr
    pixel: Expr
    weight: Expr
    depth: Sequence[Expr]
    """A dense convolution has its input channel first."""
    microkernel: Microkernel = FMA

    @property
    def along(self) -> Expr:
        return self.kernel.axes[-2]

    @property
    def channel(self) -> Expr:
        return self.kernel.axes[-1]

    @property
    def is_depthwise(self) -> bool:
        return self.channel in self.pixel.free

    @property
    def loops(self) -> tuple[Sequence[Expr], Sequence[Expr]]:
        """Return the depth counters that are looped over, with the input channel last, and those that are unrolled."""
        first, *taps = self.depth
        return ((), self.depth) if self.is_depthwise else ((*taps[:-1], first), taps[-1:])


def match_direct(kernel: Kernel, target: Target) -> DirectConvolution | None:
    found = _match_sum(kernel)
    if found is None:
        return None
    if found.is_depthwise:
        strides = (indices.linear(e.args[0], found.channel) for e in accesses(found.pixel))
        is_contiguous = all(line and line[0] is ONE for line in strides)
        return found if is_contiguous and _count_points(found.depth) <= _MOST_TAPS else None
    if len(kernel.axes) < 3 or not can_pack(found.weight) or _count_points(found.loops[1]) > _WIDEST_DENSE_WINDOW:
        return None
    found = _join_rows(found)
    found = found if found.pixel.op is Opcode.LOAD else _join_bytes(found, target)
    return found if found and _count_points([found.channel, *found.depth]) <= _MOST_DENSE_WORDS else None


def _match_sum(kernel: Kernel) -> DirectConvolution | None:
    """Match a kernel whose one loop is a dot with constant weights for each value of its last axis."""
    loops = [e for e in walk(kernel.roots, lambda e: e.holds & LOOP) if bound_by(e)]
    if len(loops) != 1 or loops[0].op is not Opcode.DOT or loops[0].type is not F32 or kernel.serial:
        return None
    if len(kernel.axes) < 2 or any(e.value == kernel.stores[0].buffer for e in accesses(*kernel.roots)):
        return None
    (dot,) = loops
    pixel, weight = sides(dot)
    found = DirectConvolution(kernel, dot, drop_padding_choice(pixel), weight, dot.args[2:])
    if weight.free != {found.channel, *found.depth} or not all(counter.extent.is_const for counter in weight.free):
        return None
    is_wide = found.channel.extent.value >= _FEWEST_CHANNELS
    return found if is_wide and found.along in pixel.free and all(map(can_pack, accesses(weight))) else None


def _join_rows(found: DirectConvolution) -> DirectConvolution:
    """Make one long row of all the pixels of a pointwise convolution, if no index then needs a division."""
    kernel, row = found.kernel.merge_axes(found.kernel.axes[:-1])
    if any(e.op in (Opcode.FLOORDIV, Opcode.MOD) and row in e.free for e in walk(kernel.roots)):
        return found
    return _match_sum(kernel) or found


def _join_bytes(found: DirectConvolution, target: Target) -> DirectConvolution | None:
    """Return a product of bytes as one of words, if vectors and not AMX's tiles are to multiply them."""
    operands = Operands.SHORTS if is_widened_byte(found.pixel) else Operands.BYTES
    channel, *taps = found.depth
    count, microkernels = operands.in_a_word, list_microkernels(operands, target)
    pixel, weight = find_narrow(found.pixel, operands.left), find_narrow(found.weight, operands.right)
    if pixel is None or weight is None or channel.extent.value % count:
        return None
    if not microkernels or microkernels[0].multiply_add is None:
        return None
    word = fresh_var("channel_word", channel.extent // count)
    pixel, weight = (
        join_word([substituter({channel: word * count + n})(e) for n in range(count)]) for e in (pixel, weight)
    )
    is_one_load = len(accesses(pixel)) == 1
    return (
        replace(found, pixel=pixel, weight=weight, depth=(word, *taps), microkernel=microkernels[0])
        if is_one_load
        else None
    )


def _count_points(counters: Sequence[Expr]) -> int:
    return math.prod(counter.extent.value for counter in counters)
