"""Converts six models with twinfer's PyTorch front end and with OpenVINO's converter, and times the two IRs.

Both have dynamic sizes, and both must give PyTorch's outputs at sizes other than those of the examples.
"""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from engines import ENGINES, OURS, PEER
from export_openvino import Positional, example
from openvino_peer import openvino
from timing import alternate, print_table, require_close, seconds, verdict
from workloads import WORKLOADS, Workload

import twinfer

NAMES = ("resnet50", "minilm", "bert", "vit", "distilgpt2", "whisper_tiny")
LIMIT = 1.1


def convert(workload: Workload, network: Positional, ours: Path, theirs: Path) -> float:
    """Write both IRs, and return the seconds that ours took."""
    inputs = example(workload, 2)
    free = tuple(dict.fromkeys(range(1 if x.is_floating_point() else 2), torch.export.Dim.DYNAMIC) for x in inputs)
    taken = seconds(lambda: twinfer.convert(network, inputs, ours, dynamic_shapes={"tensors": free}))
    model = openvino.convert_model(network, example_input=inputs)
    for n, port in enumerate(model.inputs):
        port.get_tensor().set_names({f"tensors_{n}"})
    openvino.save_model(model, theirs, compress_to_fp16=False)
    return taken


def as_feed(inputs: tuple[torch.Tensor, ...]) -> dict[str, np.ndarray]:
    return {f"tensors_{n}": x.numpy() for n, x in enumerate(inputs)}


@torch.no_grad()
def measure(workload: Workload, network: Positional, threads: int, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.xml") for name in (OURS, PEER)}
        row = [workload.name, f"{convert(workload, network, *files.values()):.0f}"]
        timed = example(workload, 1)
        other = tuple(x if x.is_floating_point() else x[:, -7:].contiguous() for x in example(workload, 3))
        checks = [(as_feed(inputs), network(*inputs).numpy()) for inputs in (other, timed)]
        for runtime in (OURS, PEER):
            engines = {converter: ENGINES[runtime](xml, threads) for converter, xml in files.items()}
            for feed, expected in checks:
                require_close(f"{workload.name} on {runtime}", engines[OURS](feed), expected, workload.tolerance)
            times = alternate({name: partial(engine, as_feed(timed)) for name, engine in engines.items()}, rounds)
            ratio = times[OURS] / times[PEER]
            row += [f"{times[OURS] * 1e3:.1f}", f"{times[PEER] * 1e3:.1f}", f"{ratio:.2f} {verdict(ratio, LIMIT)}"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = [
        measure(WORKLOADS[name], Positional(WORKLOADS[name]), options.threads, options.rounds) for name in options.names
    ]
    columns = [f"{what} on {runtime}" for runtime in (OURS, PEER) for what in ("our IR, ms", "their IR, ms", "ratio")]
    print_table("twinfer's front end against OpenVINO's converter", ["model", "converting, s", *columns], rows)


if __name__ == "__main__":
    main()
