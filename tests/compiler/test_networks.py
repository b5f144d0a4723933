"""Whole networks: those that need no torch, and those that do."""

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F

import cocolab
from tests.support import Lambda, assert_matches, small_network, with_statistics


@pytest.mark.filterwarnings("ignore::cocolab.errors.CocolabWarning")
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_run_with_no_torch(name):
    dense, x = with_statistics(cocolab.load_model(name)), torch.randn(1, 3, 224, 224)
    model = cocolab.prune(dense, cocolab.Recipe(connectivity=3.6, pointwise=3))
    fast = cocolab.compile(model, x)
    layers = fast.explain()
    assert_matches(fast(x), model(x))
    assert set(layers["op"]) == {"conv2d", "max_pool2d", "adaptive_avg_pool2d", "reshape", "linear"}
    assert set(layers["kernel"]) == {"winograd", "dense", "fkw", "block", "pool", "view"}
    assert layers["flops"].sum() == cocolab.flops(model, x)
    assert "untrained" in repr(fast)


def test_vgg16_runs_with_no_torch(pruned_vgg):
    x = torch.randn(1, 3, 224, 224)
    fast = cocolab.compile(pruned_vgg, x)
    assert_matches(fast(x), pruned_vgg(x))
    assert list(fast.explain()["kernel"]) == ["fkw"] * 13


def test_a_layer_prints_as_yaml():
    layer = cocolab.compile(small_network(), torch.zeros(1, 3, 8, 8)).layers[1]
    shown = yaml.safe_load(str(layer))
    assert (shown["name"], shown["storage"], shown["weight"]) == ("3", "fkw", [16, 12, 3, 3])
    assert shown["schedule"]["rows"] == layer.schedule.rows


@pytest.mark.parametrize(
    ("flags", "operators"),
    [
        ({}, "conv2d conv2d"),
        ({"fuse": False}, "conv2d clamp conv2d clamp max_pool2d"),
        ({"simplify": False}, "conv2d batch_norm clamp conv2d"),
        ({"fast_math": False}, "conv2d batch_norm clamp conv2d"),
    ],
)
def test_a_flag_turns_its_optimisation_off(flags, operators):
    fast = cocolab.compile(small_network()[:6].eval(), torch.zeros(1, 3, 8, 8), **flags)
    assert list(fast.explain()["op"]) == operators.split()


def writes_through_a_view(m, x):
    y = m.conv(x)
    y[:, 0].add_(1)
    return m.norm(y)


def writes_what_another_name_holds(m, x):
    y = m.conv(x)
    flat = y.flatten(1)
    y.relu_()
    return flat + y.flatten(1)


def writes_after_dropout(m, x):
    y = m.conv(x)
    F.dropout(y, training=False).relu_()
    return y


def uses_no_grad(m, x):
    with torch.no_grad():
        return m.conv(x).tanh()


FORWARDS = {
    "activations": lambda m, x: F.gelu(m.conv(F.silu(m.conv(x)))).softmax(1),
    "view": writes_through_a_view,
    "alias": writes_what_another_name_holds,
    "dropout": writes_after_dropout,
    "no_grad": uses_no_grad,
    "writes its input": lambda m, x: m.conv(x.relu_()),
    "groups": lambda m, x: F.conv2d(x, m.conv.weight[:, :2], groups=2),
    "reflection": lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), mode="reflect")),
    "transposed": lambda m, x: F.conv_transpose2d(x, m.conv.weight, stride=2),
    "computed weight": lambda m, x: F.conv2d(x, m.conv.weight * x.mean()),
    "unbatched": lambda m, x: m.conv(x[0]),
    "broadcast": lambda m, x: m.conv(x) + x.mean((2, 3), keepdim=True),
    "alpha": lambda m, x: torch.add(m.conv(x), x, alpha=2),
    "divisor": lambda m, x: F.avg_pool2d(x, 2, divisor_override=3),
    "window from shape": lambda m, x: F.avg_pool2d(m.conv(x), x.size(3)).view(x.size(0), -1),
    "read twice": lambda m, x: (y := m.conv(x)).relu() + m.norm(y) + y + y,
    "adds itself": lambda m, x: (y := m.conv(x)) + y,
    "late residual": lambda m, x: (m.conv(x) + m.conv(m.conv(x))).relu(),
    "constant residual": lambda m, x: m.conv(x[:1]) + torch.ones(1, 4, 6, 6),
    "split and join": lambda m, x: m.conv(torch.cat(m.conv(x).chunk(2, 1)[::-1], 1)),
    "batch statistics": lambda m, x: F.batch_norm(m.conv(x), None, None, training=True),
    "mixes samples": lambda m, x: m.conv(x - x.mean(0)) + x.flip(0),
    "folds the batch": lambda m, x: m.conv(x.reshape(1, 4, -1, 6)).reshape(x.shape),
    "shape from values": lambda m, x: (y := m.conv(x))[x > 0].relu() + y.sum(),
    "doubles": lambda m, x: m.conv(x).double().relu().cumsum(1),
    "upsample": lambda m, x: m.conv(F.interpolate(x, scale_factor=2, mode="bilinear")),
    "empty clamp": lambda m, x: m.conv(x).clamp(0.5, 0.1),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_any_operator_gives_torchs_answer_also_from_a_file(name, tmp_path):
    parts = {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    model, example = with_statistics(Lambda(FORWARDS[name], **parts)), torch.randn(2, 4, 6, 6)
    fast = cocolab.compile(model, example)
    fast.save(tmp_path / "net.coco")
    for network in (fast, cocolab.load(tmp_path / "net.coco")):
        for x in (example, torch.randn(3, 4, 6, 6)):
            given = x.clone()
            assert_matches(network(given), model(x.clone()))
            assert torch.equal(given, x)


def test_recurrent_and_attention_layers_need_no_torch(tmp_path):
    model = Lambda(
        lambda m, tokens: m.encoder(m.lstm(m.embed(tokens))[0]),
        embed=nn.Embedding(9, 8),
        lstm=nn.LSTM(8, 8, batch_first=True),
        encoder=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    )
    tokens = torch.randint(9, (2, 5))
    fast = cocolab.compile(model, tokens)
    assert_matches(fast(tokens), model(tokens))
    assert "torch" not in set(fast.explain()["kernel"])
    fast.save(tmp_path / "net.coco")
    assert_matches(cocolab.load(tmp_path / "net.coco")(tokens), model(tokens))
    with pytest.raises(cocolab.Error, match="embed"):
        fast(tokens + 9)


def test_random_numbers_are_not_folded():
    fast = cocolab.compile(Lambda(lambda m, x: x + torch.rand(50)), torch.zeros(50))
    assert not torch.equal(fast(torch.zeros(50)), fast(torch.zeros(50)))
