"""A small network and a task that it learns in a moment, for the tests of training."""

import torch
from torch import nn

import cocolab

RECIPE = cocolab.Recipe(connectivity=3)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 8, 3),
        nn.ReLU(),
        nn.Dropout(0.05),
        nn.Flatten(),
        nn.Linear(32, 3),
    ).eval()


def task(samples=64):
    """Noisy copies of three pictures."""
    generator = torch.Generator().manual_seed(1)
    pictures, labels = torch.randn(3, 2, 4, 4, generator=generator), torch.arange(samples) % 3
    return pictures[labels] + 0.5 * torch.randn(samples, 2, 4, 4, generator=generator), labels


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_fits_recipe(model):
    """Four weights in each kernel of the first layer, and in a third of the second's."""
    first, second = (model[i].weight.flatten(2).count_nonzero(2).flatten() for i in (0, 3))
    assert first.tolist() == [4] * 12
    assert sorted(second.tolist()) == [0] * 32 + [4] * 16
