"""The memory of a paged KV cache, which all sequences of a compiled model share.

A sequence's pages never change below its length, so copies of a state, beams and common prefixes all share them.
Whoever first appends to a partly filled page has its free slots, and any other copies it. Python's reference counts
say when a page is free.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.kernels.attention import PAGE_TOKENS
from twinfer.kernels.backend import Backend, CommandList, Launch, Memory, Stream
from twinfer.kernels.ir.expr import I64, INDEX, U32, symbol, var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.rewrite import load
from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.executor.memory import Resident
from twinfer.runtime.ops.attention.paged import PoolInput

_FEWEST_PAGES = 16
_POLL_SECONDS = 0.02


class Page:
    __slots__ = ("_free", "filled", "number")

    def __init__(self, free: list[int]) -> None:
        self.number = free.pop()
        self.filled = 0
        """This many of its slots have been given to some sequence."""
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.number)


class PageList(NamedTuple):
    """A page list holds the first `length` tokens of one sequence."""

    pages: tuple[Page, ...] = ()
    length: int = 0
    numbers: np.ndarray = np.empty(0, np.int64)

    @staticmethod
    def of(pages: Sequence[Page], length: int) -> PageList:
        return PageList(tuple(pages), length, np.array([page.number for page in pages], np.int64))

    def count_new_pages(self, tokens: int) -> int:
        """Return how many pages it takes to append this many tokens."""
        return count_pages(self.length + tokens) - len(self.pages) + self.shares_last_page

    @property
    def shares_last_page(self) -> bool:
        """Tell whether another sequence has taken the slots after the last token."""
        used = self.length % PAGE_TOKENS
        return bool(used) and self.pages[-1].filled != used


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """It has a tensor for each attention layer, and doubles them when it runs out of pages. Any thread may use it."""

    def __init__(self, backend: Backend, layers: Sequence[PoolInput]) -> None:
        self._backend = backend
        self._layers = layers
        self._sizes = [x.format.heads * x.format.head_size * x.element_type.numpy.itemsize for x in layers]
        self.page_bytes = sum(self._sizes)
        self._capacity = 0
        self._free: list[int] = []
        self._copier: CommandList | None = None
        self._entrance = threading.Lock()
        """Whoever takes pages holds this, so a call that waits for the tensors to be idle is not overtaken."""
        self._idle = threading.Condition()
        self._users = 0
        self.tensors = [self._allocate(n, 0) for n in range(len(layers))]

    @property
    def used_bytes(self) -> int:
        return (self._capacity - len(self._free)) * self.page_bytes

    @contextlib.contextmanager
    def extend(self, rows: Sequence[PageList], tokens: int, stream: Stream) -> Iterator[list[PageList]]:
        """Yield the rows with slots for further tokens, which the caller must fill. Until then `tensors` stay put."""
        while not self._entrance.acquire(timeout=_POLL_SECONDS):
            poll_deadline()
        try:
            if len(self._free) < len(rows) * (count_pages(tokens) + 1):
                self._make_room(rows, tokens, stream)
            copies: list[tuple[int, int]] = []
            longer = [self._append(row, tokens, copies) for row in rows]
            with self._idle:
                self._users += 1
        finally:
            self._entrance.release()
        try:
            for n, tensor in enumerate(self.tensors if copies else ()):
                self._copy(n, tensor.memory(), tensor.memory(), copies, stream)
            yield longer
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def download(self, layer: int, row: PageList) -> np.ndarray:
        """Return the row's pages of one layer, as [pages, heads, elements]."""
        stream = self._backend.open_stream()
        with self.extend([], 0, stream):
            pages = self._allocate(layer, len(row.pages))
            pages.stream = stream
            self._copy(layer, pages.memory(), self.tensors[layer].memory(), list(enumerate(row.numbers)), stream)
            return pages.array()

    def trim(self) -> bool:
        """Free the tensors if no sequence has a page, and tell whether that freed anything."""
        if not self._entrance.acquire(blocking=False):
            return False
        try:
            if is_unused := self._capacity > 0 and not self._users and not self.used_bytes:
                self._capacity, self._free = 0, []
                self.tensors = [self._allocate(n, 0) for n in range(len(self._layers))]
            return is_unused
        finally:
            self._entrance.release()

    def _append(self, row: PageList, tokens: int, copies: list[tuple[int, int]]) -> PageList:
        length, used = row.length + tokens, row.length % PAGE_TOKENS
        if 0 < used <= PAGE_TOKENS - tokens and row.pages[-1].filled == used:  # as in most decoding steps
            row.pages[-1].filled += tokens
            return PageList(row.pages, length, row.numbers)
        kept = len(row.pages) - row.shares_last_page
        fresh = [Page(self._free) for _ in range(row.count_new_pages(tokens))]
        if kept < len(row.pages):
            copies.append((fresh[0].number, row.pages[-1].number))
        longer = PageList((*row.pages[:kept], *fresh), length, np.append(row.numbers[:kept], [x.number for x in fresh]))
        for n in range(row.length // PAGE_TOKENS, len(longer.pages)):
            longer.pages[n].filled = min(length - n * PAGE_TOKENS, PAGE_TOKENS)
        return longer

    def _make_room(self, rows: Sequence[PageList], tokens: int, stream: Stream) -> None:
        # Of rows that end in one page, all but the first will copy it.
        repeats = len(rows) - len({row.pages[-1] if row.pages else n for n, row in enumerate(rows)})
        missing = sum(row.count_new_pages(tokens) for row in rows) + repeats - len(self._free)
        if missing > 0:
            self._grow(self._capacity + missing, stream)

    def _grow(self, least: int, stream: Stream) -> None:
        """Move the layers to larger tensors one by one, so that only one of them is ever held twice."""
        with self._idle:
            while not self._idle.wait_for(lambda: not self._users, _POLL_SECONDS):
                poll_deadline()
        capacity = max(_FEWEST_PAGES, 1 << math.ceil(math.log2(least)))
        moves = [(number, number) for number in set(range(self._capacity)).difference(self._free.copy())]
        for n in range(len(self.tensors)):
            larger = self._allocate(n, capacity)
            self._copy(n, larger.memory(), self.tensors[n].memory(), moves, stream)
            stream.synchronise()
            self.tensors[n] = larger
        self._free[:0] = reversed(range(self._capacity, capacity))
        self._capacity = capacity

    def _allocate(self, layer: int, pages: int) -> Resident:
        backend, pool = self._backend, self._layers[layer]
        memory = backend.allocate(pages * self._sizes[layer], backend.loading_stream)
        shape = pages, pool.format.heads, pool.format.head_size
        return Resident(backend, backend.loading_stream, pool.element_type, shape, memory=memory)

    def _copy(
        self, layer: int, target: Memory, source: Memory, moves: Sequence[tuple[int, int]], stream: Stream
    ) -> None:
        """Copy pages of one layer. Each move is a page of the target, and then one of the source."""
        if not moves:
            return
        backend = self._backend
        self._copier = self._copier or backend.prepare([Launch(backend.schedule(_build_copy()), (0, 1, 2), (0, 1))])
        listed = backend.upload(np.array(moves, np.int64).reshape(-1).view(np.uint8), stream)
        self._copier.run([target, source, listed], (len(moves), self._sizes[layer] // 4), stream)


def _build_copy() -> Kernel:
    target, source, moves = Buffer(0, U32), Buffer(1, U32), Buffer(2, I64)
    move, word = var(0, symbol(0, 1)), var(1, symbol(1, 1))
    to, start = (load(moves, move * 2 + side).to(INDEX) * word.extent + word for side in (0, 1))
    return Kernel((move, word), (Store(target, to, load(source, start)),))
