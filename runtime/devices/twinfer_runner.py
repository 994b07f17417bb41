"""The part of a reproducer's script that runs the model through twinfer. It is copied into that script."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def open_device(xml: Path, settings: dict[str, Any], inputs: Any) -> Callable[[str, bool], list[np.ndarray]]:
    import importlib  # the script runs outside the package, whose top this module may not depend on

    model = importlib.import_module("twinfer").load(xml, settings["device"])
    state: dict[str, Any] = {}

    def run(call: str, keeps_state: bool) -> list[np.ndarray]:
        if not keeps_state:
            state.clear()
        named = {spec.name: inputs[f"{call}_{n}"] for n, spec in enumerate(model.inputs)}
        return list(model(named, state if settings["shares_state"] else None).values())

    return run
