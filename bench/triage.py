"""Plants seeded faults in a device, and scores how well the diff sees them and triage finds them.

`make bench-triage` puts tests/support and its two plug-ins on the path, for the devices and the graph builder.
"""

from __future__ import annotations

import argparse
import gc
import math
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import twinfer_fickle
import twinfer_planted
from triage_cases import FAMILIES, Planted, Rng, anywhere
from triage_conditions import CONDITIONS, HEALTHY, Families
from workloads import WORKLOADS

from twinfer.runtime.diff import DiffRequest, compare, diff
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.triage import TriageResult, triage
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.workers import DisposableWorkers, LocalTransport, ModelFiles

REAL_MODELS = ("resnet50", "bert")
FAULTS_IN_EACH = 4


class Score(NamedTuple):
    is_seen: bool
    """The diff's verdict was not `match`."""
    is_blamed: bool
    """Triage reported some fault."""
    is_right: bool
    kept: int | None
    """The reproducer has this many layers."""
    trials: int
    seconds: float


def load_real_model(name: str, folder: Path) -> Callable[[Rng], Planted | None]:
    graph, inputs = read_model(WORKLOADS[name].xml(folder)), list(WORKLOADS[name].feed().values())
    return lambda rng: anywhere(graph, inputs, rng, fused=rng.random() < 0.5)


def crashes(case: Planted) -> bool:
    return isinstance(case.plant, twinfer_planted.Plant) and case.plant.damage == "crash"


def shows(case: Planted) -> bool:
    """Tell whether a fault at f32 changes the model's outputs, as otherwise nobody has a reason to run triage."""
    if not isinstance(case.plant, twinfer_planted.Plant) or crashes(case):
        return True
    reference = ReferenceCase.of(case.graph, case.inputs)
    (call,) = reference.calls
    try:
        outputs = twinfer_planted.PlantedExecutable(case.graph, [case.plant]).run(case.inputs).outputs
    except Exception:
        return True
    return any(
        not compare("", y, call.expected[n], reference.noise(call, n, None)).match for n, y in enumerate(outputs)
    )


def draw_cases(make: Callable[[Rng], Planted | None], count: int, seed: int) -> Iterator[Planted]:
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        while (case := make(rng)) is None or not shows(case):
            pass
        yield case


def is_right(case: Planted, result: TriageResult) -> bool:
    """Tell whether triage blames the planted layer and none beyond those that the fault needs, at the right step."""
    layers = set(result.layers)
    if case.sensitive:
        return result.finding == "precision" and case.sensitive[0] in layers and layers <= set(case.sensitive)
    if case.plant is None:
        return not result.faults
    if isinstance(case.plant, twinfer_planted.Plant):
        return result.finding != "precision" and layers == {case.plant.layer, *case.plant.fused_with}
    return layers == {case.plant.layer} and case.first_step in (None, result.first_mismatch_step)


def score(case: Planted) -> Score:
    for device, kind in ((twinfer_planted, twinfer_planted.Plant), (twinfer_fickle, twinfer_fickle.Quirk)):
        device.write_plan(os.environ[device.VARIABLE], *([case.plant] if isinstance(case.plant, kind) else []))
    inputs = [(port.name, array) for port, array in zip(case.graph.inputs, case.inputs, strict=not case.steps)]
    request = DiffRequest(inputs, devices=[case.device], steps=case.steps, repeat=case.repeat)
    # Starting a process takes longer than most cases do, so only a crash gets one.
    transport = None if crashes(case) else LocalTransport
    with tempfile.TemporaryDirectory() as folder, DisposableWorkers(transport) as workers:
        write_model(case.graph, xml := Path(folder, "model.xml"))
        verdict = diff(ModelFiles(xml), request, workers).verdict
        result = triage(case.graph, request, workers, Path(folder, "repro"))
    is_faulty = bool(case.plant or case.sensitive)
    if not is_right(case, result) or (verdict != "match") != is_faulty:
        found = f"diff {verdict}; triage {result.finding} {result.layers}, step {result.first_mismatch_step}"
        print(f"wrong on {case.device} with {case.plant or case.sensitive or 'no fault'}: {found}", file=sys.stderr)
    kept = result.faults[0].reproducer_layers if result.faults else None
    return Score(verdict != "match", bool(result.faults), is_right(case, result), kept, result.trials, result.seconds)


def format_faults(name: str, scores: list[Score]) -> str:
    seen, _, right, kept, trials, seconds = zip(*scores, strict=True)
    sizes = [size for size in kept if size is not None]
    medians = f"{statistics.median(sizes):g}" if sizes else "none", f"{statistics.median(trials):g}"
    counts = (f"{sum(found)} of {len(scores)}" for found in (seen, right))
    return f"| {' | '.join([name, *counts, *medians])} | {max(seconds):.1f} s |"


def format_alarms(name: str, scores: list[Score]) -> str:
    seen, blamed, *_ = zip(*scores, strict=True)
    return f"| {name} | {sum(seen)} of {len(scores)} | {sum(blamed)} of {len(scores)} |"


def print_table(
    headers: list[str], families: Families, format_row: Callable[[str, list[Score]], str], options: argparse.Namespace
) -> list[Score]:
    print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    everything: list[Score] = []
    for number, (name, (count, make)) in enumerate(families.items()):
        if re.search(options.only, name):
            cases = draw_cases(make, math.ceil(count * options.scale), 100 * options.seed + number)
            scores = [score(case) for case in cases]
            everything += scores
            print(format_row(name, scores), flush=True)
    if everything:
        print(format_row("all", everything))
    return everything


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="the folder of exported models; without it they are left out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of cases")
    parser.add_argument("--only", default="", help="run just the rows whose names match this pattern")
    options = parser.parse_args()
    gc.freeze()  # unloading a model collects garbage, which would otherwise walk every imported module
    real = {name: (FAULTS_IN_EACH, load_real_model(name, options.models)) for name in REAL_MODELS if options.models}
    with tempfile.TemporaryDirectory() as folder:
        for device in (twinfer_planted, twinfer_fickle):
            os.environ[device.VARIABLE] = str(Path(folder, f"{device.VARIABLE}.json"))
        headers = ["fault", "diff sees it", "right layers", "median reproducer, layers", "median trials", "slowest"]
        faulty = print_table(headers, FAMILIES | CONDITIONS | real, format_faults, options)
        healthy = print_table(["healthy case", "diff's alarms", "triage's alarms"], HEALTHY, format_alarms, options)
    if not faulty and not healthy:
        parser.error("no case was chosen")
    sizes = [found.kept for found in faulty if found.kept is not None]
    misses = max(sum(not found.is_seen for found in faulty), sum(not found.is_right for found in faulty))
    has_alarms = any(found.is_seen or found.is_blamed for found in healthy)
    return int(misses > 0.05 * len(faulty) or has_alarms or statistics.median(sizes or [0]) > 2)


if __name__ == "__main__":
    sys.exit(main())
