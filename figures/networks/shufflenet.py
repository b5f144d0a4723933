"""ShuffleNet-V2's architecture (Ma and others, 2018)."""

import torch
from torch import Tensor, nn


def pointwise(channels: int, filters: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, filters, 1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]


def depthwise(channels: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)
    return [convolution, nn.BatchNorm2d(channels)]


class Unit(nn.Module):
    """Two branches, whose channels are then interleaved."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__()
        half, self.halves = filters // 2, stride > 1
        side = [*depthwise(channels, stride), *pointwise(channels, half)] if self.halves else []
        self.side = nn.Sequential(*side)
        first = pointwise(channels if self.halves else half, half)
        self.main = nn.Sequential(*first, *depthwise(half, stride), *pointwise(half, half))

    def forward(self, x: Tensor) -> Tensor:
        side, main = (x, x) if self.halves else x.chunk(2, 1)
        joined = torch.cat([self.side(side), self.main(main)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).contiguous().flatten(1, 2)


def shufflenet_v2(
    width: int = 116, units: tuple[int, ...] = (4, 8, 4), features: int = 1024
) -> nn.Module:
    channels = 24
    layers = [nn.Conv2d(3, channels, 3, 2, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    for stage, count in enumerate(units):
        for unit in range(count):
            layers.append(Unit(channels, width << stage, 1 if unit else 2))
            channels = width << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)
    return nn.Sequential(*layers, *pointwise(channels, features), *head)
