"""MobileNetV3-Large over published weights. `transformers` would need timm for it, and timm needs torchvision."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

_STAGES = [(1, 1), (2, 2), (3, 2), (4, 2), (2, 1), (3, 2)]
"""Each stage has so many blocks, and its first block has this stride."""
_FIRST_HARDSWISH_STAGE = 3


class MobileNetV3(torch.nn.Module):
    def __init__(self, hub_id):
        super().__init__()
        self.weights = load_file(hf_hub_download(hub_id, "model.safetensors"))
        self.shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}  # so that none is traced

    def forward(self, pixel_values):
        x = functional.hardswish(self._convolve(pixel_values, "conv_stem", "bn1", stride=2))
        for stage, (blocks, stride) in enumerate(_STAGES):
            activate = functional.hardswish if stage >= _FIRST_HARDSWISH_STAGE else functional.relu
            for block in range(blocks):
                y = self._run_block(x, f"blocks.{stage}.{block}.", activate, 1 if block else stride)
                x = x + y if block or not stage else y
        x = functional.hardswish(self._convolve(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
        x = functional.hardswish(self._convolve(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        return (functional.linear(x.flatten(1), self.weights["classifier.weight"], self.weights["classifier.bias"]),)

    def _run_block(self, x, at, activate, stride):
        if at + "conv_pwl.weight" not in self.weights:  # the first block does not expand its channels
            x = activate(self._convolve(x, at + "conv_dw", at + "bn1", is_depthwise=True))
            return self._convolve(x, at + "conv_pw", at + "bn2")
        x = activate(self._convolve(x, at + "conv_pw", at + "bn1"))
        x = activate(self._convolve(x, at + "conv_dw", at + "bn2", stride, is_depthwise=True))
        if at + "se.conv_reduce.weight" in self.weights:
            squeezed = functional.relu(self._convolve(x.mean((2, 3), keepdim=True), at + "se.conv_reduce"))
            x = x * functional.hardsigmoid(self._convolve(squeezed, at + "se.conv_expand"))
        return self._convolve(x, at + "conv_pwl", at + "bn3")

    def _convolve(self, x, name, norm=None, stride=1, is_depthwise=False):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        channels, _, size, _ = self.shapes[f"{name}.weight"]
        x = functional.conv2d(x, weight, bias, stride, size // 2, groups=channels if is_depthwise else 1)
        if norm is None:
            return x
        parts = (self.weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts)
