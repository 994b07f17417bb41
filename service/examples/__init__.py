"""Small models to try the server on. They are built here, so the project ships no model files."""

import contextlib
from collections.abc import Callable

from twinfer.runtime.graph import Graph
from twinfer.runtime.ir.writer import write_model
from twinfer.service.examples import text_models
from twinfer.service.examples.tensor_models import convnet, running_sum, shift
from twinfer.service.models.folders import XML, find_versions
from twinfer.service.models.store import ModelStore

__all__ = ["EXAMPLES", "add_examples", "convnet", "running_sum", "shift"]

_TEXT_EXAMPLES: dict[str, Callable[[], Graph]] = {
    "parrot": text_models.parrot,
    "letter-counts": text_models.letter_counts,
    "letter-overlap": text_models.letter_overlap,
}
EXAMPLES = {"shift": shift, "convnet": convnet, "running-sum": running_sum, **_TEXT_EXAMPLES}

_ADDED = ".examples"
"""This folder of the store has an empty file for each example that has been added, so that a deleted one stays away."""


def add_examples(store: ModelStore) -> None:
    """Add the examples that this store has never had."""
    for name, build in EXAMPLES.items():
        if (mark := store.root / _ADDED / name).exists():
            continue
        if not find_versions(store.folder(name)):
            with store.staged() as folder:
                write_model(build(), folder / XML)
                if name in _TEXT_EXAMPLES:
                    text_models.write_tokenizer(folder)
                store.commit(name, folder)
        with contextlib.suppress(OSError):  # nothing can be deleted from a store that is read-only
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
