"""Lowerings that find the first few elements along an axis in the order of their keys, without sorting the rest.

An element's keys and its position make up its entry: one or more 64-bit words, which compare in turn. No two entries
of a row are equal, so every method is stable, and takes the same time whatever the data.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import F32, I32, I64, INDEX, ZERO, Expr, const
from twinfer.runtime.dtypes import DType
from twinfer.runtime.lowering.builder import Builder
from twinfer.runtime.lowering.tensors import Index, Tensor, Write
from twinfer.runtime.ops.search.searching import count_leading
from twinfer.runtime.shapes import Dim, Shape, ceil_div, identical, require, volume

Entry = Sequence[Expr]
Eligibility = Callable[[Index, Expr], Expr]
"""Given an index and whether that is inside the tensor, it tells whether the element there may be selected."""

ABSENT = const(I64.greatest, I64)
"""Each word of a missing element's entry is this. It comes last, and its position reads as -1."""
_LEAF, _FAN_OUT = 32, 16
"""A tournament's lowest nodes stand for this many elements, and each of the others for this many nodes."""
_MOST_INSERTED, _SHORT_ROW, _MANY_ROWS = 16, 128, 8
_RUN, _FAN_IN = 1024, 4
"""A full sort starts with runs of the first size, and merges them so many at a time."""


def to_sort_key(value: Expr, descending: bool) -> Expr:
    """Return an I32 or an I64 that rises along the wanted order. NaN counts as the lowest value."""
    signed = I64 if value.type.bits == 64 else I32
    if value.type.is_float:
        bits = fn.bitcast(abs(value), I32 if value.type is F32 else I64)
        key = fn.where(fn.isnan(value), signed.least, fn.where(value < 0, -bits, bits))
    elif value.type.is_signed or value.type.bits < 32:
        key = value.to(signed)
    else:
        key = fn.bitcast(value, signed) ^ signed.least
    return ~key if descending else key


def make_entry(keys: Sequence[Expr], position: Expr, exists: Expr) -> Entry:
    """Return an element's entry. A last key of 32 bits shares its word with the position."""
    words = [key.to(I64) for key in keys]
    last = position.to(I64) + (words.pop() << 32 if keys[-1].type is I32 else 0)
    return [fn.where(exists, word, ABSENT) for word in (*words, last)]


def read_position(entry: Entry) -> Expr:
    return entry[-1].to(I32)


def order_entries(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    """Return the earlier of two entries, and then the later."""
    if len(a) == 1:
        return [fn.minimum(a[0], b[0])], [fn.maximum(a[0], b[0])]
    choose = partial(fn.where, _precedes(a, b))
    return list(map(choose, a, b)), list(map(choose, b, a))


def find_first_entry(k: Builder, count: Dim, entry: Callable[[Expr], Entry]) -> Entry:
    found: list[Expr] = []

    def next_word(r: Index) -> Expr:
        words = entry(r[0])
        return fn.where(fn.every(map(Expr.eq, words, found)), words[len(found)], ABSENT)

    for _ in entry(ZERO):
        found.append(k.reduce("min", [count], next_word))
    return found


def select_first(
    k: Builder,
    keys: Sequence[Tensor],
    axis: int,
    count: Dim,
    eligible: Eligibility | None = None,
    is_sparse: bool = False,
) -> Tensor:
    """Return the positions along the axis of the first `count` eligible elements, in order, and then -1s.

    The keys are i32 or i64, and the first that differs decides. Each is read about once: leave cheap ones unstored.
    `is_sparse` says that few elements are likely to be eligible, and that a row's lie side by side.
    """
    rows = _Rows(keys, eligible, axis, is_sparse)
    require(rows.length <= I32.greatest, f"an axis of {rows.length} elements is too long to rank")
    if isinstance(count, int) and count <= _MOST_INSERTED and rows.suit_lanes:
        position = _insert(k, rows, count)
    elif eligible is None and (count > 2 * _RUN) & (4 * count > rows.length):  # one long tournament is slow on a GPU
        position = _sort(k, rows)
    else:
        position = _run_tournament(k, rows, count)
    return rows.map(k, count, position)


@dataclass(frozen=True)
class _Rows:
    """A row runs along the axis, and is named by its index on the other axes."""

    keys: Sequence[Tensor]
    eligible: Eligibility | None
    axis: int
    is_sparse: bool = False

    @property
    def length(self) -> Dim:
        return self.keys[0].shape[self.axis]

    @property
    def shape(self) -> Shape:
        return (*self.keys[0].shape[: self.axis], *self.keys[0].shape[self.axis + 1 :])

    @property
    def suit_lanes(self) -> bool:
        """Tell whether the rows are short or lie side by side, so that many are best taken at once."""
        beside = volume(self.shape[self.axis :])
        is_short = isinstance(self.length, int) and self.length <= _SHORT_ROW
        return is_short or not isinstance(beside, int) or beside >= _MANY_ROWS

    def locate(self, row: Sequence[Expr], position: Expr) -> Index:
        return (*row[: self.axis], position, *row[self.axis :])

    def map(self, k: Builder, length: Dim, element: Callable[[Index, Expr], Expr]) -> Tensor:
        shape = (*self.shape[: self.axis], length, *self.shape[self.axis :])
        return k.map(shape, lambda i: element((*i[: self.axis], *i[self.axis + 1 :]), i[self.axis]))

    def read_entry(self, row: Sequence[Expr], position: Expr) -> Entry:
        keys = [key.at(*self.locate(row, position), where=position < self.length) for key in self.keys]
        return make_entry(keys, position, self.has_entry(row, position))

    def has_entry(self, row: Sequence[Expr], position: Expr) -> Expr:
        inside = position < self.length
        return inside if self.eligible is None else inside & self.eligible(self.locate(row, position), inside)

    def count_words(self) -> int:
        return len(self.keys) + (self.keys[-1].scalar is not I32)


_Positions = Callable[[Index, Expr], Expr]
"""It gives the position of the element that has a certain rank in a row."""


def _precedes(a: Entry, b: Entry) -> Expr:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | a[0].eq(b[0]) & _precedes(a[1:], b[1:])


def _insert(k: Builder, rows: _Rows, count: int) -> _Positions:
    """Pass each element through a short list of the best so far, which stays in registers."""
    words = rows.count_words()

    def write(_: Tensor, row: Index, __: Index) -> list[Write]:
        def insert(position: Expr, *held: Expr) -> list[Expr]:
            entry, kept = rows.read_entry(row, position), list[Expr]()
            for start in range(0, len(held), words):
                earlier, entry = order_entries(entry, held[start : start + words])
                kept += earlier
            return kept

        best = k.fold(rows.length, [ABSENT] * (count * words), insert)
        return [Write((rank, *row), read_position(best[: (rank + 1) * words])) for rank in range(count)]

    chosen = k.update(k.map((count, *rows.shape), lambda _: 0, DType.i32), rows.shape, (), write)
    return lambda row, rank: chosen.at(rank, *row)


def _list_fans(length: Dim) -> list[Dim]:
    """Return how many children a node has on each level of a tournament, from the leaves to the root."""
    if isinstance(length, int) and length <= _LEAF:
        return [length]
    fans: list[Dim] = [_LEAF]
    nodes = ceil_div(length, _LEAF)
    # A length that varies gets the levels of a long one at once, so that it is not compiled again as it grows.
    while (len(fans) < 3 and not isinstance(nodes, int)) or nodes > _LEAF:
        fans.append(_FAN_OUT)
        nodes = ceil_div(nodes, _FAN_OUT)
    return [*fans, nodes]


def _build_levels(k: Builder, rows: _Rows, fans: Sequence[Dim]) -> list[list[Tensor]]:
    """Return the levels of a tree in which each node holds the first entry below it. Each word has its own tensor."""
    levels: list[list[Tensor]] = []

    def read_child(row: Index, first: Expr, child: Expr) -> Entry:
        if not levels:
            return rows.read_entry(row, first + child)
        exists = first + child < levels[-1][0].shape[rows.axis]
        return [word.at(*rows.locate(row, first + child), where=exists, other=ABSENT) for word in levels[-1]]

    def compute_word(fan: Dim, word: int, row: Index, node: Expr) -> Expr:
        def search(step: Expr, *_: Expr) -> list[Expr]:
            return [find_first_entry(k, fan, partial(read_child, row, (node + step) * fan))[word]]

        if levels or not rows.is_sparse:
            return search(ZERO)[0]
        # A loop of no steps skips the search of a leaf that has no eligible element.
        steps = k.reduce("max", [fan], lambda r: rows.has_entry(row, node * fan + r[0]).to(I32))
        return k.fold(steps.to(INDEX), [ABSENT], search)[0]

    nodes = rows.length
    for fan in fans:
        nodes = 1 if identical(nodes, fan) else ceil_div(nodes, fan)
        levels.append([rows.map(k, nodes, partial(compute_word, fan, word)) for word in range(rows.count_words())])
    return levels


def _run_tournament(k: Builder, rows: _Rows, count: Dim) -> _Positions:
    """Take the root of a tree again and again. Only the nodes above the element that was taken are replayed."""
    fans = _list_fans(rows.length)
    levels = _build_levels(k, rows, fans)
    sizes = [level[0].shape[rows.axis] for level in levels]
    # A row of the tree holds each level, padded to whole nodes of the next, and then every root that there has been.
    starts = [0, *itertools.accumulate(nodes * fan for nodes, fan in zip(sizes[1:], fans[1:], strict=True))]

    def copy_levels(i: Index) -> Expr:
        *row, word, slot = i
        words = [ABSENT] * rows.count_words()
        for level, start, size in zip(levels, starts, sizes, strict=True):
            index, exists = rows.locate(row, slot - start), fn.inside(slot - start, size)
            words = [x.at(*index, where=exists, other=other) for x, other in zip(level, words, strict=True)]
        return fn.pick(word, words)

    def read_slot(tree: Tensor, row: Index, start: Dim, slot: Expr) -> Entry:
        return [tree.at(*row, word, slot + start) for word in range(rows.count_words())]

    def read_winner(tree: Tensor, row: Index, rank: Expr) -> Expr:
        return read_position(read_slot(tree, row, starts[-1], rank))

    def replay(tree: Tensor, row: Index, step: Index) -> list[Write]:
        taken = read_slot(tree, row, starts[-1], step[0])
        node = fn.clamp(read_position(taken).to(INDEX), 0, rows.length - 1)
        read: Callable[[Expr], Entry] = partial(rows.read_entry, row)
        best: Entry = []
        writes = []

        def read_untaken(child: Expr) -> Entry:
            entry = read(node * fan + child)
            return [fn.where(_precedes(taken, entry), word, ABSENT) for word in entry]

        for depth, (fan, start) in enumerate(zip(fans, starts, strict=True), 1):
            node = ZERO if depth == len(fans) else node // fan
            rival = find_first_entry(k, fan, read_untaken)
            best = order_entries(best, rival)[0] if best else rival
            slot = step[0] + 1 if depth == len(fans) else node
            writes += [Write((*row, word, slot + start), value) for word, value in enumerate(best)]
            read = partial(read_slot, tree, row, start)
        return writes

    def has_winner(tree: Tensor, row: Index, step: Index) -> Expr:
        return read_winner(tree, row, step[0]) >= 0

    first = k.map((*rows.shape, rows.count_words(), starts[-1] + count + 1), copy_levels)
    return partial(read_winner, k.row_major(k.update(first, rows.shape, [count], replay, proceeds=has_winner)))


def _sort(k: Builder, rows: _Rows) -> _Positions:
    """Sort whole rows in parallel: each run by a tournament, and the runs by merging."""
    axis, length = rows.axis, rows.length
    shape = (*rows.shape[:axis], ceil_div(length, _RUN), _RUN, *rows.shape[axis:])

    def is_inside(i: Index) -> Expr:
        return i[axis] * _RUN + i[axis + 1] < length

    def read_key(key: Tensor, i: Index) -> Expr:
        return key.at(*i[:axis], i[axis] * _RUN + i[axis + 1], *i[axis + 2 :], where=is_inside(i))

    keys = [k.unstored(k.map(shape, partial(read_key, key))) for key in rows.keys]
    within_run = _run_tournament(k, _Rows(keys, lambda i, _: is_inside(i), axis + 1), _RUN)

    def read_word(word: int, i: Index) -> Expr:
        *row, place = i
        position = place // _RUN * _RUN + within_run(rows.locate(row, place // _RUN), place % _RUN).to(INDEX)
        return rows.read_entry(row, fn.maximum(position, 0))[word]

    entries = [k.map((*rows.shape, length), partial(read_word, word)) for word in range(rows.count_words())]
    width = _RUN
    while width < length:
        entries = _merge_runs(k, entries, width)
        width *= _FAN_IN
    return lambda row, rank: read_position([word.at(*row, rank) for word in entries])


def _merge_runs(k: Builder, entries: Sequence[Tensor], width: int) -> list[Tensor]:
    """Make one merge pass, in which every entry finds its place by bisecting the neighbouring runs."""
    shape = entries[0].shape

    def find_place(i: Index) -> Expr:
        *row, own = i
        first = own // (width * _FAN_IN) * (width * _FAN_IN)

        def add_run(step: Expr, place: Expr) -> list[Expr]:
            start = first + (own // width + 1 + step) % _FAN_IN * width

            def is_ahead(n: Expr, exists: Expr) -> Expr:
                return _precedes([x.at(*row, start + n, where=exists) for x in entries], [x.at(*i) for x in entries])

            return [place + count_leading(k, fn.clamp(shape[-1] - start, 0, width), width, is_ahead)]

        return k.fold(_FAN_IN - 1, [first + own % width], add_run)[0]

    def move(word: Tensor, _: Tensor, i: Index, __: Index) -> Write:
        return Write((*i[:-1], places.at(*i).to(INDEX)), word.at(*i))

    places = k.map(shape, find_place, DType.i32)
    return [k.update(k.map(shape, lambda _: 0, DType.i64), shape, (), partial(move, word)) for word in entries]
