"""Decodes many sequences in one call, over a paged KV cache. A step's shapes do not follow their lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfer.kernels.attention import PAGE_TOKENS
from twinfer.runtime.boundary import Constant
from twinfer.runtime.deadline import WatchedDeadline
from twinfer.runtime.devices.base import Executable
from twinfer.runtime.errors import InputError, UnsupportedError
from twinfer.runtime.executor.context import ExecutionContext, TranslatedErrors
from twinfer.runtime.executor.kv_cache import locate_tokens
from twinfer.runtime.executor.memory import Resident
from twinfer.runtime.executor.pages import PageList, count_pages
from twinfer.runtime.executor.program import KernelTime
from twinfer.runtime.generation.decoding import PAGED, Decoded, Decoder, DecoderSettings, PlainDecoder, Row
from twinfer.runtime.generation.prefixes import PrefixCache
from twinfer.runtime.passes.decoding import NO_TOKEN, split_for_decoding

_MOST_ROWS = 64
_MASK_ROWS = 128
"""The model's masks are read for this many positions at a time."""
_MASKED = -1e4
"""A key whose mask is no higher than this is not attended to."""
_PREFIX_BYTES = 64 << 20, 512 << 20
"""Cached prefixes may take half as much memory as the weights, within these bounds."""


def open_decoder(context: Executable, settings: DecoderSettings, deadline: float | None = None) -> Decoder:
    """Return the quickest decoder that is right for the model on this device."""
    if (native := context.native_context) is None:
        return PlainDecoder(settings, "")
    try:
        with WatchedDeadline(deadline), TranslatedErrors():
            return PagedDecoder(native, settings)
    except (UnsupportedError, InputError) as error:
        return PlainDecoder(settings, f"answers take one plain call a token, with no batching: {error}")


class PagedDecoder(Decoder):
    name = PAGED

    def __init__(self, context: ExecutionContext, settings: DecoderSettings) -> None:
        """Raise an UnsupportedError that says why, if the model is not one that this serves."""
        if (cache := context.model.cache) is None:
            raise UnsupportedError("the model has no KV cache that feeds ScaledDotProductAttention in the usual way")
        ports, graph = settings.ports, cache.graph
        assert ports.token_output is not None
        if len(graph.outputs) > ports.output_count:
            raise UnsupportedError("its activations are quantised")
        if settings.needs_whole_prompt:
            raise UnsupportedError("a token's result depends on which others share its call")
        inputs = {role: port.value for role, port in zip(ports.inputs, graph.inputs, strict=False)}
        self._graphs = split_for_decoding(graph, graph.outputs[ports.token_output].value, inputs)
        self._cache = cache
        self._settings = settings
        self._prefixes = PrefixCache()
        weight_bytes = sum(node.op.data.nbytes for node in graph.nodes if isinstance(node.op, Constant))
        self._most_prefix_bytes = int(np.clip(weight_bytes // 2, *_PREFIX_BYTES))
        self._first_keys = np.empty((len(self._graphs.masks.outputs), 0), np.int64)
        """For each mask and each position so far, this is the first key that it attends to."""
        self.most_rows = min(ports.find_bounds("input_ids", 0).high or _MOST_ROWS, _MOST_ROWS)
        self._read_masks(context)
        self._run(context, [Row(None, 0, [0])], None)  # it refuses a model whose shapes are not those of a cache

    def decode(
        self, context: Executable, rows: Sequence[Row], deadline: float | None, is_greedy: bool = False
    ) -> Decoded:
        assert context.native_context is not None
        with WatchedDeadline(deadline), TranslatedErrors():
            return self._run(context.native_context, rows, None, is_greedy)

    def profile(self, context: Executable, rows: Sequence[Row]) -> list[Any]:
        assert context.native_context is not None
        times: list[KernelTime] = []
        with TranslatedErrors():
            self._run(context.native_context, rows, times)
        return times

    def count_chunk_tokens(self, wanted: int) -> int:
        return min(self._settings.ports.find_bounds("input_ids", 1).high or wanted, wanted)

    def count_bytes(self, cache: PageList | None, length: int) -> int:
        return count_pages(length) * self._cache.pool.page_bytes

    def find_prefix(self, tokens: Sequence[int]) -> tuple[PageList, int]:
        pages = self._prefixes.find(tokens[:-1])
        return PageList.of(pages, len(pages) * PAGE_TOKENS), len(pages) * PAGE_TOKENS

    def keep_prefix(self, tokens: Sequence[int], cache: PageList) -> None:
        self._prefixes.keep(tokens[: cache.length], cache.pages)

    def limit_prefixes(self, most_bytes: float) -> int:
        page_bytes = self._cache.pool.page_bytes
        return self._prefixes.limit(min(most_bytes, self._most_prefix_bytes) / page_bytes) * page_bytes

    def _run(
        self, context: ExecutionContext, rows: Sequence[Row], times: list[KernelTime] | None, is_greedy: bool = False
    ) -> Decoded:
        count = len(rows[0].tokens)
        while max([row.position for row in rows]) + count > self._first_keys.shape[1]:
            self._read_masks(context)
        with self._cache.pool.extend([row.cache or PageList() for row in rows], count, context.stream) as caches:
            table, slots, positions = locate_tokens(caches, count)
            tokens = np.array([[row.tokens for row in rows], positions, slots, *self._first_keys[:, positions]])
            inputs: list[np.ndarray | Resident] = [tokens, table, *self._cache.pool.tensors]
            (logits, likeliest), fallback_layers = context.call_graph(self._graphs.step, inputs, times)
            if is_greedy and NO_TOKEN not in (chosen := likeliest.array()[:, -1].tolist()):
                return Decoded(None, caches, fallback_layers, chosen)
            return Decoded(logits.array()[:, -1], caches, fallback_layers)

    def _read_masks(self, context: ExecutionContext) -> None:
        """Have the model make its masks for some further positions, and keep the window that each one attends to."""
        start = self._first_keys.shape[1]
        count = max(min(self.count_chunk_tokens(_MASK_ROWS), self._settings.context - start), 1)
        inputs = self._settings.ports.make_inputs(np.zeros((1, count), np.int64), np.ones((1, start + count), np.int64))
        unread = PageList((), start + count, np.zeros(count_pages(start + count), np.int64))
        masks, _ = context.run_graph(self._graphs.masks, [*inputs, *self._cache.list_inputs([unread], count)])
        self._first_keys = np.hstack([self._first_keys, [_find_first_keys(mask, start, count) for mask in masks]])


def _find_first_keys(mask: np.ndarray, start: int, count: int) -> np.ndarray:
    """Return where each query's window begins. Raise UnsupportedError if the mask is more than causal windows."""
    keys, own = np.arange(start + count), np.arange(start, start + count)[:, None]
    if mask.shape[-1:] == keys.shape and mask.size == count * len(keys):
        mask = mask.reshape(count, -1)
        is_open, is_shut = (mask, ~mask) if mask.dtype == bool else (mask == 0, mask <= _MASKED)
        first = is_open.argmax(1)
        if np.where((keys >= first[:, None]) & (keys <= own), is_open, is_shut).all() and is_open.any(1).all():
            return first
    raise UnsupportedError(f"from position {start} on, an attention mask of the model is more than a causal window")
