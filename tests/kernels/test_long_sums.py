"""Sums of many equal terms, whose rounding errors all point the same way."""

import pytest
import torch
from torch import nn

import cocolab
from tests.support import Lambda, assert_matches, kernels_of


def check(model, *inputs, kernel):
    """Against torch in float64, since some of its own sums drift in float32."""
    fast = cocolab.compile(model.eval(), inputs)
    assert kernel in kernels_of(fast)
    assert_matches(fast(*inputs), model.double()(*(x.double() for x in inputs)).float())


def test_the_mean_of_many_equal_frames():
    model = Lambda(lambda m, x: m.layer(x).mean(1), layer=nn.Linear(8, 8))
    check(model, torch.rand(8).repeat(1, 100_000, 1), kernel="reduce")


@pytest.mark.parametrize("sides", [(1, 400_000), (400_000, 1)])
def test_a_global_pool_of_a_long_picture(sides):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1))
    check(model, torch.full((1, 1, *sides), 0.1), kernel="pool")


def test_a_long_window():
    check(nn.AvgPool2d((1, 100_000), 1), torch.full((1, 1, 1, 100_001), 0.1), kernel="pool")


def test_an_instance_norm_of_a_long_row():
    x = torch.full((1, 1, 1, 1_000_000), 10.1)
    x[..., ::1000] = 9
    check(nn.InstanceNorm2d(1), x, kernel="instance_norm")


def test_a_softmax_of_very_many_classes():
    x = torch.full((1, 5, 1_000_000), -2.0)
    x[..., 0] = 0
    fast = cocolab.compile(nn.Softmax(-1).eval(), x)
    assert "normalise" in kernels_of(fast)
    torch.testing.assert_close(fast(x), x.double().softmax(-1).float(), rtol=1e-5, atol=0)


def test_attention_to_many_equal_keys():
    model = Lambda(lambda _, q, k, v: (q @ k.mT).softmax(-1) @ v)
    keys, values = torch.rand(2, 1, 1, 4).repeat(1, 1, 100_000, 1)
    check(model, torch.rand(1, 8, 4), keys, values, kernel="attention")


@pytest.mark.parametrize("rows", [1, 24])  # the second runs as a convolution
def test_a_linear_layer_of_many_equal_features(rows):
    layer = nn.Linear(400_000, 2)
    layer.weight.data[:] = 0.1
    check(layer, torch.ones(rows, 400_000), kernel="dense")
