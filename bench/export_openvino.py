"""Fetches a workload's model and saves it as an IR, as ONNX if it is f32, and with its count of operations.

usage: export_openvino.py FOLDER NAME
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from edge_networks import Crnn, CspDetector
from mobilenet_v3 import MobileNetV3
from openvino_peer import openvino
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Workload

OWN_NETWORKS = {network.__name__: network for network in (MobileNetV3, CspDetector, Crnn)}


class Positional(torch.nn.Module):
    """Tracing needs tensors in and a tensor out."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.names = list(workload.feed())
        if workload.loader in OWN_NETWORKS:
            self.network = OWN_NETWORKS[workload.loader]()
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


def quantised(model: Any, workload: Workload) -> Any:
    import nncf

    if workload.quantised == "int4":
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=64)
    calibration = [workload.feed(seed=seed) for seed in range(1, 9)]
    return nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration))


@torch.no_grad()
def export(workload: Workload, folder: Path) -> None:
    xml, network = workload.xml(folder), Positional(workload)
    xml.parent.mkdir(parents=True, exist_ok=True)
    fixed = [array.shape for array in workload.feed().values()] if workload.is_deployed else None
    model = openvino.convert_model(network, example_input=example(workload, 1 if fixed else 2), input=fixed)
    for port, name in zip(model.inputs, network.names, strict=True):
        port.get_tensor().set_names({name})
    if workload.quantised:
        model = quantised(model, workload)
    elif not workload.is_deployed:
        torch.onnx.export(network, example(workload, 1), xml.with_suffix(".onnx"), input_names=network.names)
    openvino.save_model(model, draft := xml.with_stem("draft"), compress_to_fp16=workload.is_deployed)
    draft.with_suffix(".bin").rename(xml.with_suffix(".bin"))
    xml.with_suffix(".flops").write_text(str(operations(network, workload)))
    draft.rename(xml)  # last: it marks a whole export


if __name__ == "__main__":
    export(WORKLOADS[sys.argv[2]], Path(sys.argv[1]))
