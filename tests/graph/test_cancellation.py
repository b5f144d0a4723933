"""No rewrite loses the digits that are left when a large mean is taken off."""

import pytest
import torch
from torch import nn

import cocolab
from tests.support import Lambda, assert_matches, kernels_of, with_statistics

PRESSURE, SPREAD = 101_325, 5


def pressures(*shape):
    return PRESSURE + SPREAD * torch.randn(shape)


def normalising(kind, mean=PRESSURE):
    norm = with_statistics(kind(8))
    norm.running_mean += mean
    norm.running_var *= SPREAD**2
    return norm


def diagonal(scale, shift):
    layer = nn.Linear(8, 8)
    layer.weight.data, layer.bias.data = scale * torch.eye(8), torch.full((8,), shift)
    return layer


@pytest.mark.parametrize(
    ("kind", "layer", "shape"),
    [
        (nn.BatchNorm2d, lambda: nn.Conv2d(8, 8, 3), (2, 8, 12, 12)),
        (nn.BatchNorm2d, lambda: nn.Conv2d(8, 8, 3, padding=1), (2, 8, 12, 12)),
        (nn.BatchNorm1d, lambda: nn.Linear(8, 8), (16, 8)),
    ],
    ids=["convolution", "padded", "linear"],
)
def test_batch_norm_of_a_large_mean_before_a_layer(kind, layer, shape):
    network, x = nn.Sequential(normalising(kind), layer()).eval(), pressures(*shape)
    compiled = cocolab.compile(network, x)
    assert_matches(compiled(x), network(x))
    assert "torch" not in kernels_of(compiled)
    assert_matches(cocolab.simplify(network, x, fast_math=True)(x), network(x))


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [diagonal(-1, 0.0), normalising(nn.BatchNorm1d, -PRESSURE)],
        lambda: [normalising(nn.BatchNorm1d), with_statistics(nn.BatchNorm1d(8))],
        lambda: [normalising(nn.BatchNorm1d), Lambda(lambda _, x: x * 0.3 + 0.1)],
        lambda: [diagonal(-1, 101_325.0), Lambda(lambda _, x: x / SPREAD)],
        lambda: [diagonal(-1, 101_325.0), Lambda(lambda _, x: x.relu() / SPREAD)],
        lambda: [diagonal(-1, 101_325.0), nn.Linear(8, 1)],
        lambda: [Lambda(lambda _, x: (x * 0.5 - PRESSURE / 2) * 0.3)],
    ],
    ids=["after a layer", "two norms", "norm", "scale", "relu", "two layers", "arithmetic"],
)
def test_no_other_fold_cancels(parts):
    network, x = nn.Sequential(*parts()).eval(), pressures(16, 8)
    assert_matches(cocolab.simplify(network, x, fast_math=True)(x), network(x))


def test_a_modest_mean_folds_and_so_does_a_filter_that_was_pruned_away():
    layer, after = nn.Conv2d(8, 8, 3), with_statistics(nn.BatchNorm2d(8))
    layer.weight.data[0], layer.bias.data[0] = 0, 5
    after.running_mean[0], after.running_var[0] = 5, 0
    network = nn.Sequential(normalising(nn.BatchNorm2d, mean=128), layer, after).eval()
    x = 128 + SPREAD * torch.randn(1, 8, 6, 6)
    graph = cocolab.simplify(network, x, fast_math=True)
    assert [node.op for node in graph.nodes] == ["conv2d"]
    assert_matches(graph(x), network(x))
