"""A U-Net with GroupNorm and SiLU, as diffusion and medical models have them."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS = 8


def block(channels: int, filters: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given in (channels, filters):
        layers += nn.Conv2d(given, filters, 3, padding=1), nn.GroupNorm(GROUPS, filters), nn.SiLU()
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int = 32, levels: int = 4, classes: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(levels)]
        self.down = nn.ModuleList(block(*pair) for pair in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, pictures: Tensor) -> Tensor:
        x, skips = self.down[0](pictures), []
        for stage in self.down[1:]:
            skips.append(x)
            x = stage(functional.max_pool2d(x, 2))
        for enlarge, stage in zip(self.enlarge, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)
