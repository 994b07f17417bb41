"""Chooses the template for a kernel, and holds its code."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from twinfer.kernels.attention import match_attention
from twinfer.kernels.backend import CompiledKernel
from twinfer.kernels.contraction import Contraction, match_contraction
from twinfer.kernels.cpu import packing
from twinfer.kernels.cpu.amx_attention import plan_tile_attention
from twinfer.kernels.cpu.attention import plan_attention
from twinfer.kernels.cpu.codegen_cache import KernelListing, fetch_listing
from twinfer.kernels.cpu.direct import write_direct
from twinfer.kernels.cpu.direct_matching import match_direct
from twinfer.kernels.cpu.gemm import write_gemm
from twinfer.kernels.cpu.jit import MachineCode
from twinfer.kernels.cpu.lockstep import write_lockstep
from twinfer.kernels.cpu.module import THREADS, Module, Writers
from twinfer.kernels.cpu.narrow import plan_narrow_product
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.sliding import StagedInput, match_convolution, pad_input
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.widening import widen_bytes, widen_floats
from twinfer.kernels.cpu.winograd import plan_winograd
from twinfer.kernels.ir.evaluate import compile_evaluator
from twinfer.kernels.ir.expr import ZERO
from twinfer.kernels.ir.kernel import Kernel

_CACHED_ARGUMENTS = 128
_building = threading.Lock()


class MeasuredStage(NamedTuple):
    """A stage is one pass of a launch. It starts when the one before has finished on every thread."""

    address: int
    units: int
    work: int
    scratch: int
    workspace: int
    rounds: int


class CpuKernel(CompiledKernel):
    def __init__(self, kernel: Kernel, target: Target, checked: bool) -> None:
        listing = fetch_listing(kernel, (target, checked), partial(_write_listing, kernel, target, checked))
        relayouts = tuple(relayout for stage in listing.stages for relayout in stage.relayouts)
        super().__init__(relayouts, listing.unused, "\n".join(listing.sources))
        self._listing = listing
        self._target = target
        self._symbols = [THREADS, *kernel.symbols]
        self.functions: list[MachineCode] = []

    def build(self) -> None:
        with _building:
            self.functions = self.functions or [MachineCode(source, self._target) for source in self._listing.sources]

    @cached_property
    def measure_stages(self) -> Callable[[tuple[int, ...]], list[MeasuredStage]]:
        """Return a function from the number of threads, followed by a launch's arguments, to the launch's stages."""
        symbols, workspace = self._symbols, self._listing.workspace
        stages = [
            (code.address, compile_evaluator([s.units, s.work, s.scratch, workspace, s.rounds]))
            for code, s in zip(self.functions, self._listing.stages, strict=True)
        ]

        @lru_cache(_CACHED_ARGUMENTS)
        def measure(arguments: tuple[int, ...]) -> list[MeasuredStage]:
            known = {symbol: arguments[symbol.value[0] + 1] for symbol in symbols}
            return [MeasuredStage(address, *evaluate(known)) for address, evaluate in stages]

        return measure


def _write_listing(kernel: Kernel, target: Target, checked: bool) -> KernelListing:
    writers, workspace = _choose_writers(kernel, target)
    modules = [Module(target, checked) for _ in writers]
    stages = [write(module) for write, module in zip(writers, modules, strict=True)]
    unused = frozenset(buffer.id for buffer in kernel.buffers).difference(*(module.touched for module in modules))
    return KernelListing([module.source() for module in modules], stages, unused, workspace)


def _choose_writers(kernel: Kernel, target: Target) -> Writers:
    if attention := match_attention(kernel):
        return plan_tile_attention(attention, target) or plan_attention(attention)
    if kernel.in_lockstep:
        return Writers([partial(write_lockstep, kernel=kernel)])
    product = match_contraction(kernel)
    if product and (writers := _plan_staged(widen_bytes(kernel, product, target), target)):
        return writers
    if direct := match_direct(kernel, target):
        return Writers([partial(write_direct, found=direct)])
    if product is None:
        return Writers([partial(write_nest, kernel=kernel)])
    if writers := plan_narrow_product(kernel, product, target):
        return writers
    window = match_convolution(kernel)
    if window and (copy := pad_input(kernel, window)) and (easier := match_contraction(copy.product)):
        return copy.precede(_plan_gemm(easier, target))
    if window and (writers := plan_winograd(kernel, product, window, target)):
        return writers
    if writers := _plan_staged(widen_floats(kernel, product), target):
        return writers
    return _plan_gemm(product, target)


def _plan_gemm(product: Contraction, target: Target) -> Writers:
    return Writers([partial(write_gemm, panel=packing.plan_panels(product, target))])


def _plan_staged(copy: StagedInput | None, target: Target) -> Writers | None:
    """Plan a copy of the left operand and then its product, unless that would need the workspace too."""
    if copy is None or (writers := _choose_writers(copy.product, target)).workspace is not ZERO:
        return None
    return copy.precede(writers)
