"""Kills the server again and again while uploads are in flight, and then looks at what is stored."""

import contextlib
import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from server_process import Server, until
from serving import adder, files_of, ok

UPLOADERS = 3
WEIGHTS = 1 << 15


def _digest(parts):
    return hashlib.sha256(parts["xml"] + parts["bin"]).digest()


def _stored(folder):
    with contextlib.suppress(OSError):
        return _digest({part: (folder / f"model.{part}").read_bytes() for part in ("xml", "bin")})
    return None


def kill_during_uploads(models, kills):
    xml, rng = files_of(adder(np.zeros(WEIGHTS), (WEIGHTS,)))["xml"], random.Random(0)
    sent, acknowledged = set(), []

    def upload_until_killed(url, name):
        with (
            contextlib.suppress(httpx.TransportError),
            httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
        ):
            while True:
                parts = {"xml": xml, "bin": rng.randbytes(8 * WEIGHTS)}
                sent.add(_digest(parts))
                version = ok(client.post(f"/v2/models/{name}/versions", files=parts), 201)["version"]
                acknowledged.append((models / name / version, _digest(parts)))

    for kill in range(kills):
        with ThreadPoolExecutor(UPLOADERS) as pool:
            before = len(acknowledged)
            with Server(models) as server:  # leaving the block is a SIGKILL
                uploaders = [pool.submit(upload_until_killed, server.url, f"m{kill % 10}") for _ in range(UPLOADERS)]
                until(lambda before=before: len(acknowledged) > before)
                time.sleep(rng.uniform(0, 0.1))
            for uploader in uploaders:
                uploader.result()

    with Server(models) as server:
        until(lambda: server.client.get("/v2/health/ready").is_success)
        served = {
            models / entry["name"] / entry["version"]
            for entry in ok(server.client.post("/v2/repository/index", json={"ready": True}))
        }
    lost = sum(folder not in served or _stored(folder) != digest for folder, digest in acknowledged)
    torn = sum(_stored(folder) not in sent for folder in models.glob("m*/*"))
    litter = len(list(models.glob(".staging/*")))
    yield "kills, and uploads acknowledged", f"{kills} and {len(acknowledged):,}", len(acknowledged) >= kills
    yield "acknowledged but lost or changed", lost, not lost
    yield "versions that are not whole", torn, not torn
    yield "half-done uploads left after a restart", litter, not litter
