"""Times the CPU beside OpenVINO at f32, at bf16 and on int8 models. docs/performance.md describes the method."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import openvino_peer
from engines import OURS, PEER, load_twinfer
from timing import alternate, print_table, require_close, verdict
from workloads import WORKLOADS, Feed, export_missing

import twinfer
from twinfer.kernels.cpu.backend import CpuBackend

FLOATS = ("resnet50", "minilm", "bert", "vit", "distilgpt2", "whisper_tiny", "mobilenetv3", "csp_detector", "crnn")
QUANTISED = ("resnet50_int8", "mobilenetv3_int8", "csp_detector_int8")
_F32_TOLERANCE = 1e-4
_TRIAGE_SECONDS = 600


@dataclass(frozen=True)
class Table:
    device: str
    peer_precision: str
    models: Sequence[str]
    mean_limit: float
    worst_limit: float


TABLES = {
    "f32": Table("CPU", "f32", FLOATS, 0.85, 1.1),
    "bf16": Table("CPU@bf16", openvino_peer.read_default_precision(), FLOATS, 1.0, 1.3),
    "int8": Table("CPU", "f32", QUANTISED, 1.1, 1.4),
}


def make_feed(name: str, xml: Path) -> Feed:
    """Return a workload's inputs. Any other model must have fixed shapes, and gets noise."""
    if name in WORKLOADS:
        return WORKLOADS[name].feed()
    rng = np.random.default_rng(0)
    return {port.name: rng.standard_normal(port.shape, np.float32) for port in twinfer.load(xml, "REF").inputs}


def check_rounded(title: str, xml: Path, feed: Feed) -> str:
    """Judge by the reference, since two devices that both round may be far apart and both be right."""
    device = TABLES[title].device
    if title == "int8":
        result = twinfer.triage(xml, feed, device=device, budget=_TRIAGE_SECONDS, isolate=False)
        is_right, words = result.finding in ("none", "rounding"), f"triage: {result.finding}"
    else:
        report = twinfer.diff(xml, feed, devices=[device])
        is_right, words = report.verdict == "match", f"diff: {report.verdict}"
    if not is_right:
        raise SystemExit(f"{xml} on {device}: {words}")
    return words


def measure_rows(title: str, names: Sequence[str], options: argparse.Namespace) -> Iterator[list[str]]:
    table, ratios = TABLES[title], {}
    for name in names:
        print(f"timing {name} at {title}", file=sys.stderr)
        xml = options.folder / name / "model.xml"
        feed = make_feed(name, xml)
        ours = partial(load_twinfer(xml, options.threads, table.device), feed)
        theirs = partial(openvino_peer.load(xml, options.threads, table.peer_precision), feed)
        if title == "f32":
            require_close(name, ours(), theirs(), _F32_TOLERANCE)
            outputs = f"within {_F32_TOLERANCE:g}"
        else:
            outputs = "NOT CHECKED" if options.unchecked else check_rounded(title, xml, feed)
        taken = alternate({OURS: ours, PEER: theirs}, options.rounds)
        ratio = ratios[name] = taken[OURS] / taken[PEER]
        times = (f"{seconds * 1e3:.2f}" for seconds in taken.values())
        yield [name, outputs, *times, f"{ratio:.2f}", verdict(ratio, table.worst_limit)]
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios.values())
        yield ["geometric mean", "", "", "", f"{mean:.2f}", verdict(mean, table.mean_limit)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="a workload, or any other model in the folder")
    parser.add_argument("--table", action="append", choices=TABLES, help="by default, all that suit the models")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build" / "bench")
    parser.add_argument("--threads", type=int, default=CpuBackend().threads)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--unchecked", action="store_true", help="skip the diffs and triages, which take the longest")
    options = parser.parse_args()
    export_missing(
        options.folder, options.names or [name for t in options.table or TABLES for name in TABLES[t].models]
    )
    quantised = {name for name in options.names if "FakeQuantize" in (options.folder / name / "model.xml").read_text()}
    for title in options.table or TABLES:
        names = [name for name in options.names if (name in quantised) == (title == "int8")]
        peer = f"{PEER} at {TABLES[title].peer_precision}" if title == "bf16" else PEER
        rows = measure_rows(title, names if options.names else TABLES[title].models, options)
        header = ["model", "outputs", OURS, peer, "ratio", "target"]
        print_table(f"{title} on {options.threads} threads: median ms", header, rows)


if __name__ == "__main__":
    main()
