"""`twinfer node` as a child process on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import psutil
from server_process import TWINFER


@contextlib.contextmanager
def private_cluster():
    """A token and a temporary folder for the processes started inside. The path is short, as sockets lie in it."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        variables = {"RAY_AUTH_TOKEN": secrets.token_hex(), "TMPDIR": folder}
        with mock.patch.dict(os.environ, variables):
            yield Path(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


class RayNode:
    """It has a cache of its own in `folder`, as another machine would. The first line that it prints is `address`."""

    def __init__(self, name, folder, *flags, environment=()):
        self.cache, self._log = folder / f"{name}-cache", folder / f"{name}.log"
        command = [TWINFER, "node", "--name", name, "--port", "0", "--store-mib", "200", *flags]
        variables = {**os.environ, "TWINFER_CACHE": str(self.cache), **dict(environment)}
        with self._log.open("w") as sink:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=sink, text=True, env=variables)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self._log.read_text()

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def kill(self):
        """Every process at once, as a power cut would."""
        if self.process.poll() is None:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
