"""The prefix cache: full pages of earlier sequences, found by all the tokens up to their end."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from cachetools import LRUCache

from twinfer.kernels.attention import PAGE_TOKENS
from twinfer.runtime.executor.pages import Page


class PrefixCache:
    """A page is of no use without those before it, so they count as used after it, and are dropped after it."""

    def __init__(self) -> None:
        self._pages: LRUCache[bytes, Page] = LRUCache(math.inf)

    def find(self, tokens: Sequence[int]) -> list[Page]:
        keys = list(itertools.takewhile(self._pages.__contains__, _hash_prefixes(tokens)))
        return [self._pages[key] for key in reversed(keys)][::-1]

    def keep(self, tokens: Sequence[int], pages: Sequence[Page]) -> None:
        for key, page in reversed(list(zip(_hash_prefixes(tokens), pages, strict=False))):
            self._pages[key] = page

    def limit(self, most_pages: float) -> int:
        """Drop pages until at most so many are left, and return how many are."""
        while len(self._pages) > most_pages:
            self._pages.popitem()
        return len(self._pages)


def _hash_prefixes(tokens: Sequence[int]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for page in np.array(tokens[: len(tokens) - len(tokens) % PAGE_TOKENS], np.int64).reshape(-1, PAGE_TOKENS):
        digest.update(page.tobytes())
        yield digest.digest()
