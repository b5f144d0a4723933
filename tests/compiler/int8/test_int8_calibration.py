"""Calibration of dear networks: torch's quick paths, and running the data only once."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from cocolab.compiler.calibration import calibrating, running
from cocolab.compiler.calibration.watching import products, some, some_windows
from cocolab.graph import Node
from cocolab.graph.winograd import WinogradConv2d
from cocolab.support.progress import track
from tests.compiler.int8.test_int8_networks import error, in_int8
from tests.compiler.int8.test_int8_rounding import SIZES, layers_at, with_scaled_input
from tests.support import Lambda, with_statistics


@pytest.fixture
def as_if_dear(monkeypatch):
    """Make a function that takes every network for a large one, and lists the batches run again."""

    def start():
        counts = []
        monkeypatch.setattr(running, "ENOUGH_VALUES", 0)
        monkeypatch.setattr(running, "FEWEST_MULTIPLICATIONS", 0)
        monkeypatch.setattr(calibrating, "track", lambda x, s: counts.append(len(x)) or track(x, s))
        return counts

    return start


def test_windows_are_what_a_convolution_reads():
    x, weight = torch.randn(2, 4, 7, 9), torch.randn(6, 2, 3, 2)
    attrs = {"stride": (2, 1), "dilation": (1, 3), "padding": (2, 0, 1, 3), "groups": 2}
    windows = some_windows(Node("y", "conv2d", (), attrs), x, weight, 999, random.Random(0))
    wanted = torch.conv2d(functional.pad(x, (0, 3, 2, 1)), weight, None, (2, 1), 0, (1, 3), 2)
    rows = wanted.movedim(1, -1).flatten(0, 2)
    torch.testing.assert_close(
        products(windows, weight), rows[some(len(rows), 999, random.Random(0))]
    )


def mixed_network():
    """Winograd layers, blocks, removed filters and a residual, with a shortcut beside Winograd."""

    def forward(m, x):
        x = m.stem(x).relu()
        x = (m.norm(m.second(m.first(x).relu())) + m.shortcut(x)).relu()
        return m.head(m.blocks(x).relu().mean((2, 3)))

    first, second = (WinogradConv2d(16, 16, square, padding=1) for square in (4, 2))
    stem, shortcut, blocks = nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 32, 1)
    for layer in first, second:
        layer.weight.data *= torch.rand_like(layer.weight) < 0.7
    blocks.weight.data *= (torch.rand(8, 16, 1, 1) < 0.5).repeat_interleave(4, 0)
    for layer in stem, first, blocks:
        layer.weight.data[4:8] = layer.bias.data[4:8] = 0
    layers = {"stem": stem, "first": first, "second": second, "shortcut": shortcut}
    return Lambda(forward, **layers, norm=nn.BatchNorm2d(16), blocks=blocks, head=nn.Linear(32, 8))


def behind_a_scale():
    return nn.Sequential(with_scaled_input(nn.Conv2d(16, 8, 1)))


@pytest.mark.parametrize(("make", "batches"), [(mixed_network, [12]), (behind_a_scale, [12, 28])])
def test_the_data_runs_again_only_if_the_passes_changed_an_input(make, batches, as_if_dear):
    model = with_statistics(make())
    data = torch.randn(40, 16, 10, 10) * SIZES.view(-1, 1, 1) * (0.5 + torch.rand(40, 1, 1, 1))
    data[random.Random(0).sample(range(40), 40)[-1]] *= 2.5  # the last to be run sets the ranges
    thorough, counts = in_int8(model, data), as_if_dear()
    quick = in_int8(model, data)
    assert counts == batches
    pairs = zip(layers_at(quick, data[:1]), layers_at(thorough, data[:1]), strict=True)
    for (_, found), (_, wanted) in pairs:
        assert (found.low, found.high) == pytest.approx((wanted.low, wanted.high), rel=0.1)
        assert not found.is_too_coarse
    errors = [error(torch.cat([*map(f, data.split(1))]), model(data)) for f in (quick, thorough)]
    assert errors[0] < min(1.25 * errors[1], 0.04)
