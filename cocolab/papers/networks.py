"""Networks for the results that count weights, and need no data."""

import warnings
from pathlib import Path

import numpy as np
from torch import nn

from cocolab.pruning import Recipe, prune
from cocolab.zoo import load_model

PATDNN = Recipe(patterns=8, connectivity=3.6)  # 8.1x fewer weights in a 3x3 layer


def loaded(name: str, weights: Path | None = None) -> nn.Module:
    """The network, loaded with no warning of random weights: a result's set-up says so itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*untrained")
        return load_model(name, weights=weights)


def by_magnitude(network: nn.Module, recipe: Recipe = PATDNN) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The recipe reaches")
        return prune(network, recipe, method="magnitude")


def convolutions(network: nn.Module) -> list[np.ndarray]:
    return [weight.detach().numpy() for weight in network.parameters() if weight.ndim == 4]


def compression(dense: nn.Module, pruned: nn.Module) -> float:
    """The convolutions' weights for each that is left, which is how the papers count it."""
    before = sum(weight.size for weight in convolutions(dense))
    return before / sum(int(np.count_nonzero(weight)) for weight in convolutions(pruned))
