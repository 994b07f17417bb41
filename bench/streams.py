"""Calls a second from many callers: the library, and the server over gRPC and HTTP, beside OpenVINO's streams.

FOLDER holds NAME/model.xml for names in workloads.py. It needs only twinfer with its `openvino` extra, and no network.
Each caller has inputs of its own, and every distinct reply is checked against OpenVINO's.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import callers
import numpy as np
import psutil
from callers import GrpcRequest, HttpRequest, Record, count_calls_a_second, find_percentile_ms, repeat
from timing import print_table, require_close, verdict
from workloads import WORKLOADS, Feed

NAMES = ("resnet50", "mobilenetv3", "minilm")
SHORT, LONG = "mobilenetv3", "resnet50"
PEER, LIBRARY, GRPC, HTTP = "OpenVINO", "library", "gRPC", "binary HTTP"
SHARE_TARGETS = {LIBRARY: 1.0, GRPC: 0.8, HTTP: 0.8}
DATATYPES = {"float32": "FP32", "int64": "INT64"}
SPAWN = multiprocessing.get_context("spawn")


@dataclass
class Measurement:
    """This is one engine on one model. Memory is resident, in MB, after the lone caller and after the crowd."""

    lone: Record
    crowd: list[Record]
    memory: tuple[float, float] | None = None
    activations: float = 0.0
    """The streams' scratch memory, and the callers' inputs and outputs, take this many MB."""
    front_cpu_seconds: float | None = None
    """The server's own process took this much processor time for the crowd, beside its workers."""


Round = dict[str, Measurement]


def measure_memory(process: psutil.Process) -> float:
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 1e6


def measure_openvino(xml: Path, feeds: list[Feed], seconds: float) -> Measurement:
    from openvino_peer import openvino

    model = openvino.Core().read_model(xml)
    model.reshape({name: array.shape for name, array in feeds[0].items()})  # it is quickest with static shapes

    def compile_for(hint: str) -> Any:
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        return openvino.Core().compile_model(model, "CPU", settings)

    def call_alone() -> Record:
        request = compile_for("LATENCY").create_infer_request()
        return [
            repeat(lambda: request.infer(feeds[0], share_inputs=True, share_outputs=True)[0].tobytes(), duration)
            for duration in (seconds / 8, seconds / 4)
        ][-1]

    def call_together(duration: float) -> list[Record]:
        records = [Record() for _ in feeds]

        def note_answer(request: Any, sent: tuple[int, float]) -> None:
            answered = time.perf_counter()
            records[sent[0]].add(answered - sent[1], request.get_output_tensor(0).data.tobytes())
            records[sent[0]].seconds = answered - started

        queue.set_callback(note_answer)
        started = time.perf_counter()
        calls = 0
        while calls < len(feeds) or time.perf_counter() - started < duration:
            queue.get_idle_request_id()  # the wait for a free request is no part of a call's latency
            caller = calls % len(feeds)
            queue.start_async(feeds[caller], (caller, time.perf_counter()), share_inputs=True)
            calls += 1
        queue.wait_all()
        return records

    lone = call_alone()
    queue = openvino.AsyncInferQueue(compile_for("THROUGHPUT"), len(feeds))
    call_together(seconds / 4)
    return Measurement(lone, call_together(seconds))


def infer_with_openvino(xml: Path, feed: Feed) -> bytes:
    import openvino_peer

    return openvino_peer.load(xml, 1)(feed).tobytes()


def measure_library(xml: Path, feeds: list[Feed], seconds: float) -> Measurement:
    import twinfer

    model = twinfer.load(xml)
    output = model.outputs[0].name

    def call(feeds: list[Feed], duration: float) -> list[Record]:
        with ThreadPoolExecutor(len(feeds)) as threads:
            return list(threads.map(lambda feed: repeat(lambda: model(feed)[output].tobytes(), duration), feeds))

    call(feeds[:1], 0)
    call(feeds[:1], seconds / 8)
    (lone,) = call(feeds[:1], seconds / 4)
    memory_of_one = measure_memory(psutil.Process())
    call(feeds, seconds / 4)
    crowd = call(feeds, seconds)
    memory = memory_of_one, measure_memory(psutil.Process())
    scratch = model._contexts.take(1).native_context.scratch.count_bytes()
    tensors = sum(array.nbytes for array in feeds[0].values()) + len(lone.replies[0])
    activations = min(len(feeds), model._contexts.most_streams) * scratch + len(feeds) * tensors
    return Measurement(lone, crowd, memory, activations / 1e6)


def run_in_new_process(measure: Callable[..., Any], *arguments: Any) -> Any:
    """Keep one engine's threads and memory away from the next one's figures."""
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(measure, *arguments).result()


@dataclass
class Server:
    process: psutil.Process
    http: str
    grpc: str

    def encode(self, protocol: str, name: str, feed: Feed) -> GrpcRequest | HttpRequest:
        from twinfer.service.grpc.protocol import find_message_class

        inputs = [{"name": key, "datatype": DATATYPES[x.dtype.name], "shape": x.shape} for key, x in feed.items()]
        raw = [array.tobytes() for array in feed.values()]
        if protocol == GRPC:
            message = find_message_class("inference.ModelInferRequest")
            return GrpcRequest(
                self.grpc, message(model_name=name, inputs=inputs, raw_input_contents=raw).SerializeToString()
            )
        sized = [x | {"parameters": {"binary_data_size": len(data)}} for x, data in zip(inputs, raw, strict=True)]
        head = json.dumps({"inputs": sized, "parameters": {"binary_data_output": True}}).encode()
        return HttpRequest(self.http, f"/v2/models/{name}/infer", len(head), b"".join([head, *raw]))


@contextlib.contextmanager
def start_server(folder: Path, names: Sequence[str], device: str = "CPU") -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            (version := Path(scratch, "models", name, "1")).mkdir(parents=True)
            for file in ("model.xml", "model.bin"):
                (version / file).symlink_to((folder / name / file).resolve())
        command = [sys.executable, "-P", "-c", "from twinfer.service.cli import main; main()", "serve"]
        flags = ["--host", "127.0.0.1", "--port", "0", "--grpc-port", "0", "--models", f"{scratch}/models"]
        with (log := Path(scratch, "log")).open("w") as sink:
            process = psutil.Popen([*command, *flags, "--device", device], stdin=subprocess.DEVNULL, stderr=sink)
        try:
            while not (lines := [line for line in log.read_text().split("\n")[:-1] if '"listening"' in line]):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.05)
            listening = json.loads(lines[0])
            yield Server(process, listening["url"].removeprefix("http://"), listening["grpc"])
        finally:
            process.terminate()
            process.wait()


def extract_output(engine: str, reply: bytes) -> np.ndarray:
    """Return the elements of a reply's first output."""
    from twinfer.service.grpc.protocol import find_message_class

    if engine == GRPC:
        reply = find_message_class("inference.ModelInferResponse").FromString(reply).raw_output_contents[0]
    elif engine == HTTP:
        head, length = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
        reply = reply[length : length + head["outputs"][0]["parameters"]["binary_data_size"]]
    return np.frombuffer(reply, np.float32)


class Bench:
    def __init__(self, folder: Path, caller_count: int, seconds: float) -> None:
        self.folder = folder
        self.caller_count = caller_count
        self.seconds = seconds
        self.results: dict[str, list[Round]] = {}
        self._pool_size = max(caller_count, 2)
        self.pool = ProcessPoolExecutor(self._pool_size, SPAWN, callers.join_pool, (SPAWN.Barrier(self._pool_size),))

    def measure(self, name: str, rounds: int) -> None:
        """The engines take turns, as a shared host's speed drifts by more than they differ."""
        xml, feeds = WORKLOADS[name].xml(self.folder), self._make_feeds(name)
        self.results[name] = []
        with start_server(self.folder, [name]) as server:
            requests = {protocol: [server.encode(protocol, name, x) for x in feeds] for protocol in (HTTP, GRPC)}
            lone = {protocol: self._warm_and_send(each[:1], self.seconds / 4)[0] for protocol, each in requests.items()}
            memory_of_one = measure_memory(server.process)
            for _ in range(rounds):
                results = {LIBRARY: run_in_new_process(measure_library, xml, feeds, self.seconds)}
                results[PEER] = run_in_new_process(measure_openvino, xml, feeds, self.seconds)
                for protocol, each in requests.items():
                    self._send(each, self.seconds / 4)
                    before = sum(server.process.cpu_times()[:2])
                    crowd = self._send(each, self.seconds)
                    front = sum(server.process.cpu_times()[:2]) - before
                    memory = memory_of_one, measure_memory(server.process)
                    results[protocol] = Measurement(lone[protocol], crowd, memory, front_cpu_seconds=front)
                for engine, result in results.items():
                    for caller, record in (*enumerate(result.crowd), (0, result.lone)):
                        check(name, engine, record, results[PEER].crowd[caller].replies[0])
                self.results[name].append(results)

    def measure_interference(self, device: str, long_batches: Sequence[int]) -> Iterator[list[str]]:
        """Time a quick model over gRPC, alone and then beside large batches of a slow one."""
        feed = self._make_feeds(SHORT)[0]
        expected = run_in_new_process(infer_with_openvino, WORKLOADS[SHORT].xml(self.folder), feed)
        with start_server(self.folder, [SHORT, LONG], device) as server:
            quick = server.encode(GRPC, SHORT, feed)
            for batch in long_batches:
                slow = server.encode(GRPC, LONG, WORKLOADS[LONG].feed(batch))
                self._send([slow], 0)
                (alone,) = self._warm_and_send([quick], self.seconds / 2)
                beside, long_calls = self._send([quick, slow], self.seconds)
                for record in (alone, beside):
                    check(SHORT, GRPC, record, expected)
                own, p99 = find_percentile_ms([alone], 50), find_percentile_ms([beside], 99)
                described = f"batch {batch}, {find_percentile_ms([long_calls], 50):,.0f} ms"
                figures = own, find_percentile_ms([alone], 99), find_percentile_ms([beside], 50), p99, p99 - own
                yield [device, described, *(f"{figure:.1f}" for figure in figures), verdict(p99 - own, 50)]

    def _make_feeds(self, name: str) -> list[Feed]:
        batch = WORKLOADS[name].feed(self.caller_count)
        return [{key: array[n : n + 1] for key, array in batch.items()} for n in range(self.caller_count)]

    def _send(self, requests: Sequence[GrpcRequest | HttpRequest], seconds: float) -> list[Record]:
        padded = [*requests, *[None] * (self._pool_size - len(requests))]
        return list(filter(None, self.pool.map(callers.send_repeatedly, padded, [seconds] * self._pool_size)))

    def _warm_and_send(self, requests: Sequence[GrpcRequest | HttpRequest], seconds: float) -> list[Record]:
        self._send(requests, 0)
        self._send(requests, seconds / 2)
        return self._send(requests, seconds)


def check(name: str, engine: str, record: Record, of_peer: bytes) -> None:
    expected = extract_output(PEER, of_peer)
    for reply in record.replies:
        require_close(f"{name}, {engine}", extract_output(engine, reply), expected, WORKLOADS[name].tolerance)


def describe_throughput(rounds: Sequence[Round]) -> Iterator[list[str]]:
    """Yield each engine's row, from the round in which its share of OpenVINO's rate was the median."""

    def find_share(engine: str, results: Round) -> float:
        return count_calls_a_second(results[engine].crowd) / count_calls_a_second(results[PEER].crowd)

    for engine in (PEER, LIBRARY, GRPC, HTTP):
        ranked = sorted((find_share(engine, x), count_calls_a_second(x[engine].crowd), n) for n, x in enumerate(rounds))
        share, rate, middle = ranked[(len(ranked) - 1) // 2]
        result = rounds[middle][engine]
        target = SHARE_TARGETS.get(engine)
        shares = f"{share:.2f} ({ranked[0][0]:.2f} to {ranked[-1][0]:.2f})" if target else ""
        met = f"≥ {target:g}: {'met' if share >= target else 'MISSED'}" if target else ""
        latencies = [find_percentile_ms(x, percent) for x in (result.crowd, [result.lone]) for percent in (50, 99)]
        cores = ""
        if result.front_cpu_seconds is not None:
            seconds = max(record.seconds for record in result.crowd)
            of_callers = sum(record.cpu_seconds for record in result.crowd)
            cores = f"{result.front_cpu_seconds / seconds:.2f}, {of_callers / seconds:.2f}"
        yield [engine, f"{rate:,.0f}", shares, met, *(f"{ms:.2f}" for ms in latencies), cores]


def describe_memory(results: dict[str, list[Round]]) -> Iterator[list[str]]:
    for name, rounds in results.items():
        for label, engine in (("library", LIBRARY), ("server and worker", GRPC)):
            (one, many), activations = rounds[-1][engine].memory, rounds[-1][LIBRARY].activations
            ratio = (many - activations) / one
            yield [name, label, *(f"{mb:.0f}" for mb in (one, many, activations)), f"{ratio:.2f}", verdict(ratio, 1.5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES, help=f"by default, {', '.join(NAMES)}")
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=2, help="of load on each engine in each round")
    parser.add_argument("--rounds", type=int, choices=range(1, 31), metavar="1..30", default=5)
    parser.add_argument("--long-batches", type=int, nargs="+", default=[32, 128], help="of the long calls")
    parser.add_argument("--long-on", nargs="*", default=["CPU"], metavar="DEVICE", help="where to make the long calls")
    parser.add_argument("--only-long", action="store_true", help="time only a short call beside a long one")
    options = parser.parse_args()
    names = [] if options.only_long else options.names
    for name in (*names, *((SHORT, LONG) if options.long_on else ())):
        if name not in WORKLOADS or not WORKLOADS[name].xml(options.folder).exists():
            parser.error(f"{name} must be one of {', '.join(WORKLOADS)}, and be at {options.folder / name}/model.xml")
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f} at the start")
    bench = Bench(options.folder, options.callers, options.seconds)
    with bench.pool:
        header = ["engine", "calls/s", "of OpenVINO's", "target", "p50 ms", "p99 ms", "one caller: p50", "p99"]
        for name in names:
            bench.measure(name, options.rounds)
            rows = describe_throughput(bench.results[name])
            print_table(f"{name}, {options.callers} callers", [*header, "cores: front process, callers"], rows)
        header = ["model", "process", "one caller", f"{options.callers} callers", "their activations"]
        header += ["ratio, less those", "target"]
        print_table("Resident memory, MB", header, describe_memory(bench.results))
        header = ["device", "long call", "alone: p50", "p99", "beside: p50", "p99", "p99 over own", "target"]
        for device in options.long_on:
            print_table(f"{SHORT} beside {LONG}, ms", header, bench.measure_interference(device, options.long_batches))


if __name__ == "__main__":
    main()
