"""Times twinfer's CPU device beside OpenVINO and ONNX Runtime. docs/performance.md describes the method."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peak
from engines import ENGINES, ONNX, OURS, PEER
from timing import alternate, print_table, require_close, seconds, verdict
from workloads import TOKENS, WORKLOADS, Workload, export_missing, tokens

from twinfer.kernels.cpu.backend import CpuBackend

HERE = Path(__file__).parent
HEADLINE = ("resnet50", "minilm", "bert", "vit", "distilgpt2", "whisper_tiny")
STUDIED = ("resnet50", "bert")
RESTARTED = (*STUDIED, "smollm2", "smollm2_int4")
LARGE_BATCH = 10
LENGTHS = (1, 16, TOKENS)


@dataclass
class Bench:
    folder: Path
    threads: int
    rounds: int

    def latencies(self, workload: Workload) -> dict[str, float]:
        print(f"timing {workload.name}", file=sys.stderr)
        names = [OURS, PEER] if workload.quantised else [OURS, PEER, ONNX]
        calls = {n: partial(ENGINES[n](workload.xml(self.folder), self.threads), workload.feed()) for n in names}
        expected = calls[PEER]().copy()
        for name, call in calls.items():
            require_close(f"{workload.name} on {name}", call(), expected, workload.tolerance)
        return alternate(calls, self.rounds)

    def fresh(self, engine: str, workload: Workload, batch: int = 1, cache: str | None = None) -> list[float]:
        """Return the seconds to the first answer and the peak memory of a new process."""
        caches = {"TWINFER_CACHE": cache, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""} if cache else {}
        arguments = HERE / "fresh.py", engine, workload.xml(self.folder), workload.name, self.threads, batch
        printed = subprocess.check_output([sys.executable, *map(str, arguments)], env=os.environ | caches)
        return [float(figure) for figure in printed.split()]

    def latency_rows(self, workloads: Sequence[Workload], peak_flops: float) -> Iterator[list[str]]:
        ratios = {}
        for workload in workloads:
            taken = self.latencies(workload)
            ratio = ratios[workload.name] = taken[OURS] / taken[PEER]
            rate = int(workload.xml(self.folder).with_suffix(".flops").read_text()) / peak_flops
            times = [f"{taken[n] * 1e3:.1f} ({rate / taken[n]:.0%})" if n in taken else "" for n in (OURS, PEER, ONNX)]
            target = verdict(ratio, 2.0 if workload.quantised else 1.0 if workload.name == "resnet50" else 1.35)
            yield [workload.name, *times, f"{ratio:.2f}", target]
        if ratios.keys() >= set(HEADLINE):
            mean = statistics.geometric_mean(ratios[name] for name in HEADLINE)
            yield ["geometric mean of the first six", "", "", "", f"{mean:.2f}", verdict(mean, 1.10)]

    def quantised_rows(self, workloads: Sequence[Workload]) -> Iterator[list[str]]:
        """The two may be within a percent, so they alternate in many short rounds."""
        for workload in (w for w in workloads if w.unquantised):
            pair = [workload, WORKLOADS[workload.unquantised]]
            runs = {w.name: ENGINES[OURS](w.xml(self.folder), self.threads) for w in pair}
            texts = {f"{workload.name}, {length}": tokens(1, length) for length in LENGTHS}
            for name, feed in (texts if workload.feed is tokens else {workload.name: workload.feed()}).items():
                ours, f32 = alternate({n: partial(run, feed) for n, run in runs.items()}, 5 * self.rounds, 2).values()
                yield [name, f"{ours * 1e3:.1f}", f"{f32 * 1e3:.1f}", f"{ours / f32:.3f}", verdict(ours / f32, 1.0)]

    def memory_row(self, workload: Workload) -> list[str]:
        ours, theirs = (self.fresh(engine, workload)[1] for engine in (OURS, PEER))
        ratio = ours / theirs
        return [workload.name, f"{ours / 1e6:.0f}", f"{theirs / 1e6:.0f}", f"{ratio:.2f}", verdict(ratio, 1.3)]

    def first_answer_row(self, workload: Workload) -> list[str]:
        with tempfile.TemporaryDirectory() as cache:
            starts = range(1 + self.rounds)
            first, *later = ([self.fresh(name, workload, cache=cache)[0] for name in (OURS, PEER)] for _ in starts)
        cold, (warm, peer) = first[0], map(statistics.median, zip(*later, strict=True))
        times = f"{cold:.1f}", verdict(cold, 30), f"{warm:.2f}", f"{peer:.2f}"
        return [workload.name, *times, f"{warm / peer:.2f}", verdict(warm / peer, 2)]

    def batch_row(self, workload: Workload) -> list[str]:
        run, sizes = ENGINES[OURS](workload.xml(self.folder), self.threads), (1, LARGE_BATCH)
        small, large = alternate({str(n): partial(run, workload.feed(n)) for n in sizes}, self.rounds, 1).values()
        less, more = (self.fresh(OURS, workload, n)[1] for n in sizes)
        growths = large / small, more / less
        return [workload.name, *(cell for x in growths for cell in (f"{x:.2f}", verdict(x, LARGE_BATCH)))]

    def new_length_row(self, workload: Workload) -> list[str]:
        from twinfer.runtime.devices import catalog

        run = ENGINES[OURS](workload.xml(self.folder), self.threads)
        run(tokens())
        backend = vars(catalog.find(catalog.DeviceId.parse("CPU")))["backend"]
        builds, extra = backend.builds, []
        for length in range(TOKENS - 1, TOKENS // 4, -7):
            first, *again = (seconds(partial(run, tokens(1, length))) for _ in range(4))
            extra.append((first - statistics.median(again)) * 1e3)
        compiles, median = backend.builds - builds, statistics.median(extra)
        return [workload.name, str(compiles), verdict(compiles, 0), f"{median:.1f}", verdict(median, 10)]

    def report(self, workloads: Sequence[Workload]) -> None:
        peak_flops, machine = peak.flops(self.threads), CpuBackend(self.threads).describe()
        print(", ".join(f"{key}: {value}" for key, value in machine.items()), f"peak: {peak_flops / 1e9:.0f} GFLOP/s")
        header = ["model", OURS, PEER, ONNX, "ratio", "target"]
        print_table("Batch 1: median ms (share of the f32 peak)", header, self.latency_rows(workloads, peak_flops))
        header = ["model, tokens", "quantised", "f32", "ratio", "target"]
        print_table("Beside twinfer's own f32: median ms", header, self.quantised_rows(workloads))
        print_table("Peak memory, MB", ["model", OURS, PEER, "ratio", "target"], map(self.memory_row, workloads))
        studied = [workload for workload in workloads if workload.name in STUDIED]
        header = ["model", "empty cache", "target", "warm cache", PEER, "ratio", "target"]
        restarted = [workload for workload in workloads if workload.name in RESTARTED]
        print_table("Seconds to the first answer", header, map(self.first_answer_row, restarted))
        header = ["model", "time", "target", "memory", "target"]
        print_table(f"Growth from batch 1 to {LARGE_BATCH}", header, map(self.batch_row, studied))
        header = ["model", "compiles", "target", "ms more", "target"]
        texts = [workload for workload in studied if workload.feed is tokens]
        print_table("A sequence length not seen before", header, map(self.new_length_row, texts))


def main() -> None:
    usual = [*HEADLINE, *(name for name, workload in WORKLOADS.items() if workload.unquantised)]
    known = [name for name, workload in WORKLOADS.items() if not workload.is_deployed]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=usual, help=f"any of {', '.join(known)}")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for exported models")
    parser.add_argument("--threads", type=int, default=CpuBackend().threads)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    bench, workloads = Bench(options.folder, options.threads, options.rounds), [WORKLOADS[n] for n in options.names]
    export_missing(options.folder, [name for w in workloads for name in (w.name, w.unquantised) if name])
    bench.report(workloads)


if __name__ == "__main__":
    main()
