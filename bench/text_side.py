"""One runtime of `make bench-text`, in a process and an environment of its own. It answers lines of JSON.

usage: text_side.py SIDE FOLDER THREADS
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fresh import peak_memory

OURS, PEER, PEER_IN_F32 = "twinfer", "openvino-genai", "openvino-genai, f32"
_F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}

Generate = Callable[[list[list[int]], int], tuple[list[int], float]]
"""It continues prompts greedily by so many tokens. It returns the first answer, and the seconds to its first token."""


def load_ours(folder: Path, threads: int) -> Generate:
    os.environ["TWINFER_THREADS"] = str(threads)
    import twinfer

    model = twinfer.load(folder / "openvino_model.xml")

    def answer(prompt: list[int], count: int) -> tuple[list[int], float]:
        started, first = time.perf_counter(), 0.0
        generation = model._text.start(prompt, is_chat=False, max_tokens=count, temperature=0, ignore_eos=True)
        while not generation.finish_reason:
            list(generation.accept(new := model._engine.poll(generation.make_poll())))
            first = first or time.perf_counter() - started
        if new.fallback_layers:
            raise SystemExit(f"{folder}: {new.fallback_layers} layers ran on the reference")
        return generation.tokens[len(prompt) :], first

    def generate(prompts: list[list[int]], count: int) -> tuple[list[int], float]:
        with ThreadPoolExecutor(len(prompts)) as callers:
            first, *_ = callers.map(answer, prompts, [count] * len(prompts))
        return first

    return generate


def load_peer(folder: Path, threads: int, settings: dict[str, object]) -> Generate:
    import numpy as np
    from openvino_peer import openvino

    genai = __import__("openvino_genai")  # after `openvino_peer` has switched telemetry off
    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, **settings)

    def generate(prompts: list[list[int]], count: int) -> tuple[list[int], float]:
        ids = np.array(prompts)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        result = pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False)
        return result.tokens[0], result.perf_metrics.get_ttft().mean / 1e3

    return generate


def main(side: str, folder: str, threads: str) -> None:
    if side == OURS:
        generate = load_ours(Path(folder), int(threads))
    else:
        generate = load_peer(Path(folder), int(threads), dict(_F32) if side == PEER_IN_F32 else {})
    for line in sys.stdin:
        started = time.perf_counter()
        tokens, first = generate(*json.loads(line))
        print(json.dumps([tokens, first, time.perf_counter() - started, peak_memory()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
