"""Loops that run in the epilogue of the layer before them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.kernels.convolution.broadcast.method import BroadcastMethod
from tests.emulation import needs_emulator, run_emulated
from tests.support import Lambda, assert_all_match, assert_matches, with_patterns


def steps_of_loops(fast):
    table = fast.explain()
    return list(table.steps[table.kernel == "loop"])


def test_each_method_applies_a_formula_with_numbers_for_each_filter(target):
    layers = nn.ModuleList(
        [
            nn.Conv2d(8, 10, 1),
            with_patterns(nn.Conv2d(10, 10, 3, padding=1), keep=0.2),
            nn.Conv2d(10, 10, 3, 2, 1, groups=10),
            nn.Conv2d(10, 26, 1, groups=2),
            nn.Conv2d(26, 30, 3, padding=1),
        ]
    )
    slopes = nn.ModuleList(nn.PReLU(layer.out_channels) for layer in layers)
    for each in slopes:
        nn.init.normal_(each.weight)

    def forward(m, x):
        for layer, slope in zip(m.layers, m.slopes, strict=True):
            x = slope(layer(x)) + 0.5
        return x

    model, x = Lambda(forward, layers=layers, slopes=slopes), torch.randn(1, 8, 29, 31)
    fast = cocolab.compile(model, x, target=target, threads=2)
    assert {"dense", "depthwise", "winograd"} < set(fast.explain().kernel)
    assert steps_of_loops(fast) == [0] * len(layers)
    assert_matches(fast(x), model(x))


def two_layers(function):
    return Lambda(function, a=nn.Conv2d(6, 6, 1), b=nn.Conv2d(6, 6, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: functional.silu(m.a(x)) * m.b(x),
        lambda m, x: (y := m.a(x)) - functional.gelu(m.b(y)),
        lambda m, x: functional.silu((m.b(m.a(x)) + x).clamp(-0.3, 0.4)),
        lambda m, x: (y := m.a(x), y * m.b(x).tanh()),
    ],
    ids=["gate", "skip", "sum and clamp", "read again"],
)
def test_a_formula_may_read_an_earlier_picture_or_follow_a_sum(function):
    model, x = two_layers(function), torch.randn(2, 6, 9, 11)
    fast = cocolab.compile(model, x)
    assert steps_of_loops(fast) == [0]
    assert_all_match(fast(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (y := m.a(x), y.tanh()),
        lambda m, x: (m.a(x) + x).tanh() * x,
        lambda m, x: m.a(x).tanh() * torch.arange(11.0),
    ],
    ids=["the output is wanted", "two other pictures", "a number for each column"],
)
def test_other_formulas_keep_a_step(function):
    model, x = two_layers(function), torch.randn(1, 6, 9, 11)
    fast = cocolab.compile(model, x)
    assert all(steps_of_loops(fast))
    assert_all_match(fast(x), model(x))


@pytest.mark.parametrize("side", [16, 10])
def test_a_formula_that_is_not_monotonic_comes_after_the_pool(side):
    model = two_layers(lambda m, x: m.b(torch.max_pool2d(m.a(x), 2).abs() * 3))
    x = torch.randn(1, 6, side, side)
    assert_matches(cocolab.compile(model, x)(x), model(x))


@needs_emulator
def test_under_emulation(tmp_path, monkeypatch):
    monkeypatch.setattr(BroadcastMethod, "time", lambda *_: 0)
    model = nn.Sequential(nn.Conv2d(40, 48, 3, padding=1, stride=2), nn.SiLU()).eval()
    x = torch.randn(1, 40, 5, 5)
    fast = cocolab.compile(model, x, target="neon")
    assert (fast.layers[0].schedule.method, steps_of_loops(fast)) == ("float_broadcast", [0])
    assert_matches(run_emulated(fast.build.plan, x, tmp_path), model(x))
