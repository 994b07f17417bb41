"""The models that `make bench` times, and their inputs."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]
TOKENS = 128


def tokens(batch: int = 1, length: int = TOKENS) -> Feed:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def images(batch: int = 1, seed: int = 0, size: tuple[int, int] = (224, 224)) -> Feed:
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, *size), np.float32)}


def speech(batch: int = 1) -> Feed:
    features = np.random.default_rng(0).standard_normal((batch, 80, 3000), np.float32)
    return {"input_features": features, "decoder_input_ids": tokens(batch, 16)["input_ids"]}


@dataclass(frozen=True)
class Workload:
    name: str
    hub_id: str
    loader: str
    """This class in `transformers` loads it. With no `hub_id` it is one of our own, with seeded weights."""
    feed: Callable[..., Feed]
    quantised: str | None = None
    unquantised: str | None = None
    """This workload is the same model in f32."""
    tolerance: float = 1e-4
    """It bounds the relative L2 error against OpenVINO."""
    is_deployed: bool = False
    """If this is set, it is saved as edge models usually are: with fixed shapes, and its float weights in f16."""

    def xml(self, folder: Path) -> Path:
        return folder / self.name / "model.xml"


_RESNET = "microsoft/resnet-50", "AutoModelForImageClassification", images
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", tokens
_DETECTOR = "", "CspDetector", partial(images, size=(416, 416))
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("resnet50", *_RESNET),
        Workload("mobilenetv3", "", "MobileNetV3", images),
        Workload("mobilenetv3_int8", "", "MobileNetV3", images, quantised="int8", is_deployed=True),
        Workload("csp_detector", *_DETECTOR, is_deployed=True),
        Workload("csp_detector_int8", *_DETECTOR, quantised="int8", is_deployed=True),
        Workload("crnn", "", "Crnn", partial(images, size=(48, 480)), is_deployed=True),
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


def export_missing(folder: Path, names: Iterable[str]) -> None:
    """Export the workloads that the folder lacks, each in a process of its own."""
    for name in names:
        if not (folder / name / "model.xml").exists():
            print(f"exporting {name}", file=sys.stderr)
            command = [sys.executable, str(Path(__file__).with_name("export_openvino.py")), str(folder), name]
            subprocess.run(command, check=True, stdout=sys.stderr)
