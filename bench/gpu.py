"""Times twinfer's GPU device beside compiled PyTorch as a CUDA graph. docs/performance-gpu.md describes the method."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Barrier
from typing import Any, NamedTuple

import numpy as np
from timing import alternate, print_table, relative_error, require_close, seconds, verdict
from workloads import WORKLOADS, Feed

import twinfer
from twinfer.runtime.devices import catalog
from twinfer.runtime.generation.decoding import Row
from twinfer.runtime.generation.paged_decoding import open_decoder

TUNED, UNTUNED, LANGUAGE_MODELS = ("resnet50", "bert"), ("vit", "minilm"), ("smollm2", "large")
BATCHES = (1, 32)
TOLERANCES = {"f32": 1e-4, "f16": 1e-2}
"""They bound the relative L2 error against OpenVINO on the CPU in f32."""
LIMITS = {"f32": (0.75, 1.1), "f16": (1.1, 1.5)}
"""They bound the mean ratio and the worst."""
_LEAST_BANDWIDTH_SHARE = 0.5
_ROUNDING_MARGIN = 1.5
_PROMPT_TOKENS = 64
_BURST = 10

Call = Callable[[], Any]


class Case(NamedTuple):
    """A case is prepared and timed in a process of its own."""

    model: str
    xml: Path
    precision: str
    batches: tuple[int, ...]


class Result(NamedTuple):
    case: Case
    batch: int
    error: float
    ours: float
    peer: float

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


def compute_reference(xml: Path, feed: Feed) -> np.ndarray:
    from openvino_peer import openvino

    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    return openvino.Core().compile_model(xml, "CPU", exact).create_infer_request().infer(feed)[0]


def check(case: Case, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    require_close(f"{case.model}, {case.precision}, twinfer", actual, expected, tolerance)
    return relative_error(actual, expected)


def check_logits(case: Case, actual: np.ndarray, expected: np.ndarray, feed: Feed) -> float:
    """Seeded weights can amplify f16's rounding past the tolerance. The bound is then measured, on the reference."""
    tolerance = TOLERANCES[case.precision]
    if relative_error(actual, expected) > tolerance:
        healthy = relative_error(twinfer.load(case.xml, f"REF@{case.precision}")(feed)["logits"][0, -1], expected)
        print(f"{case.model}: rounding alone gives the reference an error of {healthy:.1e}", file=sys.stderr)
        tolerance = _ROUNDING_MARGIN * healthy
    return check(case, actual, expected, tolerance)


def prepare_model(case: Case) -> Iterator[tuple[float, Call, Call]]:
    """Yield for each batch twinfer's error, its call and the peer's. The first and the last row are checked."""
    import gpu_peer

    model = twinfer.load(case.xml, f"GPU@{case.precision}")
    feeds = [WORKLOADS[case.model].feed(batch) for batch in case.batches]
    calls = [lambda feed=feed: next(iter(model(feed).values())) for feed in feeds]
    ends = [call()[[0, -1]] for call in calls]
    for feed, call, actual in zip(feeds, calls, ends, strict=True):
        expected = compute_reference(case.xml, {name: x[[0, -1]] for name, x in feed.items()})
        error = check(case, actual, expected, TOLERANCES[case.precision])
        yield error, call, gpu_peer.compile_model(case.model, case.precision, feed, TOLERANCES[case.precision])


def prepare_decoding(case: Case) -> Iterator[tuple[float, Call, Call]]:
    """Both calls take a step and give the likeliest tokens on the host. The last row's first logits are checked."""
    import gpu_peer

    (batch,) = case.batches
    prompts = np.random.default_rng(0).integers(1000, 20000, (batch, _PROMPT_TOKENS + 1))
    ids = prompts[-1:]
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    feed["beam_idx"] = np.int32([0])
    peer = gpu_peer.compile_step(case.xml.parent, prompts, TOLERANCES[case.precision])
    reference = ThreadPoolExecutor(1).submit(compute_reference, case.xml, feed)
    model = twinfer.load(case.xml, f"GPU@{case.precision}")
    context = model._contexts.executable
    decoder = open_decoder(context, model._text.decoding)
    caches = [decoder.decode(context, [Row(None, 0, prompt[:-1].tolist())], None).caches[0] for prompt in prompts]
    rows = [Row(cache, _PROMPT_TOKENS, [token]) for cache, token in zip(caches, prompts[:, -1].tolist(), strict=True)]

    def step() -> Sequence[int]:
        _, caches, _, tokens = decoder.decode(context, rows, None, is_greedy=True)
        rows[:] = (Row(cache, row.position + 1, [t]) for cache, row, t in zip(caches, rows, tokens, strict=True))
        return tokens

    logits = decoder.decode(context, rows, None).logits
    error = check_logits(case, logits[-1], reference.result()[0, -1], feed)
    if list(step()) != logits.argmax(-1).tolist():
        raise SystemExit(f"{case.model}: a greedy step's tokens are not those of the largest logits")
    yield error, step, peer


def measure(case: Case, rounds: int, ready: Barrier, alone: AbstractContextManager) -> list[Result]:
    """Cases are prepared side by side. Once all are ready, one at a time is timed."""
    started = time.perf_counter()
    try:
        import gpu_peer

        gpu_peer.configure()
        prepared = list((prepare_decoding if case.model in LANGUAGE_MODELS else prepare_model)(case))
        print(f"{case.model}, {case.precision}: ready in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    finally:
        ready.wait()
    with alone:
        return [
            Result(case, batch, error, *alternate({"twinfer": ours, "PyTorch": peer}, rounds, _BURST).values())
            for batch, (error, ours, peer) in zip(case.batches, prepared, strict=True)
        ]


def measure_all(cases: list[Case], jobs: int, rounds: int) -> list[Result]:
    """A case that fails is reported and left out, so the rows that it belongs to cannot be met."""
    spawning, results = multiprocessing.get_context("spawn"), []
    for start in range(0, len(cases), jobs):
        wave = cases[start : start + jobs]
        with spawning.Manager() as manager, ProcessPoolExecutor(len(wave), spawning) as pool:
            ready, alone = manager.Barrier(len(wave)), manager.Lock()
            for case, future in [(case, pool.submit(measure, case, rounds, ready, alone)) for case in wave]:
                if error := future.exception():
                    print(f"{case.model}, {case.precision} FAILED: {error!r}", file=sys.stderr)
                else:
                    results += future.result()
    return results


def time_first_answer(case: Case) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TWINFER_CACHE=empty, CUDA_CACHE_DISABLE="1")
        return seconds(lambda: twinfer.load(case.xml, f"GPU@{case.precision}")(WORKLOADS[case.model].feed(1)))


def report_first_answers(cases: list[Case]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, taken in zip(cases, pool.map(time_first_answer, cases), strict=True):
            print(f"first answer from an empty cache, {case.model} in {case.precision}: {taken:.1f} s", flush=True)


def tabulate(title: str, results: list[Result], find_share: Callable[[Result], float]) -> None:
    cells = [
        [
            r.case.model,
            str(r.batch),
            f"{r.ours * 1e3:.2f} ({find_share(r):.0%})",
            f"{r.peer * 1e3:.2f}",
            f"{r.ratio:.2f}",
            f"{r.error:.0e}",
        ]
        for r in results
    ]
    print_table(title, ["model", "batch", "twinfer ms", "PyTorch ms", "ratio", "our error"], cells)


def judge(title: str, results: list[Result], models: tuple[str, ...], mean_limit: float | None, limit: float) -> None:
    ratios = [r.ratio for r in results if r.case.model in models]
    if len(ratios) < len(models) * len(BATCHES):
        print(f"{title}: not all measured")
        return
    mean = statistics.geometric_mean(ratios)
    on_average = f"mean {mean:.2f} ({verdict(mean, mean_limit)}), " if mean_limit else ""
    print(f"{title}: {on_average}worst {max(ratios):.2f} ({verdict(max(ratios), limit)})")


def report(results: list[Result]) -> None:
    import gpu_peer

    gpu_peer.configure()
    decoding = [r for r in results if r.case.model in LANGUAGE_MODELS]
    for precision, limits in LIMITS.items():
        own = [r for r in results if r.case.precision == precision and r not in decoding]
        peak = gpu_peer.measure_peak_flops(precision)

        def find_share(r: Result, peak: float = peak) -> float:
            return int(r.case.xml.with_suffix(".flops").read_text()) * r.batch / r.ours / peak

        tabulate(f"{precision}, with the share of a measured peak of {peak / 1e12:.0f} TFLOP/s", own, find_share)
        for models in (TUNED, UNTUNED):
            judge(f"GPU {precision}, {' and '.join(models)}", own, models, *limits)

    bandwidth = gpu_peer.measure_bandwidth()

    def find_bandwidth_share(r: Result) -> float:
        return count_weight_bytes(r.case.xml) / r.ours / bandwidth

    title = f"A decoding step in f16, with the weights' share of a measured {bandwidth / 1e12:.2f} TB/s"
    tabulate(title, decoding, find_bandwidth_share)
    judge("GPU decoding", decoding, LANGUAGE_MODELS, None, 1.0)
    for share in (find_bandwidth_share(r) for r in decoding if (r.case.model, r.batch) == ("large", 1)):
        outcome = "met" if share >= _LEAST_BANDWIDTH_SHARE else "MISSED"
        print(f"large alone: {share:.0%} of the bandwidth (≥ {_LEAST_BANDWIDTH_SHARE:.0%}: {outcome})")


def count_weight_bytes(xml: Path) -> int:
    """Return the bytes that a step must read: all the weights, less an embedding table that the head does not share."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(xml.parent)
    unread = 0 if config.tie_word_embeddings else 2 * config.vocab_size * config.hidden_size
    return xml.with_suffix(".bin").stat().st_size - unread


def main() -> None:
    every = (*TUNED, *UNTUNED, *LANGUAGE_MODELS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds NAME/model.xml, and export_NAME/openvino_model.xml")
    parser.add_argument("--models", nargs="+", choices=every, default=every)
    parser.add_argument("--precisions", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--rounds", type=int, choices=range(1, 31), metavar="1..30", default=5)
    parser.add_argument("--jobs", type=int, default=1, help="prepare this many cases at once, each with its own memory")
    options = parser.parse_args()
    info = catalog.find(catalog.DeviceId.parse("GPU")).info
    if info.emulated:
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    cases = []
    for model in options.models:
        if model in LANGUAGE_MODELS:
            cases += [Case(model, options.folder / f"export_{model}/openvino_model.xml", "f16", (n,)) for n in BATCHES]
        else:
            cases += [Case(model, WORKLOADS[model].xml(options.folder), each, BATCHES) for each in options.precisions]
    if missing := sorted({str(case.xml) for case in cases if not case.xml.exists()}):
        raise SystemExit(f"export these first, as docs/performance-gpu.md says: {', '.join(missing)}")
    print(f"{info.name} ({info.driver}), with {len(os.sched_getaffinity(0))} cores", flush=True)
    results = measure_all(cases, options.jobs, options.rounds)
    report(results)
    report_first_answers([case for case in cases if case.model in TUNED])
    if len(results) < sum(len(case.batches) for case in cases):
        raise SystemExit("some cases failed")


if __name__ == "__main__":
    main()
