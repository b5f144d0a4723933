"""A task that a tiny residual network learns in a moment."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.zoo.networks.resnet import BasicBlock

ANSWERS = ["configuration", "size", "first_accuracy", "accuracy"]
QUICK = {
    "configurations": 8,
    "choices": (0.25, 0.75),
    "screen": False,
    "steps": 3,
    "block_steps": 30,
    "batch_size": 32,
}


@cache
def task():
    """The trained network, its training data and its validation data."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        labels = torch.arange(500) % 5
        inputs = 0.6 * torch.randn(5, 2, 6, 6)[labels] + torch.randn(500, 2, 6, 6)
        blocks = BasicBlock(8, 8, 1), BasicBlock(8, 12, 2), BasicBlock(12, 12, 1)
        model = nn.Sequential(nn.Conv2d(2, 8, 1), *blocks, nn.Flatten(), nn.Linear(108, 5))
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(40):
            optimiser.zero_grad()
            functional.cross_entropy(model(inputs[:400]), labels[:400]).backward()
            optimiser.step()
    return model.eval(), (inputs[:400], labels[:400]), (inputs[400:], labels[400:])


def searched(**options):
    """With a threshold that nothing reaches, unless one is given."""
    goal = {} if {"accuracy", "drop"} & options.keys() else {"accuracy": 1.0}
    return cocolab.search(*task(), **QUICK | goal | options)


def answers(search):
    """All that must not depend on where and when it ran."""
    return search.trials[ANSWERS].fillna(-1).values.tolist()
