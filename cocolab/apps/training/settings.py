"""What each application's network is trained to do, and how far it is pruned."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from cocolab.apps.colours import luma_and_chroma
from cocolab.apps.networks import ColourNetwork, StyleNetwork, SuperResolutionNetwork
from cocolab.pruning import Recipe

Loss = Callable[[nn.Module, Tensor, random.Random], Tensor]


@dataclass(frozen=True)
class TrainingSettings:
    network: Callable[[], nn.Module]
    recipe: Recipe
    steps: int
    batch_size: int
    crop: int
    shorter: tuple[int, int] | None  # the range of a picture's shorter side, before the crop
    rate: float


SETTINGS = {
    "style": TrainingSettings(
        StyleNetwork,
        Recipe(connectivity=3.6, layers={"tail": None, "encoder.0.0": {"patterns": None}}),
        steps=1400,
        batch_size=4,
        crop=100,
        shorter=(200, 320),
        rate=0.02,
    ),
    "colour": TrainingSettings(
        ColourNetwork,
        Recipe(connectivity=3.6, layers={"tail": None, "shared.0.0": None}),
        steps=2000,
        batch_size=16,
        crop=96,
        shorter=(96, 160),
        rate=0.02,
    ),
    "super-resolution": TrainingSettings(
        SuperResolutionNetwork,
        Recipe(
            connectivity=2,
            pointwise=4,
            layers={"head": None, "skip": None, "tail": {"connectivity": 1}},
        ),
        steps=6000,
        batch_size=12,
        crop=56,
        shorter=None,
        rate=0.02,
    ),
}


def colour_loss(network: nn.Module, rgb: Tensor, rng: random.Random) -> Tensor:
    """The squared error in chroma, at a random exposure, lest a small dataset be memorised."""
    gamma, gain = (torch.rand(2, len(rgb), 1, 1, 1) * 0.4 + 0.8).to(rgb.device)
    luma, chroma = luma_and_chroma((rgb.clamp(min=1e-4) ** gamma * gain).clamp(max=1))
    return functional.mse_loss(network(luma), chroma) * 100


def super_resolution_loss(network: nn.Module, rgb: Tensor, rng: random.Random) -> Tensor:
    luma = luma_and_chroma(rgb)[0].rot90(rng.randrange(4), (2, 3))
    small = functional.interpolate(luma, scale_factor=0.5, mode="bicubic", antialias=True)
    inside = ..., slice(2, -2), slice(2, -2)
    return functional.l1_loss(network(small)[inside], luma[inside]) * 10
