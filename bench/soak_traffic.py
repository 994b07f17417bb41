"""Mixed requests from several clients, each answer checked, while workers are killed."""

import contextlib
import itertools
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from building import layer, model
from server_process import Server
from serving import ANY, adder, upload
from soak_client import WEIGHTS, Client

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType

CLIENTS = 8
FLAT_MIB = 20


def memory_of(server):
    """Return the resident memory of the server and its workers, in MiB."""
    return sum(process.memory_info().rss for process in (psutil.Process(server.process.pid), *server.workers())) / 2**20


def mixed_traffic(models, requests, kills):
    tickets = itertools.count()
    lock = threading.Lock()
    outcomes = Counter()
    memory, killed = [], []
    # Kills stay out of the first and the last fifth, where memory is compared.
    kill_at = {requests // 5 + n * (3 * requests // 5) // (kills + 1) for n in range(1, kills + 1)}

    def work(client):
        while (ticket := next(tickets)) < requests:
            if ticket in kill_at:
                killed.append(_kill_a_worker(server, client.rng))
            if ticket % max(requests // 100, 1) == 0:
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory.append((ticket / requests, psutil.Process(server.process.pid).memory_info().rss / 2**20))
            outcome = client.send_one()
            with lock:
                outcomes[outcome] += 1

    models.mkdir()
    (models / "config.json").write_text('{"model_config_list": [{"config": {"name": "swapping"}}]}')  # the latest only
    with Server(models, "--examples", "--grpc-port", "0") as server, ThreadPoolExecutor(CLIENTS) as pool:
        upload(server.client, "plain", adder())
        upload(server.client, "batched", adder(), max_batch_size=16, dynamic_batching={})
        upload(server.client, "swapping", adder())
        x = parameter("x", DType.f32, (ANY, len(WEIGHTS)))
        upload(server.client, "product", model([x], layer("MatMul", x, constant("weights", WEIGHTS, DType.f32))))
        _run_clients(server, pool, work)
        yield from _findings(outcomes, len(killed), kills)
        early, late = (statistics.median(mib for at, mib in memory if end - 0.1 <= at < end) for end in (0.2, 1))
        yield "server's memory after warm-up, and at the end", f"{early:.0f} → {late:.0f} MiB", late - early < FLAT_MIB
        yield _workers_stay_flat(server, pool, requests // 10)


def _run_clients(server, pool, work):
    def run(number):
        with Client(server, number) as client:
            work(client)

    list(pool.map(run, range(CLIENTS)))


def _kill_a_worker(server, rng):
    while True:
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            victim = rng.choice([worker for worker in server.workers() if worker.status() != psutil.STATUS_ZOMBIE])
            victim.kill()
            return victim.pid
        time.sleep(0.01)


def _findings(outcomes, kills, planned):
    bad = sum(count for (_, how), count in outcomes.items() if how == "bad")
    lost = {kind: count for (kind, how), count in outcomes.items() if how == "killed"}
    yield "requests, and worker kills", f"{outcomes.total():,} and {kills}", kills == planned
    kinds = Counter(kind for kind, _ in outcomes.elements())
    chosen = {kind: kinds[kind] for kind in ("plain_grpc", "burst", "stream", "sequence")}
    yield "gRPC calls, concurrent bursts, gRPC streams and steps", list(chosen.values()), all(chosen.values())
    yield "wrong answers, hangs and unexplained errors", bad, not bad
    # A client has one request in flight and one open sequence.
    yield "lost with a killed worker", lost or 0, sum(lost.values()) <= 2 * CLIENTS * kills


def _workers_stay_flat(server, pool, requests):
    """Kills would hide a leak in the workers, so they are measured in two rounds without any."""

    def work(client):
        for _ in range(requests // CLIENTS // 2):
            client.plain()
            client.plain_grpc()

    def run_round():
        _run_clients(server, pool, work)
        return memory_of(server)

    before, after = run_round(), run_round()
    return f"with its workers, over {requests:,} more", f"{before:.0f} → {after:.0f} MiB", after - before < FLAT_MIB
