"""Plants seeded faults in a device, and scores how well triage finds them.

`make bench-triage` puts tests/support and tests/support/planted on the path, for the device and the graph builder.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from triage_cases import FAMILIES, Planted, Rng, anywhere
from twinfer_planted import VARIABLE, PlantedExecutable, write_plan
from workloads import WORKLOADS

from twinfer.runtime.diff import DiffRequest, compare
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.triage import triage
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.workers import DisposableWorkers

REAL_MODELS = ("resnet50", "bert")
FAULTS_IN_EACH = 4


class Score(NamedTuple):
    is_right: bool
    """The planted layer is blamed, and none beyond those that the fault needs."""
    kept: int
    trials: int
    seconds: float


def real_model(name: str, folder: Path) -> Callable[[Rng], Planted | None]:
    graph, inputs = read_model(WORKLOADS[name].xml(folder)), list(WORKLOADS[name].feed().values())
    return lambda rng: anywhere(graph, inputs, rng, fused=rng.random() < 0.5)


def shows(case: Planted) -> bool:
    """A fault that leaves the model's outputs as they were gives nobody a reason to run triage."""
    if case.plant.damage == "crash":
        return True
    reference = ReferenceCase.of(case.graph, case.inputs)
    (call,) = reference.calls
    try:
        outputs = PlantedExecutable(case.graph, [case.plant]).run(case.inputs).outputs
    except Exception:
        return True
    return any(
        not compare("", y, call.expected[n], reference.noise(call, n, None)).match for n, y in enumerate(outputs)
    )


def faults(make: Callable[[Rng], Planted | None], count: int, seed: int) -> Iterator[Planted]:
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        while (case := make(rng)) is None or not shows(case):
            pass
        yield case


def score(case: Planted, workers: DisposableWorkers) -> Score:
    write_plan(os.environ[VARIABLE], case.plant)
    inputs = [(port.name, array) for port, array in zip(case.graph.inputs, case.inputs, strict=True)]
    with tempfile.TemporaryDirectory() as bundle:
        result = triage(case.graph, DiffRequest(inputs, devices=["PLANTED"]), workers, Path(bundle))
    is_right = set(result.layers) == {case.plant.layer, *case.plant.fused_with}
    if not is_right:
        print(f"missed {case.plant}: {result.finding} {result.layers}", file=sys.stderr)
    kept = result.faults[0].reproducer_layers if result.faults else None
    return Score(is_right, len(case.graph.nodes) if kept is None else kept, result.trials, result.seconds)


def row(name: str, scores: list[Score]) -> str:
    right, kept, trials, seconds = zip(*scores, strict=True)
    medians = f"{statistics.median(kept):g} | {statistics.median(trials):g}"
    return f"| {name} | {sum(right)} of {len(scores)} | {medians} | {max(seconds):.1f} s |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="the folder of exported models; without it they are left out")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    real = {name: (FAULTS_IN_EACH, real_model(name, options.models)) for name in REAL_MODELS if options.models}
    everything: list[Score] = []
    print("| fault | right layers | median reproducer, layers | median trials | slowest |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, DisposableWorkers() as workers:
        os.environ[VARIABLE] = str(Path(folder, "plan.json"))
        for number, (name, (count, make)) in enumerate((FAMILIES | real).items()):
            scores = [score(case, workers) for case in faults(make, count, 100 * options.seed + number)]
            everything += scores
            print(row(name, scores), flush=True)
    print(row("all", everything))
    share = statistics.mean(found.is_right for found in everything)
    return 0 if share >= 0.95 and statistics.median(found.kept for found in everything) <= 2 else 1


if __name__ == "__main__":
    sys.exit(main())
