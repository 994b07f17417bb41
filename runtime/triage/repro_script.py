"""Shows the fault that report.md describes: prints MISMATCH and exits 1, or dies of the device's own signal.

Once the fault is mended it exits 0. report.md says what must be installed.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent

open_device: Callable[..., Callable[[str, bool], list[np.ndarray]]]  # the device's own code takes this line's place


def difference(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        wrong = actual.astype(object) != expected.astype(object)
    if not np.any(wrong):
        return None
    return f"{np.sum(wrong)} of {expected.size} wrong\n  actual   {actual[wrong][:8]}\n  expected {expected[wrong][:8]}"


def find_fault(settings: dict[str, Any], answered: threading.Event) -> str | None:
    inputs, expected = dict(np.load(HERE / "inputs.npz")), dict(np.load(HERE / "expected.npz"))
    run = open_device(HERE / "model.xml", settings, inputs)  # noqa: F821
    calls = list(enumerate(settings["tolerances"]))
    repeated = calls if settings["repeats_all_calls"] else calls[-1:]
    for call, tolerances in calls + repeated * settings["repeats"]:
        outputs = run(f"call{call}", settings["shares_state"] and call > 0)
        answered.set()
        for n, actual in enumerate(outputs):
            if found := difference(actual, expected[f"call{call}_{n}"], **tolerances[n]):
                return f"call {call}, output {n}: {found}"
    return None


def watch(answered: threading.Event, timeout: float) -> None:
    while answered.wait(timeout):
        answered.clear()
    print("MISMATCH: the device hangs", flush=True)
    os._exit(1)


def main() -> int:
    settings = json.loads((HERE / "repro.json").read_text())
    print(settings["seen"], file=sys.stderr, flush=True)
    answered = threading.Event()
    threading.Thread(target=watch, args=(answered, max(settings["timeout"], 30)), daemon=True).start()
    try:
        fault = find_fault(settings, answered)
    except (ImportError, OSError):
        raise
    except Exception as error:
        fault = f"the device gives no result: {error}"
    print(f"MISMATCH: {fault}" if fault else "OK: the outputs are as expected")
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main())
