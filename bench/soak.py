"""`make soak`: mixed traffic under worker kills, server kills during uploads, and memory after a delete."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from building import layer, model
from server_process import Server
from serving import data_of, infer, ok, tensor, upload
from soak_kills import kill_during_uploads
from soak_traffic import memory_of, mixed_traffic
from timing import print_table

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType


def memory_after_delete(models):
    """Yields (what, figure, whether it is good), as the other parts do."""

    def serve(server, width):
        x = parameter("x", DType.f32, (1, width))
        weights = constant("weights", np.ones((width, width), np.float32), DType.f32)
        upload(server.client, "large", model([x], layer("MatMul", x, weights)))
        for device in ("REF", "CPU", "GPU"):
            assert (
                data_of(infer(server.client, "large", tensor([1] * width, "FP32", [1, width]), device=device))
                == [width] * width
            )
        held = memory_of(server)
        ok(server.client.delete("/v2/models/large"))
        return held, memory_of(server)

    with Server(models) as server:
        _, before = serve(server, 512)  # the compilers load here, and stay
        held, after = serve(server, 8192)
    figure = f"{before:.0f} → {held:.0f} → {after:.0f} MiB"
    yield (
        "memory before, with and after a 256 MiB model on three devices",
        figure,
        after - before < (held - before) / 10,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--worker-kills", type=int, default=50)
    parser.add_argument("--server-kills", type=int, default=100)
    options = parser.parse_args()
    good = True
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "Mixed traffic": mixed_traffic(Path(folder, "traffic"), options.requests, options.worker_kills),
            "Deleting a model": memory_after_delete(Path(folder, "delete")),
            "Kills during uploads": kill_during_uploads(Path(folder, "kills"), options.server_kills),
        }
        for title, part in parts.items():
            findings = list(part)
            rows = [[what, str(figure), "ok" if held else "FAILED"] for what, figure, held in findings]
            print_table(title, ["check", "seen", ""], rows)
            good &= all(held for _, _, held in findings)
    return not good


if __name__ == "__main__":
    sys.exit(main())
