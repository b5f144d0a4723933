"""int8 layer by layer: those that `float32=` spares, and the damage that rounding each does."""

import pytest
import torch
from torch import nn

import cocolab
from cocolab.errors import InputError
from tests.compiler.int8.test_int8_networks import error, in_int8, precisions, pruned_network
from tests.compiler.int8.test_int8_rounding import REWRITTEN
from tests.support import Lambda, with_statistics


def test_spared_layers_stay_in_float32_in_the_file_and_at_any_batch(tmp_path):
    model, data = nn.Sequential(pruned_network(8), nn.ReLU()), torch.randn(8, 3, 8, 8)
    fast = in_int8(model, data, float32=["0.0", "*.1?"], threads=1)
    fast.save(tmp_path / "net.coco")
    wanted = ["float32", "int8", "int8", "int8", "int8", "float32"]
    for network in fast, fast.with_threads(2), cocolab.load(tmp_path / "net.coco"):
        assert precisions(network) == wanted
        assert error(network(data[:3]), model(data[:3])) < 0.03
        weights = network.stages["round_weights"].constants.values()
        is_kept = [any(map(model[0][n].weight.equal, weights)) for n in (0, 2, 13)]
        assert is_kept == [True, False, True]


@pytest.mark.parametrize("name", ["separable", "signal", "product", "shared", "transposed"])
def test_sparing_each_int8_row_of_explain_gives_float32s_answer(name):
    model, data = with_statistics(REWRITTEN[name]()), torch.randn(4, 16, 6, 6)
    names = list(in_int8(model, data).explain().query("precision == 'int8'")["name"])
    assert error(in_int8(model, data, float32=names)(data[:1]), model(data[:1])) < 1e-5


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"float32": ["0.O"]}, "'0.O', which fits no layer with weights. Did you mean '0.0'"),
        ({"float32": "1"}, "'1', which fits no layer with weights"),
        ({"float32": [0]}, "a list of layers' names"),
        ({"float32": ["0"], "precision": "float32", "data": None}, "Add precision='int8'"),
    ],
)
def test_a_wrong_name_is_refused(options, complaint):
    model, data = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.ReLU()), torch.randn(8, 4)
    with pytest.raises(InputError, match=complaint):
        cocolab.compile(model, data[:1], **{"precision": "int8", "data": data} | options)


def measured_damage(fast, model, data):
    pairs = ((fast(x), model(x).detach()) for x in data.split(1))
    return sum(error(*pair) ** 2 / 2 for pair in pairs) / len(data)


def with_a_peaked_input():
    """One pixel, which `b` reads and nothing else does, stretches its range."""

    def forward(m, x):
        x = m.a(x).relu()
        x = m.b(x + peak)[:, :, 1:].relu()
        return torch.max_pool2d((m.c(x) + x).relu(), 2).flatten(1) @ m.w

    peak = torch.zeros(8, 8)
    peak[0, 0] = 20
    layers = {name: nn.Conv2d(16, 16, 1) for name in "abc"}
    return Lambda(forward, **layers, w=nn.Parameter(torch.randn(192, 32)))


def test_the_damages_add_up_and_show_the_layer_to_spare():
    model, data = with_a_peaked_input(), torch.randn(96, 16, 8, 8)
    fast, spared = in_int8(model, data[:64]), in_int8(model, data[:64], float32=["b"])
    damages, rest = (each.rounding_damages(data[64:]) for each in (fast, spared))
    assert len(damages) == 4 and rest.keys() == damages.keys() - {"b"}
    assert damages["b"] > 4 * sum(rest.values())
    for network, own in (fast, damages), (spared, rest):
        measured = measured_damage(network, model, data[64:])
        assert sum(own.values()) == pytest.approx(measured, rel=0.3)


def test_there_are_no_damages_without_a_gradient_or_without_int8():
    model, data = Lambda(lambda m, x: m.f(x).argmax(1), f=nn.Linear(8, 8)), torch.randn(8, 8)
    assert in_int8(model, data).rounding_damages(data) == {}
    assert cocolab.compile(model.f, data[:1]).rounding_damages(data) == {}
