"""The peer of `make bench-gpu`: the same architectures in PyTorch, compiled and replayed as CUDA graphs.

Its weights are seeded, since they do not change its time. Each call is checked against PyTorch's own eager result.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import transformers as hf
from timing import require_close, seconds
from workloads import Feed

DTYPES = {"f32": torch.float32, "f16": torch.float16}
CACHE_TOKENS = 512
"""The static cache holds this many tokens, and each step adds one."""

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_MODULES = {
    "resnet50": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
    "bert": lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)),
    "minilm": lambda: hf.BertModel(hf.BertConfig(**_MINILM), add_pooling_layer=False),
}
_PEAK_SIDE = 8192
_COPIED_BYTES = 2 << 30


def configure() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


def capture(forward: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    for _ in range(3):  # it compiles, and cuDNN picks its algorithms
        forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = forward()
    return graph, output


def compile_model(name: str, precision: str, feed: Feed, tolerance: float) -> Callable[[], np.ndarray]:
    """Return a call that copies the inputs to the card, replays the compiled module and fills a pinned output."""
    with torch.device("cuda"):
        module = _MODULES[name]().eval()
    for block in module.modules():
        if type(block).__name__ == "ResNetBottleNeckLayer":  # or the sum of the blocks would overflow f16
            torch.nn.init.constant_(block.layer[-1].normalization.weight, 0.25)
    inputs = {key: torch.from_numpy(array).cuda() for key, array in feed.items()}
    expected = module(**inputs)[0].cpu().numpy()
    torch._inductor.config.freezing = True  # it folds BatchNorm, as an export does
    # cuDNN's f16 kernels are quickest with channels last, and its f32 ones with channels first.
    dtype, layout = DTYPES[precision], torch.channels_last if precision == "f16" else torch.contiguous_format
    compiled = torch.compile(copy.deepcopy(module).to(dtype=dtype, memory_format=layout), dynamic=False)

    def forward() -> torch.Tensor:
        given = {key: x.to(dtype, memory_format=layout) if x.ndim == 4 else x for key, x in inputs.items()}
        if "attention_mask" in given:  # transformers asks on the host whether a 2-D mask is all ones
            given["attention_mask"] = given["attention_mask"][:, None, None, :].bool()
        return compiled(**given)[0].float()

    graph, output = capture(forward)
    pinned = torch.empty_like(output, device="cpu", pin_memory=True)

    def call(_weights: object = compiled) -> np.ndarray:  # the graph does not keep them alive
        for key, array in feed.items():
            inputs[key].copy_(torch.from_numpy(array), non_blocking=True)
        graph.replay()
        pinned.copy_(output, non_blocking=True)
        torch.cuda.synchronize()
        return pinned.numpy()

    require_close(f"{name}, {precision}, PyTorch", call(), expected, tolerance)
    return call


def compile_step(folder: Path, prompts: np.ndarray, tolerance: float) -> Callable[[], list[list[int]]]:
    """Return a call that gives each row's likeliest next token, in f16, after all but the prompts' last tokens."""
    config = hf.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        cache = hf.StaticCache(config=config, max_cache_len=CACHE_TOKENS)
        tokens = torch.from_numpy(prompts).cuda()
        expected = model(tokens, logits_to_keep=1).logits.float().cpu().numpy()
        model(tokens[:, :-1], past_key_values=cache)
        ids, position = tokens[:, -1:].clone(), torch.full((len(tokens), 1), tokens.shape[1] - 1)

    @torch.compile
    def step() -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(ids, position_ids=position, past_key_values=cache).logits
        return logits, logits.argmax(-1)

    require_close(f"{folder.name}, PyTorch", step()[0].float().cpu().numpy(), expected, tolerance)
    graph, (_, chosen) = capture(step)

    def call(_weights: object = step) -> list[list[int]]:
        graph.replay()
        return chosen.tolist()

    return call


def measure_peak_flops(precision: str) -> float:
    """Measure the best rate of cuBLAS on a large square product."""
    square = torch.randn(_PEAK_SIDE, _PEAK_SIDE, dtype=DTYPES[precision], device="cuda")
    return 2 * _PEAK_SIDE**3 / _time_best(lambda: torch.mm(square, square))


def measure_bandwidth() -> float:
    """Measure the bytes a second of a large copy on the card, counting those read and those written."""
    source, target = torch.randn(2, _COPIED_BYTES // 4, device="cuda")
    return 2 * _COPIED_BYTES / _time_best(lambda: target.copy_(source))


def _time_best(work: Callable[[], object]) -> float:
    return min(seconds(lambda: (work(), torch.cuda.synchronize())) for _ in range(10))
