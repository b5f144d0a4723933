"""Networks and assertions that several test files use."""

import copy
import itertools
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import cocolab


class Lambda(nn.Module):
    """`function(module, *inputs)` as a network in eval mode, with these parts as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def assert_matches(found, wanted):
    """Within 1e-4 of the largest output, with NaN in the same places."""
    wanted = wanted.detach()
    largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * largest, equal_nan=True)


def assert_all_match(found, wanted):
    for pair in zip(pytree.tree_leaves(found), pytree.tree_leaves(wanted), strict=True):
        assert_matches(*pair)


def on_one_target_each(seeds):
    """Runs a test for so many seeds, with the width of vector changing from one to the next."""
    cases = [(seed, ("avx512", "avx2", "neon")[(seed + seed // 3) % 3]) for seed in range(seeds)]
    return pytest.mark.parametrize(("seed", "target"), cases, indirect=["target"])


def kernels_of(compiled):
    return set(compiled.explain()["kernel"])


def with_blocks(model, keep, height=4):
    """Random blocks of `height` filters in every matrix, made without cocolab's pruning."""
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        kept = torch.rand_like(weight[::height]) < keep
        weight.data *= kept.repeat_interleave(height, dim=0)[: len(weight)]
    return model.eval()


def with_patterns(model, count=8, entries=4, keep=0.5, seed=0):
    """Random patterns and connectivity in every 3x3 layer, made without cocolab's pruning."""
    rng = torch.Generator().manual_seed(seed)
    every = torch.tensor(list(itertools.combinations(range(9), entries)))
    chosen = every[torch.randperm(len(every), generator=rng)[:count]]
    masks = torch.zeros(len(chosen), 9).scatter(1, chosen, 1.0)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            kernels = layer.weight.shape[:2]
            mask = masks[torch.randint(len(masks), kernels, generator=rng)]
            mask *= torch.rand(*kernels, 1, generator=rng) < keep
            layer.weight.data *= mask.view_as(layer.weight) * (9 / entries / keep) ** 0.5
    return model.eval()


def with_places(model, *squares, keep=0.4):
    """A copy whose 3x3 layers are pruned at random in the Winograd domain, to these squares."""
    model, sides = copy.deepcopy(model), itertools.cycle(squares or (4, 2))
    generator = torch.Generator().manual_seed(0)
    for layer in filter(cocolab.WinogradConv2d.suits, model.modules()):
        weight = cocolab.WinogradConv2d.convert(layer, next(sides)).weight.data
        weight *= torch.rand(weight.shape, generator=generator) < keep
    return model


def with_statistics(model):
    """BatchNorms that are far from the identity, some with negative scales."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.weight.data.normal_()
            norm.bias.data.normal_(std=0.3)
            norm.running_mean.normal_(std=0.3)
            norm.running_var.uniform_(0.5, 2)
    return model.eval()


def small_network():
    return with_patterns(
        with_statistics(
            nn.Sequential(
                nn.Conv2d(3, 12, 3, padding=1),
                nn.BatchNorm2d(12),
                nn.ReLU(),
                nn.Conv2d(12, 16, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2),
                nn.AdaptiveAvgPool2d(2),
                nn.Flatten(),
                nn.Linear(64, 5),
            )
        )
    )


def in_new_process(program, timeout=300):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def labelled_task(seed=0):
    """A dense network, and pictures that are labelled with its own answers."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten()]
    model, x = nn.Sequential(*layers, nn.Linear(16 * 36, 4)).eval(), torch.randn(40, 2, 10, 10)
    model[-1].bias.data -= model(x).detach().mean(0)
    return model, (x, model(x).argmax(1))
