"""Embeddings and relevance scores: texts in padded batches, and one vector or number out of each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, RootModel

from twinfer.runtime.errors import DeviceError, ModelError
from twinfer.runtime.generation import export_files as files
from twinfer.runtime.generation.ports import TextPorts

Pooling = Literal["MEAN", "CLS", "LAST"]

_BATCH_TOKENS = 1024
"""A batch has at most this many tokens, padding included, unless one text has more."""
_POOLING_MODES: dict[str, Pooling] = {
    "mean_tokens": "MEAN",
    "mean": "MEAN",
    "cls_token": "CLS",
    "cls": "CLS",
    "lasttoken": "LAST",
}


class TokenRow(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class TextBatch(NamedTuple):
    positions: list[int]
    """These are the places of its texts in the request. Any further rows are padding."""
    lengths: list[int]
    inputs: list[np.ndarray]


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] | None = None


class _Module(BaseModel):
    type: str


class _Modules(RootModel[list[_Module]]):
    root: list[_Module] = []


def read_pooling(folder: Path) -> Pooling:
    """Return the pooling that the files of Sentence Transformers ask for, which without them is the mean."""
    for module in files.read_document(folder, files.MODULES, _Modules).root:
        if not module.type.endswith(("Transformer", "Pooling", "Normalize")):
            advice = "export it with `--library sentence_transformers`"
            raise ModelError(f"{files.MODULES} lists {module.type}, which is not in the graph; {advice}")
    config = files.read_document(folder, files.POOLING, _PoolingConfig)
    flags = [key for key, value in (config.model_extra or {}).items() if value and key.startswith("pooling_mode_")]
    modes = config.pooling_mode or [flag.removeprefix("pooling_mode_") for flag in flags] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLING_MODES:
        raise ModelError(f"{files.POOLING} pools by {mode}; only the mean, the first and the last token are supported")
    return _POOLING_MODES[mode]


def make_batches(ports: TextPorts, rows: Sequence[TokenRow], pad_id: int | None) -> Iterator[TextBatch]:
    """Group texts of like length. A model with no mask or no padding token gets one text at a time."""
    heights, widths = (ports.find_bounds("input_ids", axis) for axis in (0, 1))
    has_mask = "attention_mask" in ports.inputs
    waiting = sorted(range(len(rows)), key=lambda position: -len(rows[position].ids))
    while waiting:
        width = max(len(rows[waiting[0]].ids), widths.low if has_mask else 0)
        count = min(max(_BATCH_TOKENS // width, 1), heights.high or len(rows)) if has_mask and pad_id is not None else 1
        positions, waiting = waiting[:count], waiting[count:]
        ids, mask, type_ids = np.zeros((3, max(len(positions), heights.low), width), np.int64)
        ids[:] = pad_id or 0
        for n in range(len(ids)):
            row = rows[positions[n % len(positions)]]
            ids[n, : len(row.ids)] = row.ids
            type_ids[n, : len(row.ids)] = row.type_ids
            mask[n, : len(row.ids)] = 1
        lengths = [len(rows[position].ids) for position in positions]
        yield TextBatch(positions, lengths, ports.make_inputs(ids, mask, type_ids))


def pool_embeddings(
    ports: TextPorts, pooling: Pooling | None, batch: TextBatch, outputs: Sequence[np.ndarray]
) -> np.ndarray:
    """Return a vector of unit length for each text. Without `pooling`, it is the one that the model itself pooled."""
    if pooling is None:
        assert ports.text_output is not None
        vectors = outputs[ports.text_output][: len(batch.lengths)].astype(np.float64)
    else:
        assert ports.token_output is not None
        kept = {"MEAN": slice(None), "CLS": slice(1), "LAST": slice(-1, None)}[pooling]
        texts = zip(outputs[ports.token_output], batch.lengths, strict=False)
        vectors = np.stack([states[:length][kept].astype(np.float64).mean(0) for states, length in texts])
    _require_finite(vectors, "an embedding")
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)).astype(np.float32)


def score_relevance(ports: TextPorts, batch: TextBatch, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sigmoid of each text's logit."""
    assert ports.text_output is not None
    logits = outputs[ports.text_output][: len(batch.lengths), 0].astype(np.float64)
    _require_finite(logits, "a score")
    return np.exp(-np.logaddexp(0, -logits))


def _require_finite(values: np.ndarray, what: str) -> None:
    if not np.isfinite(values).all():
        raise DeviceError(f"the model gave {what} that is not finite")
