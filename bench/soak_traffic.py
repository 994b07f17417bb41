"""Mixed requests from several clients, each answer checked, while workers are killed."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from server_process import Server
from serving import adder, files_of, infer, tensor, upload

CLIENTS = 8
HANG_SECONDS = 300
FLAT_MIB = 20


class KilledError(Exception):
    """The request was on a worker when that was killed."""


def memory_of(server):
    """Of the server and its workers, in MiB."""
    return sum(process.memory_info().rss for process in (psutil.Process(server.process.pid), *server.workers())) / 2**20


def accepted(reply, status=200):
    if reply.status_code == 500 and "SIGKILL" in reply.text:
        raise KilledError
    assert reply.status_code == status, f"{reply.status_code} {reply.text[:200]}"
    return reply.json()


class Client:
    """Version n of every adder adds n, so each answer can be checked whichever version gave it."""

    def __init__(self, url, number):
        self.http = httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False)
        self.rng, self.number = random.Random(number), number
        self.own_versions, self.swapped_versions, self.total = 0, 1, None

    def _add(self, name, device):
        data = [self.rng.randrange(2**62) for _ in range(self.rng.randint(1, 4))]
        reply = accepted(infer(self.http, name, tensor(data), device=device))
        assert reply["outputs"][0]["data"] == [x + int(reply["model_version"]) for x in data], "a wrong answer"

    def plain(self):
        self._add(self.rng.choice(["plain", "batched"]), self.rng.choice(["REF", "CPU", "CPU", "GPU"]))

    def swapping(self):
        self._add("swapping", "REF")

    def swap(self):
        if self.number:
            return self.swapping()
        self.swapped_versions += 1
        reply = accepted(
            self.http.post("/v2/models/swapping/versions", files=files_of(adder(self.swapped_versions))), 201
        )
        if any("SIGKILL" in warning for warning in reply["warnings"]):
            raise KilledError
        assert (reply["version"], reply["warnings"]) == (str(self.swapped_versions), [])
        return None

    def upload_or_delete(self):
        if self.own_versions == 3:
            self.own_versions = 0
            accepted(self.http.delete(f"/v2/models/own{self.number}"))
            accepted(self.http.get(f"/v2/models/own{self.number}"), 404)
        else:
            self.own_versions += 1
            upload(self.http, f"own{self.number}", adder(self.own_versions))
            self._add(f"own{self.number}", "REF")

    def sequence(self):
        before, self.total, value = self.total, None, self.rng.randrange(1000)
        reply = infer(
            self.http, "running-sum", tensor([value]), sequence_id=self.number + 1, sequence_start=before is None
        )
        if before is not None and reply.status_code == 400 and "not open" in reply.text:
            raise KilledError
        (self.total,) = accepted(reply)["outputs"][0]["data"]
        assert self.total == (before or 0) + value, "a wrong answer"

    def refused(self):
        accepted(infer(self.http, "plain", tensor([2**63])), 400)

    def diff(self):
        reply = accepted(self.http.post("/v2/models/plain/diff", json={"devices": ["CPU"]}))
        if any(result["signal"] == "SIGKILL" for result in reply["results"]):
            raise KilledError
        assert reply["verdict"] == "match", reply

    def one(self):
        """The kind of a request, and how it went."""
        mix = {
            self.plain: 800,
            self.swapping: 100,
            self.sequence: 60,
            self.refused: 25,
            self.upload_or_delete: 8,
            self.swap: 4,
            self.diff: 3,
        }
        (request,) = self.rng.choices(list(mix), list(mix.values()))
        try:
            request()
        except KilledError:
            return request.__name__, "killed"
        except (AssertionError, httpx.HTTPError) as error:
            print(f"{request.__name__}: {error!r}", flush=True)
            return request.__name__, "bad"
        return request.__name__, "good"


def mixed_traffic(models, requests, kills):
    tickets, lock, outcomes, memory, killed = itertools.count(), threading.Lock(), Counter(), [], []
    # Kills stay out of the first and the last fifth, where memory is compared.
    kill_at = {requests // 5 + n * (3 * requests // 5) // (kills + 1) for n in range(1, kills + 1)}

    def work(number):
        client = Client(server.url, number)
        while (ticket := next(tickets)) < requests:
            if ticket in kill_at:
                killed.append(_kill_a_worker(server, client.rng))
            if ticket % max(requests // 100, 1) == 0:
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory.append((ticket / requests, psutil.Process(server.process.pid).memory_info().rss / 2**20))
            outcome = client.one()
            with lock:
                outcomes[outcome] += 1

    models.mkdir()
    (models / "config.json").write_text('{"model_config_list": [{"config": {"name": "swapping"}}]}')  # the latest only
    with Server(models, "--examples") as server, ThreadPoolExecutor(CLIENTS) as pool:
        upload(server.client, "plain", adder())
        upload(server.client, "batched", adder(), max_batch_size=16, dynamic_batching={})
        upload(server.client, "swapping", adder())
        list(pool.map(work, range(CLIENTS)))
        yield from _findings(outcomes, len(killed), kills)
        early, late = (statistics.median(mib for at, mib in memory if end - 0.1 <= at < end) for end in (0.2, 1))
        yield "server's memory after warm-up, and at the end", f"{early:.0f} → {late:.0f} MiB", late - early < FLAT_MIB
        yield _workers_stay_flat(server, pool, requests // 10)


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
    yield "wrong answers, hangs and unexplained errors", bad, not bad
    # A client has one request in flight and one open sequence.
    yield "lost with a killed worker", lost or 0, sum(lost.values()) <= 2 * CLIENTS * kills


def _workers_stay_flat(server, pool, requests):
    """Kills would hide a leak in the workers, so they are measured in two stretches without any."""

    def stretch():
        def work(client):
            for _ in range(requests // CLIENTS):
                client.plain()

        list(pool.map(work, (Client(server.url, number) for number in range(CLIENTS))))
        return memory_of(server)

    before, after = stretch(), stretch()
    return f"with its workers, over {requests:,} more", f"{before:.0f} → {after:.0f} MiB", after - before < FLAT_MIB
