"""Chooses the template for a kernel, and holds its code."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache, cachedmethod

from twinfer.kernels.attention import match_attention
from twinfer.kernels.backend import CompiledKernel
from twinfer.kernels.contraction import match_contraction
from twinfer.kernels.cpu import packing
from twinfer.kernels.cpu.amx_attention import plan_tile_attention
from twinfer.kernels.cpu.attention import plan_attention
from twinfer.kernels.cpu.codegen_cache import KernelListing, fetch_listing
from twinfer.kernels.cpu.direct import match_direct, write_direct
from twinfer.kernels.cpu.gemm import write_gemm
from twinfer.kernels.cpu.jit import MachineCode
from twinfer.kernels.cpu.lockstep import write_lockstep
from twinfer.kernels.cpu.module import THREADS, Module, Writers
from twinfer.kernels.cpu.narrow import plan_narrow_product
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.sliding import match_convolution, pad_input
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.winograd import plan_winograd
from twinfer.kernels.ir.evaluate import compile_evaluator
from twinfer.kernels.ir.expr import Expr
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
        self._measured: LRUCache[object, list[MeasuredStage]] = LRUCache(_CACHED_ARGUMENTS)
        self._lock = threading.Lock()
        self.functions: list[MachineCode] = []

    def build(self) -> None:
        with _building:
            self.functions = self.functions or [MachineCode(source, self._target) for source in self._listing.sources]

    @cachedmethod(attrgetter("_measured"), key=lambda _, arguments: arguments, lock=attrgetter("_lock"))
    def measure_stages(self, arguments: tuple[int, ...]) -> list[MeasuredStage]:
        """Return the stages of a launch, given the number of threads followed by the launch's arguments."""
        known = {symbol: arguments[symbol.value[0] + 1] for symbol in self._symbols}
        stages = zip(self.functions, self._evaluators, strict=True)
        return [MeasuredStage(code.address, *measure(known)) for code, measure in stages]

    @cached_property
    def _evaluators(self) -> list[Callable[[dict[Expr, int]], list[int]]]:
        workspace = self._listing.workspace
        return [compile_evaluator([s.units, s.work, s.scratch, workspace, s.rounds]) for s in self._listing.stages]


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
    if direct := match_direct(kernel):
        return Writers([partial(write_direct, found=direct)])
    product = match_contraction(kernel)
    if product is None:
        return Writers([partial(write_nest, kernel=kernel)])
    if writers := plan_narrow_product(kernel, product, target):
        return writers
    window = match_convolution(kernel)
    if window and (copy := pad_input(kernel, window)) and (easier := match_contraction(copy.product)):
        middle = partial(write_gemm, panel=packing.plan_panels(easier, target))
        return Writers([partial(write_nest, kernel=copy.before), middle], copy.workspace)
    if window and (writers := plan_winograd(kernel, product, window, target)):
        return writers
    return Writers([partial(write_gemm, panel=packing.plan_panels(product, target))])
