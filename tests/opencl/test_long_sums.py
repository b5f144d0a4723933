"""A device's sums of many equal terms."""

import pytest
import torch
from torch import nn

import cocolab
from tests.support import assert_matches, kernels_of


@pytest.mark.parametrize("sides", [(1, 100_000), (100_000, 1)])
def test_a_long_average_does_not_drift_and_keeps_infinity(sides):
    pool, x = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(1)), torch.ones(2, 1, *sides)
    pool[0].weight.data[:], pool[0].bias.data[:] = 0.1, 0
    fast = cocolab.compile(pool, x, target="opencl")
    x[1, 0, 0, 0] = torch.inf
    assert "torch" not in kernels_of(fast)
    assert_matches(fast(x), torch.tensor([0.1, torch.inf]).view(2, 1, 1, 1))
