"""Feeds a graph that the "page" pass has rewritten, and keeps its caches in a state as the model's own variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from twinfer.kernels.attention import PAGE_TOKENS
from twinfer.kernels.backend import Backend
from twinfer.runtime.executor.memory import Resident
from twinfer.runtime.executor.pages import PageList, PagePool
from twinfer.runtime.graph import Graph
from twinfer.runtime.machine import State
from twinfer.runtime.ops.attention.paged import PoolInput, TableInput

_TABLE_STEP = 16
"""A table's width is a multiple of this, so that most steps have the same shapes as the one before."""


def locate_tokens(rows: Sequence[PageList], count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows' table of pages, and the slots and the positions of their last `count` tokens."""
    width = max([len(row.numbers) for row in rows])
    table = np.zeros((len(rows), width + -width % _TABLE_STEP), np.int64)
    for n, row in enumerate(rows):
        table[n, : len(row.numbers)] = row.numbers
    positions = np.array([[row.length] for row in rows]) + np.arange(-count, 0)
    pages, places = np.divmod(positions, PAGE_TOKENS)
    return table, table[np.arange(len(rows))[:, None], pages] * PAGE_TOKENS + places, positions


class KvCache:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph = graph
        self.backend = backend
        inputs = [port.value.node.op for port in graph.inputs]
        (self._table,) = [op for op in inputs if isinstance(op, TableInput)]
        self.layers = [op for op in inputs if isinstance(op, PoolInput)]
        self.pool = PagePool(backend, self.layers)
        self._places = {
            variable_id: (n, is_value)
            for n, layer in enumerate(self.layers)
            for variable_id, is_value in ((layer.key_id, False), (layer.value_id, True))
        }

    def find_past(self, inputs: Sequence[np.ndarray], state: State) -> tuple[list[PageList], int] | None:
        """Return the past of each of the call's rows and its number of new tokens, or None if pages cannot serve it.

        They cannot if the variables were set in some other way, if a beam index is out of range, or if nothing is new.
        """
        count, tokens = inputs[self._table.tokens_input].shape[:2]
        held = list(map(state.get, self._places))
        if not any(held):
            rows = [PageList()] * count
        elif isinstance(first := held[0], _PagedVariable) and first.cache is self:
            rows = first.rows
            places = [x.place if isinstance(x, _PagedVariable) and x.rows is rows else None for x in held]
            if places != list(self._places.values()):
                return None
        else:
            return None
        if self._table.beam_input is not None:
            beam = inputs[self._table.beam_input]
            if beam.ndim != 1 or not all(0 <= n < len(rows) for n in beam.tolist()):
                return None
            rows = [rows[n] for n in beam.tolist()]
        return (rows, tokens) if count and tokens and len(rows) == count else None

    def list_inputs(self, rows: Sequence[PageList], tokens: int) -> list[Any]:
        """Return the inputs that the pass added, for rows whose last tokens are new."""
        table, slots, positions = locate_tokens(rows, tokens)
        return [table, slots, positions[:, 0], positions[0, 0], *self.pool.tensors]

    def omit_from(self, state: State) -> State:
        """Return a copy of a state without the variables that pages hold."""
        return {name: variable for name, variable in state.items() if name not in self._places}

    def store(self, rows: list[PageList], state: State) -> None:
        state.update({name: _PagedVariable(self, rows, place) for name, place in self._places.items()})


@dataclass(eq=False)
class _PagedVariable:
    """It stands in a state for what an Assign would have left there."""

    cache: KvCache
    rows: list[PageList]
    place: tuple[int, bool]
    """This is the layer, and whether the variable is its values."""

    @cached_property
    def latest(self) -> Resident:
        return _PagedTensor(self.cache, self.rows, *self.place)

    @property
    def nbytes(self) -> int:
        pool = self.cache.layers[self.place[0]]
        width = pool.format.value_width if self.place[1] else pool.format.key_width
        tokens = sum([len(row.pages) for row in self.rows]) * PAGE_TOKENS
        return tokens * pool.format.heads * width * pool.element_type.numpy.itemsize

    def assigner(self) -> None:
        """Return no machine, as no call that is still running has assigned it."""

    def __deepcopy__(self, memo: object) -> _PagedVariable:
        return self


class _PagedTensor(Resident):
    """It is a variable's value, [rows, heads, tokens, width], which is put together only if somebody asks for it."""

    def __init__(self, cache: KvCache, rows: list[PageList], layer: int, is_value: bool) -> None:
        pool = cache.layers[layer]
        width = pool.format.value_width if is_value else pool.format.key_width
        shape = len(rows), pool.format.heads, rows[0].length, width
        super().__init__(cache.backend, cache.backend.loading_stream, pool.variable_type, shape)
        self.cache, self.rows, self.layer, self.is_value = cache, rows, layer, is_value

    def array(self) -> np.ndarray:
        if self._values is None:
            self._values = self.dtype.cast(np.stack([self._gather(row) for row in self.rows]))
        return self._values

    def _gather(self, row: PageList) -> np.ndarray:
        _, heads, length, width = self.shape
        pages = self.cache.pool.download(self.layer, row)
        if self.is_value:
            tokens = pages[..., -PAGE_TOKENS * width :].reshape(-1, heads, PAGE_TOKENS, width)
        else:
            tokens = pages[..., : PAGE_TOKENS * width].reshape(-1, heads, width, PAGE_TOKENS).swapaxes(2, 3)
        return tokens.swapaxes(0, 1).reshape(heads, -1, width)[:, :length]
