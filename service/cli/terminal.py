"""Printing. Results go to standard output; progress and complaints go to standard error."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

FAULT_FOUND, BAD_REQUEST, NO_RESULT = 1, 2, 3

_PIPED_WIDTH = 200


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def plain(value: object, style: str = "") -> Text:
    """Names come from models, so neither markup nor a terminal's escape codes in them may take effect."""
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value)), style)


def say(text: object, style: str = "") -> None:
    _console().print(plain(text, style), soft_wrap=True)


def complain(kind: str, message: str) -> None:
    _console(stderr=True).print(plain(f"{kind}: {message}", "red" if kind == "error" else "yellow"), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    _console().print(table)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"


@contextlib.contextmanager
def progress_bar(first: str) -> Iterator[Callable[[str, int, int], None]]:
    """Shown only on a terminal, and gone afterwards."""
    console = _console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(first, total=None)

        def update(what: str, done: int, total: int) -> None:
            bar.update(task, description=plain(what[:60]).plain, completed=done, total=max(total, done + 1))

        yield update
