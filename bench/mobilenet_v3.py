"""MobileNetV3-Large with seeded weights. `transformers` would need timm for it, and timm needs torchvision."""

import torch
from torch import nn

# Each block has a kernel size, expanded and output channels, whether it has squeeze-and-excitation, and a stride.
_RELU_BLOCKS = [
    (3, 16, 16, False, 1),
    (3, 64, 24, False, 2),
    (3, 72, 24, False, 1),
    (5, 72, 40, True, 2),
    (5, 120, 40, True, 1),
    (5, 120, 40, True, 1),
]
_HARDSWISH_BLOCKS = [
    (3, 240, 80, False, 2),
    (3, 200, 80, False, 1),
    (3, 184, 80, False, 1),
    (3, 184, 80, False, 1),
    (3, 480, 112, True, 1),
    (3, 672, 112, True, 1),
    (5, 672, 160, True, 2),
    (5, 960, 160, True, 1),
    (5, 960, 160, True, 1),
]
_SQUEEZED_CHANNELS = {72: 24, 120: 32, 480: 120, 672: 168, 960: 240}


def _convolution(inputs, outputs, activation, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=None), activation())


class _SqueezeAndExcitation(nn.Sequential):
    def __init__(self, channels):
        squeezed = _SQUEEZED_CHANNELS[channels]
        squeeze, excite = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Hardsigmoid())

    def forward(self, x):
        return x * super().forward(x)


class _InvertedResidual(nn.Sequential):
    def __init__(self, inputs, activation, size, expanded, outputs, is_excited, stride):
        super().__init__(
            _convolution(inputs, expanded, activation) if expanded != inputs else nn.Identity(),
            _convolution(expanded, expanded, activation, size, stride, groups=expanded),
            _SqueezeAndExcitation(expanded) if is_excited else nn.Identity(),
            _convolution(expanded, outputs, nn.Identity),
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        channels = 16
        self.layers = nn.Sequential(_convolution(3, channels, nn.Hardswish, 3, 2))
        for activation, blocks in ((nn.ReLU, _RELU_BLOCKS), (nn.Hardswish, _HARDSWISH_BLOCKS)):
            for block in blocks:
                self.layers.append(_InvertedResidual(channels, activation, *block))
                channels = block[2]
        self.layers.extend([_convolution(channels, 960, nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.layers.extend([nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)])
        self.layers(torch.randn(4, 3, 224, 224))  # the batch norms take their statistics, so activations keep a scale

    def forward(self, pixel_values):
        return (self.layers(pixel_values),)
