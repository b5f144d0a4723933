"""YOLOv8n's architecture, with the head that decodes its boxes."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

BINS, STRIDES = 16, (8, 16, 32)


def layer(channels: int, filters: int, taps: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels pass through the blocks, and the last layer reads every stage."""

    def __init__(self, channels: int, filters: int, blocks: int = 1, *, adds: bool = False) -> None:
        super().__init__()
        half, self.adds = filters // 2, adds
        self.first, self.last = layer(channels, filters), layer((2 + blocks) * half, filters)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(half, half, 3), layer(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.adds else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.last = layer(channels, channels // 2), layer(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Head(nn.Module):
    """Gives `[sample, 4 + class, anchor]`: each box's centre and size, and then its scores."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()

        def branch(channels: int, width: int, outputs: int) -> nn.Module:
            last = nn.Conv2d(width, outputs, 1)
            return nn.Sequential(layer(channels, width, 3), layer(width, width, 3), last)

        self.sides = nn.ModuleList(branch(n, widths[0], 4 * BINS) for n in widths)
        self.scores = nn.ModuleList(branch(n, max(widths[0], classes), classes) for n in widths)
        self.bins = nn.Conv2d(BINS, 1, 1, bias=False).requires_grad_(False)
        self.bins.weight.copy_(torch.arange(BINS).view(1, BINS, 1, 1))

    def forward(self, pictures: list[Tensor]) -> Tensor:
        branches = zip(pictures, self.sides, self.scores, strict=True)
        levels = [torch.cat([sides(x), scores(x)], 1) for x, sides, scores in branches]
        joined = torch.cat([x.flatten(2) for x in levels], 2)
        sides, scores = joined.split([4 * BINS, joined.shape[1] - 4 * BINS], 1)
        odds = sides.unflatten(1, (4, BINS)).transpose(1, 2).softmax(1)
        before, after = self.bins(odds).flatten(1, 2).chunk(2, 1)
        centres, strides = anchors(pictures)
        low, high = centres - before, centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return torch.cat([boxes, scores.sigmoid()], 1)


def anchors(pictures: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each cell's centre, as `[2, anchor]`, and its stride."""
    centres, strides = [], []
    for picture, stride in zip(pictures, STRIDES, strict=True):
        down, across = (torch.arange(side) + 0.5 for side in picture.shape[2:])
        centres.append(torch.stack(torch.meshgrid(across, down, indexing="xy")).flatten(1))
        strides.append(torch.full_like(centres[-1][0], stride))
    return torch.cat(centres, 1), torch.cat(strides)


class YoloV8(nn.Module):
    def __init__(self, width: int = 16, classes: int = 80) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.stem = layer(3, width, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(layer(given, made, 3, 2), CrossStage(made, made, blocks, adds=True))
            for (given, made), blocks in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        fine, middle, coarse = widths[2:]
        self.pyramid = PoolPyramid(coarse)
        self.up = nn.ModuleList(CrossStage(3 * n, n) for n in (middle, fine))
        self.halve = nn.ModuleList(layer(n, n, 3, 2) for n in (fine, middle))
        self.down = nn.ModuleList(CrossStage(3 * n, 2 * n) for n in (fine, middle))
        self.head = Head(widths[2:], classes)

    def forward(self, pictures: Tensor) -> Tensor:
        x, skips = self.stem(pictures), []
        for stage in self.stages:
            skips.append(x := stage(x))
        rising = [self.pyramid(x)]
        for stage, skip in zip(self.up, skips[2:0:-1], strict=True):
            larger = functional.interpolate(rising[-1], scale_factor=2.0)
            rising.append(stage(torch.cat([larger, skip], 1)))
        levels = [rising.pop()]
        for halve, stage in zip(self.halve, self.down, strict=True):
            levels.append(stage(torch.cat([halve(levels[-1]), rising.pop()], 1)))
        return self.head(levels)
