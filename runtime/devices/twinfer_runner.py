"""The part of a reproducer's script that runs the model through twinfer. It is copied into that script."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def open_device(xml: Path, settings: dict[str, Any], inputs: Any) -> Callable[[str], list[np.ndarray]]:
    import importlib  # the script runs outside the package, whose top this module may not depend on

    model = importlib.import_module("twinfer").load(xml, settings["device"])
    return lambda call: list(model({spec.name: inputs[f"{call}_{n}"] for n, spec in enumerate(model.inputs)}).values())
