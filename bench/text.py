"""Times text generation on the CPU beside openvino-genai. docs/text.md describes the method."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peak
from openvino_peer import openvino
from text_side import OURS, PEER, PEER_IN_F32
from timing import alternate, print_table, require_close, verdict

import twinfer
from twinfer.kernels.container import count_usable_cores
from twinfer.runtime.generation.tokenizer import Tokenizer

SHORT_PROMPT, LONG_PROMPT, ANSWER, CALLERS = 64, 1024, 64, 8
DECODERS = {"whisper": 1500, "flan_t5": 64}
"""These encoder-decoder models attend to this many of the encoder's vectors."""
_CHECKED_TEXT = "The sky is blue because"
_random = np.random.default_rng(0)


class Reply(NamedTuple):
    tokens: list[int]
    first_seconds: float
    seconds: float
    peak_memory: int

    @property
    def token_seconds(self) -> float:
        return (self.seconds - self.first_seconds) / (len(self.tokens) - 1)


Side = Callable[[list[list[int]], int], Reply]


@contextlib.contextmanager
def start_side(python: str, side: str, folder: Path, threads: int) -> Iterator[Side]:
    command = [python, str(Path(__file__).with_name("text_side.py")), side, str(folder), str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(prompts: list[list[int]], tokens: int) -> Reply:
            assert process.stdin and process.stdout
            print(json.dumps([prompts, tokens]), file=process.stdin, flush=True)
            return Reply(*json.loads(process.stdout.readline() or sys.exit(f"{side} has died")))

        yield ask


def take_turns(sides: Mapping[str, Side], rounds: int, length: int, tokens: int, callers: int = 1) -> list[list[Reply]]:
    """Return each side's replies but its first. Prompts never repeat, so that no prefix is cached."""
    replies: list[list[Reply]] = [[] for _ in sides]
    for _ in range(1 + rounds):
        prompts = _random.integers(100, 20000, (callers, length)).tolist()
        for ask, own in zip(sides.values(), replies, strict=True):
            time.sleep(0.1)
            own.append(ask(prompts, tokens))
    return [own[1:] for own in replies]


def compare(name: str, replies: list[list[Reply]], figure: Callable[[Reply], float], limit: float) -> list[str]:
    ours, theirs = (statistics.median(map(figure, own)) for own in replies)
    return [name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", verdict(ours / theirs, limit)]


def report_generation(folder: Path, options: argparse.Namespace, bandwidth: float) -> None:
    pythons = {OURS: sys.executable, PEER: options.peer, PEER_IN_F32: options.peer}
    with contextlib.ExitStack() as stack:
        sides = {n: stack.enter_context(start_side(p, n, folder, options.threads)) for n, p in pythons.items()}
        usual, exact = ({name: sides[name] for name in (OURS, peer)} for peer in (PEER, PEER_IN_F32))
        ours, theirs = (ask([Tokenizer(folder).encode(_CHECKED_TEXT).ids], 16).tokens for ask in exact.values())
        if ours != theirs:
            raise SystemExit(f"{folder.name}: the greedy answers differ: {ours} and {theirs}")
        short = take_turns(usual, options.rounds, SHORT_PROMPT, ANSWER)
        long = take_turns(usual, options.rounds, LONG_PROMPT, ANSWER)
        first = take_turns(exact, 4 * options.rounds - 1, LONG_PROMPT, 1)  # the two are close, and a turn is one sample
        crowd = take_turns(usual, options.rounds, SHORT_PROMPT, ANSWER, CALLERS)
    rows = [
        compare(f"a token after {SHORT_PROMPT}, ms", short, lambda reply: reply.token_seconds * 1e3, 0.9),
        compare(f"a token after {LONG_PROMPT:,}, ms", long, lambda reply: reply.token_seconds * 1e3, 0.9),
        compare(f"the first token after {LONG_PROMPT:,}, both in f32, ms", first, lambda x: x.first_seconds * 1e3, 1),
        [*compare("the same, beside the peer's defaults", long, lambda x: x.first_seconds * 1e3, 1)[:-1], ""],
        compare(f"{CALLERS} requests at once, ms a token", crowd, lambda x: x.seconds * 1e3 / (CALLERS * ANSWER), 1),
        compare("peak memory, MB", [own[-1:] for own in crowd], lambda reply: reply.peak_memory / 1e6, 1.2),
    ]
    print_table(folder.name, ["", OURS, PEER, "ratio", "target"], rows)
    rate = (folder / "openvino_model.bin").stat().st_size / statistics.median(x.token_seconds for x in short[0])
    print(f"\nA token reads the weights at {rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%} of the measured bandwidth.")


def time_decoder(folder: Path, options: argparse.Namespace) -> list[str]:
    """Time plain stateful calls of one token each, beside OpenVINO's in f32."""
    xml = folder / "openvino_decoder_model.xml"
    model = twinfer.load(xml)
    settings = {"INFERENCE_NUM_THREADS": options.threads, "INFERENCE_PRECISION_HINT": "f32"}
    exact = settings | {"KV_CACHE_PRECISION": "f32"}
    requests = [openvino.Core().compile_model(xml, "CPU", each).create_infer_request() for each in (settings, exact)]
    length, feed = DECODERS[folder.name], {}
    for port in model.inputs:
        assert port.shape is not None
        if len(port.shape) == 3:
            feed[port.name] = _random.standard_normal((1, length, port.shape[-1]), np.float32) / 10
        else:
            feed[port.name] = np.ones((1, length), np.int64) if "mask" in port.name else np.zeros(1, np.int32)

    (ids,) = [port.name for port in model.inputs if port.name.endswith("input_ids")]

    def step(call: Callable[[dict[str, Any]], Any], tokens: Iterator[int]) -> np.ndarray:
        return call(feed | {ids: np.array([[next(tokens)]])})["logits"]

    calls = [partial(model, state={}), *(partial(x.infer, share_inputs=True, share_outputs=True) for x in requests)]
    ours, theirs, checker = (partial(step, call, count(100)) for call in calls)
    for _ in range(3):
        require_close(folder.name, ours(), checker(), 1e-4)
    mine, peer = alternate({OURS: ours, PEER: theirs}, 3 * options.rounds, 5).values()
    return [folder.name, f"{mine * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{mine / peer:.2f}", verdict(mine / peer, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="EXPORT")
    parser.add_argument("--peer", required=True, metavar="PYTHON", help="an interpreter that has openvino-genai")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["TWINFER_THREADS"] = str(options.threads)
    bandwidth = peak.measure_bandwidth(options.threads)
    print(f"{options.threads} threads, which read {bandwidth / 1e9:.1f} GB/s from memory")
    for folder in options.folders:
        if folder.name not in DECODERS:
            report_generation(folder, options, bandwidth)
    rows = (time_decoder(folder, options) for folder in options.folders if folder.name in DECODERS)
    print_table("A token of a decoder, in f32: ms", ["model", OURS, "OpenVINO", "ratio", "target"], rows)


if __name__ == "__main__":
    main()
