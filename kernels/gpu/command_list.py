"""Replays a list of launches, binding again only those whose memories or sizes have changed."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import is_not, ne

import numpy as np

from twinfer.kernels.backend import CommandList, Launch, Memory, Stream
from twinfer.kernels.gpu.autotune import Autotuner
from twinfer.kernels.gpu.compiler import GpuKernel
from twinfer.kernels.gpu.dialect import MOST_ARRIVALS, NARROW_LIMIT
from twinfer.kernels.gpu.driver import Call, Driver, GpuStream, Recording
from twinfer.kernels.gpu.schedule import Choice, LaunchPlan


class GpuCommandList(CommandList):
    def __init__(
        self,
        launches: Sequence[Launch],
        driver: Driver,
        autotuner: Autotuner,
        resolve: Callable[[Stream | None], GpuStream],
        stops: bool,
    ) -> None:
        """If it `stops`, a run that is given a stop hook waits for each launch. That would leave a real card idle."""
        self._launches = launches
        self._kernels = [launch.compiled for launch in launches if isinstance(launch.compiled, GpuKernel)]
        self._driver = driver
        self._autotuner = autotuner
        self._resolve = resolve
        self._stops = stops
        self._bindings: weakref.WeakKeyDictionary[Stream, _Bindings] = weakref.WeakKeyDictionary()
        self._memory_users: dict[int, list[int]] = defaultdict(list)
        self._argument_users: dict[int, list[int]] = defaultdict(list)
        for slot, launch in enumerate(launches):
            for position in launch.memories:
                self._memory_users[position].append(slot)
            for position in launch.arguments:
                self._argument_users[position].append(slot)

    def run(
        self,
        memories: Sequence[Memory],
        arguments: tuple[int, ...],
        stream: Stream | None = None,
        stop: Callable[[], object] | None = None,
    ) -> None:
        stream = self._resolve(stream)
        with stream.lock:
            bindings = self._bind(memories, arguments, stream)
            if bindings.stale or (stop and self._stops):
                self._run_stepwise(bindings, [*memories, *self._kept], arguments, stream, stop)
            else:
                bindings.recording.launch(stream)

    def profile(
        self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: Stream | None = None
    ) -> list[float]:
        stream = self._resolve(stream)
        with stream.lock:
            bindings = self._bind(memories, arguments, stream)
            if bindings.stale:
                self._run_stepwise(bindings, [*memories, *self._kept], arguments, stream, None)
            return bindings.recording.profile(stream)

    def _bind(self, memories: Sequence[Memory], arguments: tuple[int, ...], stream: GpuStream) -> _Bindings:
        """Bring the stream's bindings up to date, but for the launches that must be tuned first, which stay stale."""
        identities = stream.identify(memories)
        if (bindings := self._bindings.get(stream)) is None:
            slots = len(self._launches)
            bindings = self._bindings[stream] = _Bindings(self._driver.record(slots), slots)
        for position in compress(count(), map(is_not, identities, bindings.identities)):
            bindings.stale.update(self._memory_users.get(position, ()))
        for position in compress(count(), map(ne, arguments, bindings.arguments)):
            bindings.stale.update(self._argument_users.get(position, ()))
        bindings.identities, bindings.arguments = identities, arguments
        memories = [*memories, *self._kept] if bindings.stale else memories
        for slot in list(bindings.stale):
            self._bind_slot(bindings, slot, memories, arguments, stream)
        return bindings

    def _bind_slot(
        self, bindings: _Bindings, slot: int, memories: Sequence[Memory], arguments: tuple[int, ...], stream: GpuStream
    ) -> None:
        launch = self._launches[slot]
        sizes = tuple([arguments[position] for position in launch.arguments])
        choice, wide = self._kernels[slot].plan(sizes)
        if plan := self._autotuner.recall(choice):
            own = [memories[position] for position in launch.memories]
            bindings.recording.bind(slot, bindings.make_calls(plan, wide, own, sizes, stream), stream)
            bindings.held[slot] = bindings.scratch
            bindings.stale.remove(slot)

    def _run_stepwise(
        self,
        bindings: _Bindings,
        memories: Sequence[Memory],
        arguments: tuple[int, ...],
        stream: GpuStream,
        stop: Callable[[], object] | None,
    ) -> None:
        """Run one launch at a time. One that is new is tuned when its turn comes, and so on its real inputs."""
        for slot, launch in enumerate(self._launches):
            if stop:
                stop()
            if slot in bindings.stale:
                sizes = tuple(arguments[position] for position in launch.arguments)
                choice, wide = self._kernels[slot].plan(sizes)
                if self._autotuner.recall(choice) is None:
                    self._tune(bindings, slot, choice, wide, memories, sizes, stream)
                self._bind_slot(bindings, slot, memories, arguments, stream)
            bindings.recording.launch(stream, slot)
            stream.synchronise()

    def _tune(
        self,
        bindings: _Bindings,
        slot: int,
        choice: Choice,
        wide: bool,
        memories: Sequence[Memory],
        sizes: tuple[int, ...],
        stream: GpuStream,
    ) -> None:
        """Repeats take the packed weights of the kernel's other launches in turn, which are not in the card's cache."""
        kernel, own = self._kernels[slot], self._launches[slot].memories
        packed = len(own) - len(kernel.relayouts)
        turns = [own[:packed] + other.memories[packed:] for other in self._launches if other.compiled is kernel]
        bindings.reserve(max(plan.scratch_bytes for plan in choice.plans), stream)

        def make_calls(plan: LaunchPlan, repeat: int) -> list[Call]:
            return bindings.make_calls(plan, wide, [memories[n] for n in turns[repeat % len(turns)]], sizes, stream)

        self._autotuner.tune(choice, make_calls, stream)


class _Bindings:
    """This is a command list's state on one stream. It keeps no reference to the stream, and so is dropped with it."""

    def __init__(self, recording: Recording, slots: int) -> None:
        self.recording = recording
        self.stale = set(range(slots))
        """These slots must be bound before they run."""
        self.identities: Sequence[object] = ()
        self.arguments: tuple[int, ...] = ()
        self.scratch: Memory = None
        self.held: list[Memory] = [None] * slots
        """Each slot keeps the scratch memory that it was bound to, which a larger one may since have replaced."""
        self._arrivals: Memory = None

    def reserve(self, size: int, stream: GpuStream) -> None:
        if size and self._arrivals is None:
            self._arrivals = stream.upload(np.zeros(4 * MOST_ARRIVALS, np.uint8))
        if size and (self.scratch is None or self.scratch.size < size):
            self.scratch = stream.allocate(size)

    def make_calls(
        self, plan: LaunchPlan, wide: bool, memories: list[Memory], sizes: tuple[int, ...], stream: GpuStream
    ) -> list[Call]:
        self.reserve(plan.scratch_bytes, stream)
        wide = wide or any(memory.size >= NARROW_LIMIT // 2 for memory in memories)  # a byte may hold two elements
        memories = [*memories, self._arrivals, self.scratch]
        return [
            Call(function, wide, groups, memories, (*sizes, plan.splits if splits is None else splits))
            for function, groups, splits in plan.grids
            if groups
        ]
