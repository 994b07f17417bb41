"""What a version has served, as Triton's statistics extension counts it."""

import bisect
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, float("inf"))
TOKEN_RATE_BOUNDS = (1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, 1000.0, float("inf"))


@dataclass(slots=True)
class Tally:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += int(seconds * 1e9)


@dataclass(slots=True)
class Stages:
    success: Tally = field(default_factory=Tally)
    fail: Tally = field(default_factory=Tally)
    queue: Tally = field(default_factory=Tally)
    compute_input: Tally = field(default_factory=Tally)
    compute_infer: Tally = field(default_factory=Tally)
    compute_output: Tally = field(default_factory=Tally)
    cache_hit: Tally = field(default_factory=Tally)
    cache_miss: Tally = field(default_factory=Tally)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * len(bounds)
        """Each entry counts the values that fell under its bound and above the one before."""
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(slots=True)
class TextStatistics:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: Histogram = field(default_factory=lambda: Histogram(LATENCY_BOUNDS))
    tokens_per_second: Histogram = field(default_factory=lambda: Histogram(TOKEN_RATE_BOUNDS))
    """Each finished answer adds the rate of its tokens after the first."""


@dataclass(slots=True)
class Statistics:
    last_inference: int = 0
    """This time is in milliseconds since the epoch."""
    stages: Stages = field(default_factory=Stages)
    executions: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    """These are keyed by batch size. A model that does not batch counts each call as 1."""
    latencies: list[int] = field(default_factory=lambda: [0] * len(LATENCY_BOUNDS))
    """Each entry counts the successful calls that fell under its bound and above the one before."""
    text: TextStatistics = field(default_factory=TextStatistics)

    def record_success(self, seconds: float) -> None:
        self.stages.success.add(seconds)
        self.latencies[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def record_execution(self, batch_size: int, seconds: float) -> None:
        self.last_inference = time.time_ns() // 1_000_000
        self.executions[batch_size].add(seconds)
