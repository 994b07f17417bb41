"""`twinfer bench`"""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import BadParameter, Option

from twinfer.service.cli import options
from twinfer.service.cli.terminal import milliseconds, print_json, print_table, progress_bar, say

if TYPE_CHECKING:
    import numpy as np

    from twinfer.runtime.devices.catalog import DeviceId
    from twinfer.runtime.workers import Worker
    from twinfer.service.cli.files import OpenModel

_Measured = tuple[dict[str, Any], list[float], list[list[Any]]]
_DECODING_STEPS = 32
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UPS, _FEWEST_RUNS, _PROFILES, _KERNELS_SHOWN, _LAYERS_SHOWN = 2, 5, 5, 30, 3


def bench(
    xml: options.XmlOrFolder,
    device: options.Device = "CPU",
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    seconds: Annotated[float, Option(min=0, help="How long to measure for.")] = 3.0,
    profile: Annotated[bool, Option("--profile", help="Also time each kernel, with its IR layers.")] = False,
    trace: Annotated[Path | None, Option(help="Write the profile here as a Chrome trace.")] = None,
    decode: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="Time a language model's decoding step after so many tokens.")
    ] = None,
    requests: Annotated[int, Option(min=1, help="With --decode, the answers that share each step.")] = 1,
    weights: options.Weights = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency and throughput on one device, host arrays in and out."""
    import numpy as np

    from twinfer.runtime.devices.catalog import DeviceId
    from twinfer.runtime.workers import DisposableWorkers
    from twinfer.service.cli.files import OpenModel

    if decode and (inputs or shape):
        raise BadParameter("a decoding step makes its own inputs", param_hint="--decode")
    if requests > 1 and not decode:
        raise BadParameter("it needs --decode", param_hint="--requests")
    wanted, profiles = DeviceId.parse(device), _PROFILES if profile or trace else 0
    with DisposableWorkers() as workers, workers.lease(wanted) as worker:
        model, info = OpenModel(xml, weights), worker.describe(wanted)
        subject = _Subject(worker, wanted, model, timeout, profiles)
        if decode:
            facts, times, profiled = subject.time_decoding(decode, requests)
        else:
            facts, times, profiled = subject.time_calls(model.inputs(inputs, shape, seed), seconds)
    figures = {
        "device": info.id + wanted.suffix,
        "name": info.name,
        "emulated": info.emulated,
        **facts,
        "runs": len(times),
        "latency_seconds": {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()},
        "calls_per_second": len(times) / sum(times),
        "kernels": (kernels := _medians(profiled)),
    }
    if trace:
        trace.write_text(json.dumps(_chrome_trace(kernels)))
    (print_json if as_json else _print)(figures)


class _Subject(NamedTuple):
    """Its methods return some facts, the seconds of each run, and the profiles."""

    worker: Worker
    device: DeviceId
    model: OpenModel
    timeout: float
    profiles: int

    def time_calls(self, inputs: list[np.ndarray], seconds: float) -> _Measured:
        call = self.device, self.model.files, inputs, self.timeout
        with progress_bar("compiling") as progress:
            started = perf_counter()
            first = self.worker.run(*call, progress)
            first_seconds = perf_counter() - started
        for _ in range(_WARM_UPS):
            self.worker.run(*call)
        times: list[float] = []
        started = perf_counter()
        while len(times) < _FEWEST_RUNS or perf_counter() - started < seconds:
            times.append(self.worker.run(*call).seconds)
        shapes = {spec.name: list(x.shape) for spec, x in zip(self.model.signature.inputs, inputs, strict=True)}
        facts = {"fallback_layers": first.fallback_layers, "inputs": shapes, "first_answer_seconds": first_seconds}
        return facts, times, [self.worker.profile(*call) for _ in range(self.profiles)]

    def time_decoding(self, length: int, requests: int) -> _Measured:
        from twinfer.runtime.generation.ports import TextTask, needs_whole_prompt
        from twinfer.runtime.generation.text_model import TextModel
        from twinfer.runtime.workers import Request

        text = TextModel(self.model.path.parent, self.model.signature, needs_whole_prompt(self.model.graph))
        text.require(TextTask.GENERATION)
        arguments = text.decoding, length, requests, _DECODING_STEPS, self.profiles
        with progress_bar("compiling") as progress:
            request = Request("time_decoding", monotonic() + self.timeout, self.device, self.model.files, arguments)
            taken = self.worker.ask(request._replace(progress=progress))
        step = {"engine": taken.engine, "tokens": length, "requests": requests}
        return {"fallback_layers": taken.fallback_layers, "decoding": step}, taken.seconds, taken.profiles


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
    if step := figures.get("decoding"):
        done = f"a step of the {step['engine']} engine after {step['tokens']} tokens, in a batch of {step['requests']}"
    else:
        say("inputs: " + ", ".join(f"{name} {shape}" for name, shape in figures["inputs"].items()))
        done = f"first answer in {figures['first_answer_seconds']:.2f} s"
    say(f"{done}; {figures['fallback_layers']} fallback layers")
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
