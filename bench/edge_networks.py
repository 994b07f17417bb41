"""Two small networks of the kinds that run on edge devices, with seeded weights."""

import torch
from torch import nn


class _Unit(nn.Sequential):
    def __init__(self, inputs, outputs, size=1, stride=1, activation=nn.SiLU):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs, momentum=None), activation())


class _CrossStage(nn.Module):
    """One branch goes through residual pairs and the other goes round them, and a last convolution mixes the two."""

    def __init__(self, inputs, outputs, pairs):
        super().__init__()
        half = outputs // 2
        self.through, self.around, self.mix = _Unit(inputs, half), _Unit(inputs, half), _Unit(outputs, outputs)
        self.pairs = nn.ModuleList(nn.Sequential(_Unit(half, half), _Unit(half, half, 3)) for _ in range(pairs))

    def forward(self, x):
        y = self.through(x)
        for pair in self.pairs:
            y = y + pair(y)
        return self.mix(torch.cat([y, self.around(x)], 1))


class _PoolPyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.narrow, self.widen = _Unit(channels, channels // 2), _Unit(2 * channels, channels)

    def forward(self, x):
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.widen(torch.cat(levels, 1))


class CspDetector(nn.Module):
    """A one-stage detector: a cross-stage backbone, a feature pyramid, and a box and 20 classes for each cell."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(_Unit(3, 24, 3, 2), _Unit(24, 48, 3, 2), _CrossStage(48, 48, 1))
        self.down = nn.ModuleList(
            nn.Sequential(_Unit(width // 2, width, 3, 2), _CrossStage(width, width, 2)) for width in (96, 192, 384)
        )
        self.down[-1].append(_PoolPyramid(384))
        self.up = nn.ModuleList(_CrossStage(3 * width, width, 1) for width in (192, 96))
        self.heads = nn.ModuleList(nn.Conv2d(width, 24, 1) for width in (384, 192, 96))
        self(torch.randn(2, 3, 416, 416))  # the batch norms take their statistics, so activations keep a scale

    def forward(self, pixel_values):
        features = [self.stem(pixel_values)]
        for stage in self.down:
            features.append(stage(features[-1]))
        pyramid = [features.pop()]
        for stage in self.up:
            enlarged = nn.functional.interpolate(pyramid[-1], scale_factor=2.0)
            pyramid.append(stage(torch.cat([enlarged, features.pop()], 1)))
        return (torch.cat([head(x).flatten(2) for head, x in zip(self.heads, pyramid, strict=True)], 2),)


class Crnn(nn.Module):
    """A reader of text lines: strided convolutions, then an LSTM and a GRU, each in both directions."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = ((3, 32, 2), (32, 64, 2), (64, 96, (2, 1)), (96, 128, (2, 1)))
        self.features = nn.Sequential(*(_Unit(inputs, outputs, 3, step, nn.ReLU) for inputs, outputs, step in layers))
        self.lstm = nn.LSTM(384, 192, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(384, 128, batch_first=True, bidirectional=True)
        self.characters = nn.Linear(256, 128)
        self(torch.randn(2, 3, 48, 480))

    def forward(self, pixel_values):
        columns = self.features(pixel_values).flatten(1, 2).transpose(1, 2)
        return (self.characters(self.gru(self.lstm(columns)[0])[0]),)
