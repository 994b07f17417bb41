"""Runs PyTorch's `op_db` through twinfer's front end or OpenVINO's converter, and prints the counts.

Each entry runs in a forked worker, so a crash or a hang is one entry's result. The results are appended to a file, and
a later run with that file goes on where this one stopped.
"""

import argparse
import collections
import functools
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path

os.environ.update(TWINFER_THREADS="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import op_samples
import torch

LEAST_SHARE = 0.9


def work(pairs, following, current, options):
    run = op_samples.run_openvino if options.openvino else functools.partial(op_samples.run_twinfer, options.device)
    while True:
        with following.get_lock():
            current.value, following.value = following.value, following.value + 1
        if current.value >= len(pairs):
            return
        started = time.monotonic()
        signal.alarm(options.patience)
        outcome = op_samples.judge(*pairs[current.value], run, options.samples)
        record(options.results, pairs[current.value], *outcome, time.monotonic() - started)


def record(path, pair, outcome, samples, reason, seconds=0.0):
    row = {"entry": pair[0], "type": pair[1], "outcome": outcome, "samples": samples, "reason": reason}
    with path.open("a") as file:
        file.write(json.dumps({**row, "seconds": round(seconds, 2)}) + "\n")


def supervise(pairs, options):
    context = multiprocessing.get_context("fork")
    following, workers = context.Value("i", 0), {}
    deadline = time.monotonic() + options.seconds

    def start():
        current = context.Value("i", 0)
        worker = context.Process(target=work, args=(pairs, following, current, options))
        worker.start()
        workers[worker.sentinel] = worker, current

    for _ in range(options.jobs):
        start()
    while workers and (ended := multiprocessing.connection.wait(list(workers), max(deadline - time.monotonic(), 0))):
        for worker, current in map(workers.pop, ended):
            worker.join()
            if worker.exitcode:
                record(options.results, pairs[current.value], op_samples.FAILED, 0, f"exit code {worker.exitcode}")
                start()
    for worker, _ in workers.values():
        worker.kill()


def read_rows(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(row["entry"], row["type"]): row for row in rows}


def report(rows):
    """Print the counts, and tell whether they are good enough."""
    kinds, is_good = (op_samples.PASS, op_samples.REFUSED, op_samples.FAILED, op_samples.WRONG), True
    for row in rows:
        if row["outcome"] in kinds[1:]:
            print(f"{row['outcome']}: {row['entry']} in {row['type']}: {row['reason']}")
    print(f"PyTorch {torch.__version__}\n| type | exported | samples | {' | '.join(kinds)} |")
    for key in op_samples.TYPES:
        own = [row for row in rows if row["type"] == key and row["outcome"] in kinds]
        counts = collections.Counter(row["outcome"] for row in own)
        print(
            "|",
            " | ".join(map(str, (key, len(own), sum(r["samples"] for r in own), *map(counts.__getitem__, kinds)))),
            "|",
        )
        is_good &= counts[op_samples.PASS] >= LEAST_SHARE * len(own) and not any(counts[kind] for kind in kinds[2:])
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines, to go on from and add to")
    parser.add_argument("--only", default="", help='a regular expression for "ENTRY TYPE"')
    parser.add_argument("--samples", type=int, help="the most samples of an entry in a type (default: all)")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--openvino", action="store_true", help="use OpenVINO's converter and CPU plugin")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="run every Nth entry, from the Kth")
    parser.add_argument("--seconds", type=float, default=24 * 3600, help="stop after this long")
    parser.add_argument("--patience", type=int, default=1800, help="the seconds that one entry may take")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    shard, shards = map(int, options.shard.split("/"))
    pairs = [pair for pair in op_samples.list_pairs() if re.search(options.only, " ".join(pair))][shard - 1 :: shards]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    done = read_rows(options.results)
    op_samples.judge("add", "f32", functools.partial(op_samples.run_twinfer, "REF"), 1)  # imports once for all workers
    gc.freeze()  # or every collection walks through op_db
    supervise([pair for pair in pairs if pair not in done], options)
    done = read_rows(options.results)
    is_good = report([done[pair] for pair in pairs if pair in done])
    if missing := sum(pair not in done for pair in pairs):
        print(f"{missing} of {len(pairs)} were not reached")
    sys.exit(bool(missing) or not (is_good or options.openvino))


if __name__ == "__main__":
    main()
