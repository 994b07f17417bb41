"""The models that `make bench` times, and their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]
TOKENS = 128


def tokens(batch: int = 1, length: int = TOKENS) -> Feed:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def images(batch: int = 1, seed: int = 0) -> Feed:
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, 224, 224), np.float32)}


def speech(batch: int = 1) -> Feed:
    features = np.random.default_rng(0).standard_normal((batch, 80, 3000), np.float32)
    return {"input_features": features, "decoder_input_ids": tokens(batch, 16)["input_ids"]}


@dataclass(frozen=True)
class Workload:
    name: str
    hub_id: str
    loader: str
    """This class in `transformers` loads it. MobileNetV3 is our own, with seeded weights and no `hub_id`."""
    feed: Callable[..., Feed]
    quantised: str | None = None
    unquantised: str | None = None
    """This workload is the same model in f32."""
    tolerance: float = 1e-4
    """It bounds the relative L2 error against OpenVINO."""

    def xml(self, folder: Path) -> Path:
        return folder / self.name / "model.xml"


_RESNET = "microsoft/resnet-50", "AutoModelForImageClassification", images
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", tokens
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("resnet50", *_RESNET),
        Workload("mobilenetv3", "", "MobileNetV3", images),
        Workload("minilm", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", tokens),
        Workload("bert", "google-bert/bert-base-uncased", "AutoModel", tokens),
        Workload("vit", "google/vit-base-patch16-224", "AutoModelForImageClassification", images),
        Workload("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM", tokens),
        Workload("whisper_tiny", "openai/whisper-tiny", "WhisperModel", speech),
        # Each FakeQuantize turns a difference in the last bit into a whole step now and then.
        Workload("resnet50_int8", *_RESNET, quantised="int8", unquantised="resnet50", tolerance=5e-2),
        Workload("smollm2", *_SMOLLM),
        Workload("smollm2_int4", *_SMOLLM, quantised="int4", unquantised="smollm2"),
    )
}
