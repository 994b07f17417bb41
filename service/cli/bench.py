"""`twinfer bench`"""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from twinfer.service.cli import options
from twinfer.service.cli.terminal import milliseconds, print_json, print_table, progress_bar, say

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UPS, _FEWEST_RUNS, _PROFILES, _KERNELS_SHOWN, _LAYERS_SHOWN = 2, 5, 5, 30, 3


def bench(
    xml: options.Xml,
    device: options.Device = "CPU",
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    seconds: Annotated[float, Option(min=0, help="How long to measure for.")] = 3.0,
    profile: Annotated[bool, Option("--profile", help="Also time each kernel, with its IR layers.")] = False,
    trace: Annotated[Path | None, Option(help="Write the profile here as a Chrome trace.")] = None,
    weights: options.Weights = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency and throughput on one device, host arrays in and out."""
    import numpy as np

    from twinfer.runtime.devices.catalog import DeviceId
    from twinfer.runtime.workers import DisposableWorkers
    from twinfer.service.cli.files import OpenModel

    wanted = DeviceId.parse(device)
    with DisposableWorkers() as workers, workers.lease(wanted) as worker:
        with progress_bar("compiling") as progress:
            model = OpenModel(xml, weights)
            call = wanted, model.files, model.inputs(inputs, shape, seed), timeout
            info, started = worker.describe(wanted), perf_counter()
            first = worker.run(*call, progress)
            first_seconds = perf_counter() - started
        for _ in range(_WARM_UPS):
            worker.run(*call)
        times: list[float] = []
        started = perf_counter()
        while len(times) < _FEWEST_RUNS or perf_counter() - started < seconds:
            times.append(worker.run(*call).seconds)
        profiles = [worker.profile(*call) for _ in range(_PROFILES if profile or trace else 0)]
    figures = {
        "device": first.device,
        "name": info.name,
        "emulated": info.emulated,
        "fallback_layers": first.fallback_layers,
        "inputs": {spec.name: list(array.shape) for spec, array in zip(model.signature.inputs, call[2], strict=True)},
        "first_answer_seconds": first_seconds,
        "runs": len(times),
        "latency_seconds": {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()},
        "calls_per_second": len(times) / sum(times),
        "kernels": (kernels := _medians(profiles)),
    }
    if trace:
        trace.write_text(json.dumps(_chrome_trace(kernels)))
    (print_json if as_json else _print)(figures)


def _medians(profiles: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    return [
        {"layers": list(timings[0].layers), "seconds": statistics.median(timing.seconds for timing in timings)}
        for timings in zip(*profiles, strict=False)
    ]


def _label(layers: Sequence[str]) -> str:
    more = len(layers) - _LAYERS_SHOWN
    return (", ".join(layers[:_LAYERS_SHOWN]) or "(no layer)") + (f" and {more} more" if more > 0 else "")


def _chrome_trace(kernels: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The kernels are timed one by one, and laid end to end."""
    starts = itertools.accumulate((kernel["seconds"] for kernel in kernels), initial=0)
    events = [
        {"name": _label(k["layers"]), "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": k["seconds"] * 1e6}
        | {"args": {"layers": k["layers"]}}
        for k, start in zip(kernels, starts, strict=False)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _print(figures: dict[str, Any]) -> None:
    say(f"{figures['device']}: {figures['name']}" + " (emulated)" * figures["emulated"])
    say("inputs: " + ", ".join(f"{name} {shape}" for name, shape in figures["inputs"].items()))
    say(f"first answer in {figures['first_answer_seconds']:.2f} s; {figures['fallback_layers']} fallback layers")
    latencies = map(milliseconds, figures["latency_seconds"].values())
    print_table(
        ["runs", *_PERCENTILES, "calls/s"], [[figures["runs"], *latencies, f"{figures['calls_per_second']:,.1f}"]]
    )
    if kernels := figures["kernels"]:
        total = sum(kernel["seconds"] for kernel in kernels)
        slowest = sorted(enumerate(kernels), key=lambda pair: -pair[1]["seconds"])[:_KERNELS_SHOWN]
        say(f"\nthe slowest {len(slowest)} of {len(kernels)} kernels, which take {milliseconds(total)} in all")
        rows = ([n, milliseconds(k["seconds"]), f"{k['seconds'] / total:.1%}", _label(k["layers"])] for n, k in slowest)
        print_table(["kernel", "time", "share", "layers"], rows)
