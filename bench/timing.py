"""How every benchmark times, checks and prints."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

_SETTLING_SECONDS = 0.05
"""A runtime's threads spin for a while after a call, which must not count against the next runtime."""


def alternate(calls: Mapping[str, Callable[[], object]], rounds: int = 7, burst: int = 3) -> dict[str, float]:
    """Return the median seconds of each call. They alternate in bursts, each after a call that is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLING_SECONDS)
            call()
            samples[name] += [seconds(call) for _ in range(burst)]
    return {name: statistics.median(taken) for name, taken in samples.items()}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error in the L2 norm."""
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))


def require_close(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """The time of a wrong answer is worth nothing, so one ends the benchmark."""
    if actual.shape != expected.shape:
        raise SystemExit(f"{name}: the output has shape {actual.shape}, not {expected.shape}")
    if not (error := relative_error(actual, expected)) <= tolerance:
        raise SystemExit(f"{name}: the output's relative error is {error:.1e}, above {tolerance:.0e}")


def verdict(figure: float, limit: float) -> str:
    return f"≤ {limit:g}: {'met' if figure <= limit else 'MISSED'}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, ready for the docs."""
    cells = [header, *rows]
    if len(cells) == 1:
        return
    widths = [max(len(row[n]) for row in cells) for n in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
