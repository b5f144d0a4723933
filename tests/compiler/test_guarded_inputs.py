"""Inputs that Winograd's method or int8 cannot carry get torch's answer, and no others do."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.graph import Graph
from cocolab.measure.agreement import relative_error
from tests.support import Lambda, assert_matches, kernels_of

FILLS = [1e20, -3.4e38, math.nan, math.inf, 9.97e36, 1e7, -99999]


def winograd_layer():
    torch.manual_seed(0)
    layer, x = nn.Conv2d(32, 32, 3, padding=1).eval(), torch.randn(1, 32, 64, 64)
    fast = cocolab.compile(layer, x, threads=2)
    assert kernels_of(fast) == {"winograd"}
    return layer, x, fast


def marked(x, value, where=(0, 3, 21, 21)):
    x = x.clone()
    x[where] = value
    return x


def assert_each_matches(found, wanted):
    """Every output by its own size, so that a huge one excuses no other."""
    torch.testing.assert_close(found, wanted.detach(), rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.fixture(scope="module")
def dense():
    return winograd_layer()


@pytest.fixture
def no_torch(monkeypatch):
    """Call it to forbid the way through torch from then on."""
    return lambda: monkeypatch.setattr(Graph, "__call__", lambda *_: pytest.fail("torch ran it"))


@pytest.mark.parametrize("value", FILLS)
def test_one_input_leaves_outputs_beyond_its_reach_untouched(dense, value):
    layer, x, fast = dense
    assert_each_matches(fast(marked(x, value)), layer(marked(x, value)))
    assert_matches(fast(x), layer(x))


def test_a_fill_value_is_known_at_any_scale_and_over_most_of_a_picture(dense):
    layer, x, fast = dense
    sea = marked(1e-4 * x, -999, np.s_[..., :50])
    assert_each_matches(fast(sea)[..., 51:], layer(sea)[..., 51:])
    strided = marked(x, 1e20).transpose(2, 3)
    assert_each_matches(fast(strided), layer(strided))


def test_ordinary_data_of_any_scale_keeps_its_kernels(dense, no_torch):
    layer, x, fast = dense
    no_torch()
    pressure = marked(x, 101_325 + x[:, 0], np.s_[:, 0])
    for given in (0 * x, 1e-9 * x, 1e6 * x, 255.0 * (x > 2), (-9 * x * x).exp(), pressure):
        assert_matches(fast(given), layer(given))


def test_after_loading_in_batches_and_from_threads(dense, tmp_path):
    layer, x, fast = dense
    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco", threads=2)
    batches = [torch.cat([x, marked(x, value), -x]) for value in (1e20, 1, math.nan, 0)]
    with ThreadPoolExecutor(4) as pool:
        for found, batch in zip(pool.map(loaded, batches), batches, strict=True):
            assert_each_matches(found, layer(batch))
    assert isinstance(loaded(batches[0].numpy()), np.ndarray)


def test_a_value_that_torch_computes_is_checked_too(dense):
    layer, x, _ = dense
    model = Lambda(lambda m, x: m.layer(torch.special.logit(x)), layer=layer)
    shares = x.sigmoid()
    fast = cocolab.compile(model, shares, threads=2)
    assert kernels_of(fast) == {"torch", "winograd"}
    assert_each_matches(fast(marked(shares, 1)), model(marked(shares, 1)))


def test_int8_of_a_trained_network_on_nan_and_on_a_fill_value(tmp_path, no_torch):
    model = cocolab.load_model("fashion-vgg")
    data = cocolab.load_dataset("fashion-mnist-sample")
    pictures = torch.stack([data[n][0] for n in range(40)])
    fast = cocolab.compile(model, pictures[:1], precision="int8", data=pictures[:16])
    assert "int8" in set(fast.explain()["precision"])
    assert fast(torch.full_like(pictures[:1], math.nan)).isnan().all()
    filled = marked(pictures[:1], -9999, (0, 0, 9, 9))
    assert_matches(fast(filled), model(filled))

    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    assert loaded(marked(pictures[:2], math.nan, 1)).isnan().all(dim=1).tolist() == [False, True]
    wanted = model(filled).detach()  # the file's weights are rounded
    torch.testing.assert_close(loaded(filled), wanted, rtol=0, atol=0.05 * wanted.abs().max())

    no_torch()
    agreed = [fast(x).argmax() == model(x).argmax() for x in pictures[16:].split(1)]
    assert sum(agreed) >= len(agreed) - 1


def test_int8_holds_each_channel_to_its_own_range_though_torch_reads_it_first():
    torch.manual_seed(0)
    units = torch.tensor([50_000.0] + [1.0] * 15).view(16, 1, 1)
    parts = {"units": units, "layer": nn.Conv2d(16, 32, 1)}
    model = Lambda(lambda m, x: m.layer(torch.asinh(x / m.units)), **parts)
    data = torch.rand(8, 16, 8, 8) * units
    fast = cocolab.compile(model, data[:1], precision="int8", data=data)
    assert "int8" in set(fast.explain()["precision"])
    filled = marked(data[:1], -9999, (0, 5, 2, 2))
    assert_matches(fast(filled), model(filled))
    assert 1e-4 < (fast(data[:1]) - model(data[:1])).abs().max() < 0.05


def test_an_int8_file_without_the_ranges_of_its_inputs():
    path = Path(__file__).parents[1] / "formats" / "version-2.coco"
    loaded, exact = cocolab.load(path), cocolab.load(path, precision="float32")
    x = torch.randn(loaded._example[0].shape, generator=torch.Generator().manual_seed(0))
    assert 1e-4 < relative_error(loaded(x), exact(x)) < 0.5
    filled = marked(x, -9999, (0, 0, 1, 1))
    assert_matches(loaded(filled), exact(filled))


@pytest.mark.parametrize(
    ("function", "value"), [(torch.log, 0), (torch.reciprocal, 0), (torch.sqrt, -1)]
)
def test_nan_or_infinity_that_a_loop_makes_stays_within_its_reach(dense, function, value, no_torch):
    model = Lambda(lambda m, x: m.layer(function(x)), layer=dense[0])
    fast = cocolab.compile(model, x := dense[1].abs() + 1)
    assert kernels_of(fast) == {"loop", "winograd"}
    assert_each_matches(fast(marked(x, value)), model(marked(x, value)))
    no_torch()
    assert_matches(fast(x), model(x))
