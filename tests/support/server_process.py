"""The real server as a child process. Nothing of twinfer is imported, so that other environments can use it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

TWINFER = os.environ.get("SERVER_UNDER_TEST") or str(Path(sys.executable).with_name("twinfer"))


class Server:
    """`twinfer serve` on a free loopback port."""

    def __init__(self, models, *flags, environment=(), patience=120):
        self._log = Path(f"{models}.log")
        with self._log.open("w") as sink:
            command = [TWINFER, "serve", "--port", "0", "--models", str(models), *flags]
            self.process = subprocess.Popen(command, stderr=sink, env={**os.environ, **dict(environment)})
        until(lambda: self.process.poll() is not None or self.logged("listening"), patience)
        assert self.process.poll() is None, self._log.read_text()
        self.url = self.logged("listening")[0]["url"]
        self.grpc_address = self.logged("listening")[0].get("grpc")
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def logged(self, message):
        lines = self._log.read_text().split("\n")[:-1]
        return [
            line for line in map(json.loads, (text for text in lines if text[:1] == "{")) if line["message"] == message
        ]

    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.kill()
        self.process.wait()


def until(condition, patience=120):
    """The patience only keeps a broken test from hanging."""
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found
