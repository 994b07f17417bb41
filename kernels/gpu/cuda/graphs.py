"""Recorded launches as a CUDA graph: a chain of kernel nodes, which new sizes and memories update in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof, byref, c_float, c_int64, c_void_p
from itertools import chain, pairwise

from twinfer.kernels.backend import BackendError
from twinfer.kernels.gpu.cuda.api import Api, Context, KernelNodeParams, fetch
from twinfer.kernels.gpu.cuda.modules import ModuleCache
from twinfer.kernels.gpu.cuda.stream import CudaStream
from twinfer.kernels.gpu.driver import Call, Recording

_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""This CUgraphEdgeData lets a kernel start once the one ahead of it has said that it may."""
_PLAIN_EDGE = bytes(8)


class _Node:
    """A node is one call in the form that the driver takes."""

    def __init__(self) -> None:
        self.params = KernelNodeParams(grid=(1, 1, 1), block=(1, 1, 1))
        self.handle: int | None = None
        self.may_overlap = False
        self._function: tuple[str, bool] | None = None

    def set(self, call: Call, modules: ModuleCache) -> None:
        function, wide, groups, memories, numbers = call
        if self._function != (function.name, wide):
            if function.block:
                raise BackendError("a kernel has more arguments than CUDA takes")
            self.params.function = modules.request(function, wide).result()
            self.params.block[0], self.params.shared_bytes = function.group, function.shared_bytes
            count = len(function.buffers) + len(function.symbols)
            self._values = (c_int64 * count)()  # a narrow size is the low half of its value
            first = addressof(self._values)
            self._pointers = (c_void_p * count)(*range(first, first + 8 * count, 8))
            self.params.arguments = addressof(self._pointers)
            self._function, self.may_overlap = (function.name, wide), function.may_overlap
        addresses = [0 if memories[n] is None else memories[n].address for n in function.buffers]
        self._values[:] = addresses + [numbers[n] for n in function.symbols]
        self.params.grid[0] = groups


class _Graph:
    def __init__(self, context: Context, api: Api) -> None:
        self._context, self._api = context, api
        self.handle = fetch(api.cuGraphCreate, 0)
        context.release_with(self, api.cuGraphDestroy, self.handle)
        self.events: list[int] = []
        self._overlapping: set[int] = set()

    def add_kernel(self, node: _Node) -> int:
        handle = fetch(self._api.cuGraphAddKernelNode, self.handle, None, 0, byref(node.params))
        if node.may_overlap:
            self._overlapping.add(handle)
        return handle

    def add_event(self) -> int:
        self.events.append(event := fetch(self._api.cuEventCreate, 0))
        self._context.release_with(self, self._api.cuEventDestroy, event)
        return fetch(self._api.cuGraphAddEventRecordNode, self.handle, None, 0, event)

    def instantiate(self, order: Sequence[int], overlaps: bool) -> None:
        """Make the nodes run in this order, and the graph ready to launch. Only two kernels can overlap."""
        edges: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for pair in pairwise(order):
            edges[_PROGRAMMATIC_EDGE if overlaps and self._overlapping.issuperset(pair) else _PLAIN_EDGE].append(pair)
        for kind, pairs in edges.items():  # in one call, CUDA 13.0 gives every edge the kind of the first
            starts, ends = ((c_void_p * len(pairs))(*side) for side in zip(*pairs, strict=True))
            self._api.cuGraphAddDependencies(self.handle, starts, ends, kind * len(pairs), len(pairs))
        self.executable = fetch(self._api.cuGraphInstantiateWithFlags, self.handle, 0)
        self._context.release_with(self, self._api.cuGraphExecDestroy, self.executable)


class GraphRecording(Recording):
    def __init__(self, context: Context, modules: ModuleCache, slots: int, overlaps: bool) -> None:
        self._context, self._modules, self._overlaps = context, modules, overlaps
        self._slots: list[list[_Node]] = [[] for _ in range(slots)]
        self._graph: _Graph | None = None
        self._timed: _Graph | None = None
        self._changed: set[_Node] = set()

    def bind(self, slot: int, calls: Sequence[Call], stream: CudaStream) -> None:
        if len(calls) != len(self._slots[slot]):
            self._slots[slot] = [_Node() for _ in calls]
            self._graph = None
        for node, call in zip(self._slots[slot], calls, strict=True):
            if self._overlaps and node.may_overlap != call.function.may_overlap:  # edges cannot be changed in place
                self._graph = None
            node.set(call, self._modules)
        self._changed.update(self._slots[slot])
        self._timed = None

    def launch(self, stream: CudaStream, slot: int | None = None) -> None:
        with self._context as api:
            if slot is not None:
                for p in (node.params for node in self._slots[slot]):
                    api.cuLaunchKernel(p.function, *p.grid, *p.block, p.shared_bytes, stream.handle, p.arguments, None)
            elif graph := self._update_graph(api):
                api.cuGraphLaunch(graph.executable, stream.handle)

    def measure(self, stream: CudaStream) -> float:
        """Take the card's own time. The host's would count its other work, such as compiling."""
        self._timed = self._timed or self._build_timed([list(chain.from_iterable(self._slots))])
        return self._run_timed(self._timed, stream)[0]

    def profile(self, stream: CudaStream) -> list[float]:
        return self._run_timed(self._build_timed(self._slots), stream)

    def _build_timed(self, stretches: Sequence[Sequence[_Node]]) -> _Graph:
        """Return a graph that has an event before, between and after these stretches of nodes."""
        with self._context as api:
            graph = _Graph(self._context, api)
            order = [graph.add_event()]
            for nodes in stretches:
                order += [*map(graph.add_kernel, nodes), graph.add_event()]
            graph.instantiate(order, self._overlaps)
            return graph

    def _run_timed(self, graph: _Graph, stream: CudaStream) -> list[float]:
        with self._context as api:
            api.cuGraphLaunch(graph.executable, stream.handle)
            stream.synchronise()
            return [fetch(api.cuEventElapsedTime, *pair, kind=c_float) * 1e-3 for pair in pairwise(graph.events)]

    def _update_graph(self, api: Api) -> _Graph | None:
        if self._graph is not None:
            for node in self._changed:
                api.cuGraphExecKernelNodeSetParams(self._graph.executable, node.handle, byref(node.params))
        elif nodes := list(chain.from_iterable(self._slots)):
            graph = _Graph(self._context, api)
            order = list(map(graph.add_kernel, nodes))
            graph.instantiate(order, self._overlaps)
            for node, handle in zip(nodes, order, strict=True):
                node.handle = handle
            self._graph = graph
        self._changed.clear()
        return self._graph
