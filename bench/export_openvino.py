"""Fetches a workload's model and saves it as an IR, as ONNX if it is f32, and with its count of operations.

usage: export_openvino.py FOLDER NAME
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from mobilenet_v3 import MobileNetV3
from openvino_peer import openvino
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Workload, images


class Positional(torch.nn.Module):
    """Tracing needs tensors in and a tensor out."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.names = list(workload.feed())
        if workload.loader == MobileNetV3.__name__:
            self.network = MobileNetV3()
        else:
            self.network = getattr(transformers, workload.loader).from_pretrained(workload.hub_id, dtype=torch.float32)
            self.network.config.use_cache = False
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, tensors, strict=True)))[0]


def example(workload: Workload, batch: int) -> tuple[torch.Tensor, ...]:
    feed = workload.feed(batch)
    if batch > 1 and "attention_mask" in feed:
        feed["attention_mask"][-1, -1] = 0  # a mask of ones would be left out of the trace
    return tuple(map(torch.from_numpy, feed.values()))


def operations(network: Positional, workload: Workload) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(*example(workload, 1))
    return counter.get_total_flops()


def quantised(model: Any, scheme: str) -> Any:
    import nncf

    if scheme == "int4":
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=64)
    calibration = [images(seed=seed) for seed in range(1, 9)]
    return nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration))


@torch.no_grad()
def export(workload: Workload, folder: Path) -> None:
    xml, network = workload.xml(folder), Positional(workload)
    xml.parent.mkdir(parents=True, exist_ok=True)
    model = openvino.convert_model(network, example_input=example(workload, 2))
    for port, name in zip(model.inputs, network.names, strict=True):
        port.get_tensor().set_names({name})
    if workload.quantised:
        model = quantised(model, workload.quantised)
    else:
        torch.onnx.export(network, example(workload, 1), xml.with_suffix(".onnx"), input_names=network.names)
    openvino.save_model(model, xml, compress_to_fp16=False)
    xml.with_suffix(".flops").write_text(str(operations(network, workload)))  # last: it marks a whole export


if __name__ == "__main__":
    export(WORKLOADS[sys.argv[2]], Path(sys.argv[1]))
