"""Chooses a kernel's schedule, and holds its code."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from twinfer.kernels.backend import CompiledKernel
from twinfer.kernels.contraction import match_contraction
from twinfer.kernels.cpu import panels
from twinfer.kernels.cpu.jit import Function
from twinfer.kernels.cpu.listings import Listing, kept_listing
from twinfer.kernels.cpu.module import THREADS, Module, Writers
from twinfer.kernels.cpu.nests import write_nest
from twinfer.kernels.cpu.quads import in_quads
from twinfer.kernels.cpu.sliding import padded, sliding
from twinfer.kernels.cpu.target import Target
from twinfer.kernels.cpu.tiles import write_product
from twinfer.kernels.cpu.winograd import winograd
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.kernel import Kernel

T = TypeVar("T")

_KEPT_ARGUMENTS = 64
_building = threading.Lock()


class Stage(NamedTuple):
    """One pass of a launch. It starts when the one before has finished on every thread."""

    address: int
    units: int
    work: int
    scratch: int
    workspace: int


class CpuRoutine(CompiledKernel):
    def __init__(self, kernel: Kernel, target: Target, checked: bool) -> None:
        self._listing = listing = kept_listing(kernel, (target, checked), partial(_written, kernel, target, checked))
        self._target, self._symbols = target, [THREADS, *kernel.symbols]
        self._stages: dict[tuple[int, ...], list[Stage]] = {}
        self.functions: list[Function] = []
        relayouts = tuple(relayout for schedule in listing.schedules for relayout in schedule.relayouts)
        super().__init__(relayouts, listing.unused, "\n".join(listing.sources))

    def build(self) -> None:
        with _building:
            self.functions = self.functions or [Function(source, self._target) for source in self._listing.sources]

    def stages(self, arguments: tuple[int, ...]) -> list[Stage]:
        """Given the number of threads, and then the launch's arguments."""
        return remembered(self._stages, arguments, self._measured)

    def _measured(self, arguments: tuple[int, ...]) -> list[Stage]:
        known = {symbol: arguments[symbol.value[0] + 1] for symbol in self._symbols}
        return [
            Stage(
                function.address, *(evaluate(e, known) for e in (s.units, s.work, s.scratch, self._listing.workspace))
            )
            for function, s in zip(self.functions, self._listing.schedules, strict=True)
        ]


def remembered(kept: dict[tuple[int, ...], T], arguments: tuple[int, ...], make: Callable[[tuple[int, ...]], T]) -> T:
    """From a cache that starts afresh when it is full, which is safe without a lock."""
    found = kept.get(arguments)
    if found is None:
        if len(kept) >= _KEPT_ARGUMENTS:
            kept.clear()
        found = kept[arguments] = make(arguments)
    return found


def _written(kernel: Kernel, target: Target, checked: bool) -> Listing:
    writers, workspace = _writers(kernel, target)
    modules = [Module(target, checked) for _ in writers]
    schedules = [write(module) for write, module in zip(writers, modules, strict=True)]
    unused = frozenset(buffer.id for buffer in kernel.buffers).difference(*(module.touched for module in modules))
    return Listing([module.source() for module in modules], schedules, unused, workspace)


def _writers(kernel: Kernel, target: Target) -> Writers:
    product = match_contraction(kernel)
    if product is None:
        return Writers([partial(write_nest, kernel=kernel)])
    if quads := in_quads(product, target):
        panel = panels.worked_out(quads, [quads.right], len(kernel.buffers), target)
        return Writers([partial(write_product, panel=panel)])
    window = sliding(kernel)
    if window and (copy := padded(kernel, window)) and (easier := match_contraction(copy.product)):
        middle = partial(write_product, panel=panels.planned(easier, target))
        return Writers([partial(write_nest, kernel=copy.before), middle], copy.workspace)
    if window and (steps := winograd(kernel, product, window, target)):
        return steps
    return Writers([partial(write_product, panel=panels.planned(product, target))])
