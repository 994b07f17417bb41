"""Times twinfer's GPU device beside compiled PyTorch as a CUDA graph. docs/performance-gpu.md describes the method."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch._inductor.config
from gpu_models import Bert, ResNet
from timing import alternate, print_table, relative_error, require_close, seconds, verdict
from torch.utils.flop_counter import FlopCounterMode
from workloads import TOKENS, Feed, images, tokens

from twinfer.runtime.devices import catalog
from twinfer.runtime.devices.base import Device, Executable

MODELS = {"ResNet-50": (ResNet, images), "BERT-base": (Bert, tokens)}
BATCHES = (1, 32)
_PEAK_SIDE = 8192


class Precision(NamedTuple):
    dtype: torch.dtype
    tolerance: float
    """It bounds the relative L2 error against PyTorch in f32."""
    mean_limit: float
    row_limit: float


PRECISIONS = {"f32": Precision(torch.float32, 1e-4, 0.75, 1.1), "f16": Precision(torch.float16, 1e-2, 1.1, 1.5)}


class Row(NamedTuple):
    model: str
    batch: int
    ours: float
    peer: float
    error: float
    operations: int


def move_to_card(feed: Feed) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}


def compile_peer(module: torch.nn.Module, dtype: torch.dtype, feed: Feed) -> Callable[[], np.ndarray]:
    """Return a call that copies the inputs to the card, replays the compiled module and fills a pinned output."""
    torch.compiler.reset()
    # cuDNN's f16 kernels are quickest with channels last, and its f32 ones with channels first.
    layout = torch.channels_last if dtype is torch.float16 else torch.contiguous_format
    compiled = torch.compile(copy.deepcopy(module).to(dtype=dtype, memory_format=layout), dynamic=False)
    inputs = move_to_card(feed)

    def forward() -> torch.Tensor:
        return compiled(**{name: x.to(memory_format=layout) if x.ndim == 4 else x for name, x in inputs.items()})

    for _ in range(3):  # it compiles, and cuDNN picks its algorithms
        forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()
    pinned = torch.empty_like(output, device="cpu", pin_memory=True)

    def call(_weights: object = compiled) -> np.ndarray:  # the graph does not keep them alive
        for name, array in feed.items():
            inputs[name].copy_(torch.from_numpy(array), non_blocking=True)
        graph.replay()
        pinned.copy_(output, non_blocking=True)
        torch.cuda.synchronize()
        return pinned.numpy()

    return call


def count_operations(module: torch.nn.Module, feed: Feed) -> int:
    """Count the operations in its matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        module(**move_to_card(feed))
    return counter.get_total_flops()


def peak_flops(dtype: torch.dtype) -> float:
    """Measure the best rate of cuBLAS on a large square product."""
    square = torch.randn(_PEAK_SIDE, _PEAK_SIDE, dtype=dtype, device="cuda")

    def multiply() -> None:
        torch.mm(square, square)
        torch.cuda.synchronize()

    return 2 * _PEAK_SIDE**3 / min(seconds(multiply) for _ in range(20))


def runner(executable: Executable, feed: Feed) -> Callable[[], np.ndarray]:
    return lambda: executable.run(list(feed.values())).outputs[0]


def measure(device: Device, model: str, precisions: list[str], rounds: int) -> Iterator[tuple[str, Row]]:
    build, make_feed = MODELS[model]
    torch.manual_seed(0)
    module = build().eval()
    graph, feeds = module.graph(), {batch: make_feed(batch) for batch in BATCHES}
    module.cuda()
    expected = {batch: module(**move_to_card(feed)).cpu().numpy() for batch, feed in feeds.items()}
    for name in precisions:
        executable = device.compile(graph, name)
        print(f"{model}, {name}: first answer in {seconds(runner(executable, feeds[1])):.1f} s", file=sys.stderr)
        for batch, feed in feeds.items():
            calls = {"twinfer": runner(executable, feed), "PyTorch": compile_peer(module, PRECISIONS[name].dtype, feed)}
            for who, call in calls.items():
                require_close(f"{model}, {name}, {who}", call(), expected[batch], PRECISIONS[name].tolerance)
            error = relative_error(calls["twinfer"](), expected[batch])
            times = alternate(calls, rounds, burst=10).values()
            yield name, Row(model, batch, *times, error, count_operations(module, feed))
        if make_feed is tokens:
            print(
                f"{model}, {name}: a new length costs {new_length_cost(executable) * 1e3:.1f} ms more", file=sys.stderr
            )


def new_length_cost(executable: Executable) -> float:
    calls = [runner(executable, tokens(1, length)) for length in range(TOKENS - 9, TOKENS)]
    return statistics.median(seconds(call) - seconds(call) for call in calls)


def report(name: str, rows: list[Row], hardware: str) -> None:
    header = ["model", "batch", "twinfer ms", "PyTorch ms", "ratio", "our error"]
    peak = peak_flops(PRECISIONS[name].dtype)
    cells = [
        [
            r.model,
            str(r.batch),
            *(f"{taken * 1e3:.2f} ({r.operations / taken / peak:.0%})" for taken in (r.ours, r.peer)),
            f"{r.ours / r.peer:.2f}",
            f"{r.error:.0e}",
        ]
        for r in rows
    ]
    print_table(f"{name} on {hardware}, with the share of a measured peak of {peak / 1e12:.0f} TFLOP/s", header, cells)
    ratios, precision = [row.ours / row.peer for row in rows], PRECISIONS[name]
    mean = statistics.geometric_mean(ratios)
    print(f"\ngeometric mean {mean:.2f} ({verdict(mean, precision.mean_limit)})")
    print(f"worst {max(ratios):.2f} ({verdict(max(ratios), precision.row_limit)})")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device = catalog.find(catalog.DeviceId.parse("GPU"))
    if device.info.emulated or not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU that both OpenCL and PyTorch can use")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = True  # it folds BatchNorm, as an export does
    results = [row for model in options.models for row in measure(device, model, options.precisions, options.rounds)]
    for name in options.precisions:
        rows = [row for precision, row in results if precision == name]
        report(name, rows, f"{device.info.name} ({device.info.driver}), beside PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
