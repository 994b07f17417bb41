"""What only a new process can show. Prints the seconds to the first answer, and the peak memory in bytes.

usage: fresh.py ENGINE XML NAME THREADS BATCH
"""

import sys
import time
from pathlib import Path


def peak_memory() -> int:
    """`getrusage` will not do: it starts from the parent's peak."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


def main(engine: str, xml: str, name: str, threads: str, batch: str) -> None:
    start = time.perf_counter()
    from engines import ENGINES
    from workloads import WORKLOADS

    run, feed = ENGINES[engine](Path(xml), int(threads)), WORKLOADS[name].feed(int(batch))
    run(feed)
    first = time.perf_counter() - start
    run(feed)
    print(first, peak_memory())


if __name__ == "__main__":
    main(*sys.argv[1:])
