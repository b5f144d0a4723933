"""Random layers, held to torch's answer."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from tests.support import Lambda, assert_matches, with_patterns, with_statistics

SIDES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 14, 16, 17, 28, 31, 45]
SWITCHES = ["reorder", "reuse_loads", "fuse", "simplify", "fast_math"]


def random_flags(rng):
    flags = {name: rng.random() < 0.75 for name in SWITCHES}
    storage = rng.choice(["auto", "fkw", "fkw", "fkw", "block", "csr", "dense"])
    return flags | {"storage": storage, "threads": rng.choice([1, 2, 3])}


def random_convolution(rng):
    taps = rng.choice([(3, 3)] * 6 + [(1, 1), (1, 1), (5, 5), (7, 7), (1, 3), (2, 4)])
    stride = rng.choice([1, 1, 1, 2, 2, (1, 2), 3])
    dilation = rng.choice([1, 1, 1, 1, 2, (5, 1)])
    padding = rng.choice([0, 1, 1, 1, 2, (0, 3), "same" if stride == 1 else 1])
    channels, filters = rng.choice([1, 2, 3, 7, 16, 70, 150]), rng.choice([1, 2, 5, 8, 19, 33])
    layer = nn.Conv2d(channels, filters, taps, stride, padding, dilation, bias=rng.random() < 0.7)
    patterns = {"count": rng.choice([1, 3, 8]), "entries": rng.choice([1, 2, 4, 4, 4, 5, 9])}
    with_patterns(layer, keep=rng.choice([1, 0.5, 0.2]), seed=rng.randrange(3), **patterns)
    if taps != (3, 3):
        layer.weight.data *= torch.rand_like(layer.weight) < rng.choice([1, 0.3])
    if rng.random() < 0.4:
        layer.weight.data[rng.randrange(filters)] = 0
    return layer


def picture_for(layer, channels, rng):
    """A random picture that is not too small, and what the layer makes of it."""
    while True:
        x = torch.randn(rng.choice([1, 1, 2, 3, 4, 17]), channels, *rng.choices(SIDES, k=2))
        try:
            return x, layer(x).detach()
        except RuntimeError:
            continue


def check_convolution(seed, **fixed):
    rng = random.Random(seed)
    convolution = random_convolution(rng)
    x, y = picture_for(convolution, convolution.in_channels, rng)
    norm = nn.BatchNorm2d(y.shape[1]) if rng.random() < 0.5 else nn.Identity()
    activation = rng.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.Identity()])
    pool = nn.MaxPool2d(2) if min(y.shape[2:]) > 1 and rng.random() < 0.4 else nn.Identity()
    after = nn.Sequential(activation, pool)
    inputs = (x, torch.randn_like(y)) if rng.random() < 0.35 else (x,)
    model = Lambda(
        lambda m, x, *residual: m.after(sum(residual, m.before(x))),
        before=with_statistics(nn.Sequential(convolution, norm)),
        after=after,
    )
    flags = random_flags(rng) | fixed
    fast = cocolab.compile(model, inputs, **flags)
    if rng.random() < 0.3:
        inputs = (x.transpose(1, 3).contiguous().transpose(1, 3), *inputs[1:])
    assert_matches(fast(*inputs), model(*inputs))
    assert len(fast.layers) == 1 or not convolution.weight.any()  # an empty branch is removed


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(40))
def test_convolution(seed, target):
    check_convolution(f"{seed} {target}", target=target)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(20))
def test_plain_numba_convolution(seed):
    check_convolution(seed, vectorize=False)


@pytest.mark.parametrize("seed", range(12))
def test_pool(seed, target):
    rng = random.Random(f"{seed} {target}")
    taps = rng.choice([2, 3, 3, (1, 2), 5])
    window = taps, rng.choice([1, 2, 2, 3, None]), rng.choice([0, 1]) if taps != (1, 2) else 0
    ceil_mode = rng.random() < 0.5
    pool = [
        nn.MaxPool2d(*window, dilation=rng.choice([1, 1, 2]), ceil_mode=ceil_mode),
        nn.MaxPool2d(*window, ceil_mode=ceil_mode),
        nn.AvgPool2d(*window, ceil_mode=ceil_mode, count_include_pad=rng.random() < 0.5),
        nn.AdaptiveAvgPool2d(rng.choice([1, 7, (3, None), (2, 5)])),
    ][seed % 4]
    model = nn.Sequential(nn.Conv2d(2, 3, 1), pool) if rng.random() < 0.5 else pool
    x, wanted = picture_for(model, 2, rng)
    fast = cocolab.compile(model, x, target=target)
    assert_matches(fast(x), wanted)
    assert "torch" not in set(fast.explain()["kernel"])


@pytest.mark.parametrize("seed", range(10))
def test_linear(seed, target):
    rng = random.Random(f"{seed} {target}")
    layer = nn.Linear(rng.choice([1, 7, 64, 301]), rng.choice([1, 3, 16, 37]), rng.random() < 0.7)
    layer.weight.data *= torch.rand_like(layer.weight) < rng.choice([1, 0.3, 0.05])
    x = torch.randn(*rng.choice([(), (1,), (3,), (21,), (2, 7), (1, 2, 3)]), layer.in_features)
    model = Lambda(lambda m, x, other: (m.layer(x) + other).relu(), layer=layer)
    inputs = x, torch.randn_like(layer(x))
    fast = cocolab.compile(model, inputs, target=target, **random_flags(rng))
    assert_matches(fast(*inputs), model(*inputs))
    assert "torch" not in set(fast.explain()["kernel"])


@pytest.mark.parametrize("seed", range(6))
def test_chain_of_layers_whose_layouts_differ(seed, target):
    rng = random.Random(f"{seed} {target}")
    layers = []
    for _ in range(4):
        convolution = nn.Conv2d(6, 6, rng.choice([1, 3, 3]), rng.choice([1, 2]), rng.choice([0, 1]))
        pool = rng.choice([nn.Identity(), nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)])
        layers += [convolution, nn.ReLU(), nn.BatchNorm2d(6), pool]
    model = with_patterns(with_statistics(nn.Sequential(*layers)), count=2)
    x = torch.randn(1, 6, rng.randrange(200, 260), rng.randrange(200, 260))
    assert_matches(cocolab.compile(model, x, target=target)(x), model(x))


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)])
def test_fused_relu_and_pool_pass_nan_on(pool, target):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), pool).eval()
    x = torch.randn(1, 2, 32, 32)
    x[0, 0, 7, 16] = x[0, 1, 31, 0] = x[0, 1, 20, 9] = torch.nan
    fast = cocolab.compile(model, x, target=target)
    wanted = model(x)
    assert 0 < wanted.isnan().sum() < wanted.numel() / 4
    assert_matches(fast(x), wanted)
    assert "relu" in fast.explain()["fused"][0]


def test_a_pool_in_registers_passes_nan_on_from_each_corner(target):
    model = with_patterns(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.MaxPool2d(2)), 1, 9, 1)
    fast = cocolab.compile(model, torch.zeros(1, 1, 48, 48), target=target, storage="fkw")
    assert fast.layers[0].schedule.pool
    x = torch.randn(1, 1, 48, 48)
    x[0, 0, 4, 4] = x[0, 0, 11, 20] = x[0, 0, 30, 11] = x[0, 0, 41, 41] = torch.nan
    assert_matches(fast(x), model(x))


def test_max_pool_pads_with_minus_infinity(target):
    x = -1 - torch.rand(1, 2, 9, 11)
    fast = cocolab.compile(nn.MaxPool2d(3, 2, 1), x, target=target)
    assert torch.equal(fast(x), functional.max_pool2d(x, 3, 2, 1))


def test_a_layer_of_zeros_gives_its_bias(target):
    layer = nn.Conv2d(3, 5, 3, padding=1)
    layer.weight.data.zero_()
    x = torch.randn(1, 3, 6, 6)
    for storage in ("auto", "fkw", "block", "csr"):
        assert torch.equal(cocolab.compile(layer, x, storage=storage, target=target)(x), layer(x))


def test_every_pattern_of_four_taps_at_once():
    layer = with_patterns(nn.Conv2d(40, 40, 3, padding=1), count=126, keep=1)
    x = torch.randn(1, 40, 6, 6)
    fast = cocolab.compile(layer, x, storage="fkw")
    assert len(fast.layers[0].patterns) == 126
    assert_matches(fast(x), layer(x))
