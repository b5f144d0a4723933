"""How int8 rounds: compensation, gains, headroom, and that the kernels find the file's codes."""

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.calibration.compensation import Moments, compensated
from cocolab.compiler.calibration.watching import with_headroom
from cocolab.compiler.passes.quantise.ranges import ranges_by_node
from cocolab.compiler.stages import optimise
from cocolab.graph import TensorType
from cocolab.storage.integers import round_filters, with_gains
from tests.compiler.int8.test_int8_accuracy import bytes_of_weights
from tests.compiler.int8.test_int8_networks import error, in_int8
from tests.support import Lambda, with_statistics

SIZES = torch.logspace(0, 1.5, 16)


def layers_at(fast, x):
    """Each layer's weight after all passes, with its range."""
    ranges = fast._variants.ranges
    graph = optimise(fast._variants.bind((TensorType.of(x),)), fast.flags, ranges)
    known = ranges_by_node(graph, ranges)
    return [(graph.constants[n.inputs[1]], known[n.name]) for n in graph.nodes if n.name in known]


@pytest.mark.parametrize(("groups", "columns", "kept"), [(1, 700, 1), (3, 40, 1), (1, 90, 0.5)])
def test_compensation_beats_the_nearest_codes_on_new_inputs(groups, columns, kept):
    channels = groups * columns
    x = torch.randn(4000, 4) @ torch.randn(4, channels) + 0.2 * torch.randn(4000, channels)
    x, gains = x[..., None, None], 0.5 + torch.rand(channels)
    weight = torch.randn(6, columns, 1, 1) * (torch.rand(6, columns, 1, 1) < kept)
    moments = Moments(weight, groups)
    for part in x[:3500].split(500):
        moments.add(part)
    codes, scales = compensated(weight, gains, moments)
    rescaled = torch.from_numpy(with_gains(weight.numpy(), tuple(gains.tolist())))
    steps = rescaled.abs().amax(dim=1, keepdim=True) / 127

    def off(rounded):
        lost = rounded.view_as(weight) - rescaled
        return torch.conv2d(x[3500:] * gains.view(-1, 1, 1), lost, groups=groups).norm()

    assert off(codes * scales[:, None]) < 0.6 * off((rescaled / steps).round() * steps)
    assert not codes[weight.flatten(1) == 0].any()


def test_a_filter_keeps_its_values_whatever_its_largest_code():
    rng = np.random.default_rng(0)
    codes = np.stack([rng.integers(-top, top + 1, 300) for top in range(1, 128)])
    weight = (codes * rng.uniform(0.1, 9, (127, 1))).astype(np.float32)
    np.testing.assert_allclose(np.multiply(*round_filters(weight, (1,))), weight, rtol=1e-4)
    np.testing.assert_allclose(np.multiply(*round_filters(weight.T, (0,))), weight.T, rtol=1e-4)


def with_dead_channels():
    first, second = nn.Conv2d(16, 32, 1, bias=False), nn.Conv2d(32, 8, 3, padding=1)
    first.weight.data *= (SIZES.repeat(2) * (torch.arange(32) % 3 > 0)).view(-1, 1, 1, 1)
    return nn.Sequential(first, nn.ReLU(), second)


def with_an_unread_channel():
    layer = nn.Conv2d(16, 8, 1)
    layer.weight.data[:, -1] = 0
    return layer


def with_scaled_input(layer):
    layer.weight.data *= torch.rand_like(layer.weight) < 0.5
    factors = (0.5 + torch.rand(16, 1, 1)) if layer.groups > 1 else 1 / SIZES.view(-1, 1, 1)
    return Lambda(lambda m, x: m.layer(x * factors), layer=layer)


def blurred(m, x):
    """The two weights hold the same numbers."""
    return torch.conv2d(torch.conv2d(x, m.down, groups=16), m.across, groups=16)


def separable():
    taps = torch.tensor([0.25, 0.5, 0.25]).repeat(16, 1, 1)
    return Lambda(blurred, down=nn.Parameter(taps[..., None]), across=nn.Parameter(taps[:, None]))


def on_tokens(function, **parts):
    return Lambda(lambda m, x: function(m, x.flatten(2).mT), **parts)


REWRITTEN = {
    "batch norm after": lambda: nn.Sequential(nn.Conv2d(16, 8, 3), nn.BatchNorm2d(8)),
    "scale before": lambda: with_scaled_input(nn.Conv2d(16, 8, 1)),
    "scale before groups": lambda: with_scaled_input(nn.Conv2d(16, 16, 3, groups=2)),
    "depthwise": lambda: nn.Conv2d(16, 32, 3, groups=16),
    "separable": separable,
    "dead channels": with_dead_channels,
    "unread channel": with_an_unread_channel,
    "signal": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(16, 8, 3)),
    "product": lambda: on_tokens(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(16, 16))),
    "shared": lambda: on_tokens(lambda m, x: m.f(m.f(x).relu() * x), f=nn.Linear(16, 16)),
    "transposed": lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_no_rewrite_makes_a_weight_be_rounded_twice(name, tmp_path):
    model, data = with_statistics(REWRITTEN[name]()), torch.randn(16, 16, 6, 6)
    data *= SIZES.view(-1, 1, 1)
    (fast := in_int8(model, data)).save(tmp_path / "net.coco")
    loaded, x = cocolab.load(tmp_path / "net.coco"), data[:2, :, 1:]
    assert torch.equal(loaded(data[:1]), fast(data[:1]))
    assert error(loaded(data[:1]), model(data[:1])) < 0.03
    layers = layers_at(loaded, x)
    assert layers
    for weight, known in layers:
        assert not known.is_too_coarse and (known.gains or name == "transposed")
        rescaled = with_gains(weight.numpy(), known.gains)
        codes, scales = round_filters(rescaled, tuple(range(1, weight.ndim)))
        assert np.abs(rescaled / scales - codes).max() < 0.01


def test_a_tied_table_is_rounded_apart_from_its_layer(tmp_path):
    words, head = nn.Embedding(60, 16), nn.Linear(16, 60, bias=False)
    head.weight = words.weight
    model = Lambda(lambda m, x: m.head((m.words(x) * SIZES**2).relu()), words=words, head=head)
    data = torch.randint(60, (8, 24))
    (fast := in_int8(model, data)).save(tmp_path / "net.coco")
    assert bytes_of_weights(tmp_path / "net.coco") == 2 * 60 * 16
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(data[:1, :9]), fast(data[:1, :9]))
    assert error(fast(data[:1]), model(data[:1])) < 0.02


def test_all_readers_of_a_tensor_share_its_levels_and_a_sum_may_take_them():
    def forward(m, x):
        return m.a(x) + x, m.b(x), m.c(torch.max_pool2d(x, 2))

    layers = {name: nn.Conv2d(16, 16, 1) for name in "abc"}
    for layer in layers.values():
        layer.weight.data[:, 0] = 0  # only the sum reads it
    data = torch.randn(16, 16, 6, 6) * SIZES.view(-1, 1, 1)
    known = [each for _, each in layers_at(in_int8(Lambda(forward, **layers), data), data[:1])]
    assert len(known) == 3 and len({each.levels for each in known}) == 1
    assert all(each.gains and each.serves_residuals for each in known)


def test_a_sum_does_not_take_levels_that_would_spoil_a_channel():
    model, data = Lambda(lambda m, x: m.a(x) + x, a=nn.Conv2d(8, 8, 1)), torch.randn(16, 8, 6, 6)
    data[:, 0] += 1000
    model.a.weight.data[:, 0] = 0
    ((_, known),) = layers_at(in_int8(model, data), data[:1])
    assert not known.is_too_coarse and not known.serves_residuals


def test_a_channel_that_is_mostly_quiet_does_not_keep_a_sum_from_the_levels():
    model, data = Lambda(lambda m, x: m.a(x) + x, a=nn.Conv2d(8, 8, 1)), torch.randn(16, 8, 6, 6)
    data[:, 0, 1:] /= 1000
    ((_, known),) = layers_at(in_int8(model, data), data[:1])
    assert known.serves_residuals


def test_headroom_covers_new_peaks_but_stops_at_a_bound():
    def ends(x):
        return torch.stack(x.aminmax(dim=0))

    seen, new = torch.empty(2, 128, 50, 200).exponential_()
    low, high = with_headroom(torch.stack(list(map(ends, seen))))
    assert (new > high).sum() < 0.5 * (new > seen.amax(dim=(0, 1))).sum()
    assert not low.any()
    assert (with_headroom(torch.stack(list(map(ends, seen.clamp(max=5)))))[1] == 5).all()


@pytest.mark.parametrize(("mean", "is_too_coarse"), [(0, False), (1000, True)])
def test_a_winograd_layer_gets_a_range_and_keeps_its_weight(mean, is_too_coarse):
    dense = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    dense[0].bias.data[:], data = mean, torch.randn(4, 3, 16, 16)
    options = {"scheme": "winograd", "method": "magnitude", "example": data[:1]}
    model = cocolab.prune(dense, cocolab.Recipe(connectivity=2), **options)
    _, (weight, known) = layers_at(in_int8(model, data), data[:1])
    assert torch.equal(weight, model[2].weight) and weight.shape[2] > 3
    assert known.is_too_coarse == is_too_coarse
