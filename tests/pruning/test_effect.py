"""Zeros that would not reach the arithmetic are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from tests.support import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")
RECIPE, X = cocolab.Recipe(connectivity=2), torch.ones(2, 4, 8, 8)


def standardised(weight):
    return (weight - weight.mean((1, 2, 3), keepdim=True)) / weight.std((1, 2, 3), keepdim=True)


def cached(layer, x):
    if "cache" not in vars(layer):
        layer.cache = layer.weight.detach().clone()
    return layer.cache


def network(weight_of):
    class Own(nn.Conv2d):
        def forward(self, x):
            return functional.conv2d(x, weight_of(self, x), self.bias)

    return nn.Sequential(nn.Conv2d(4, 8, 3), Own(8, 8, 3)).eval()


SPOILT = {
    "standardised": lambda layer, x: standardised(layer.weight),
    "standardised and cast": lambda layer, x: standardised(layer.weight).to(x),
    "with an adapter added": lambda layer, x: layer.weight + 0.01,
    "cached": cached,
}


@pytest.mark.parametrize("name", SPOILT)
@pytest.mark.parametrize(
    "given", [{}, {"example": X}, {"data": X}], ids=["nothing", "example", "data"]
)
def test_a_layer_that_computes_with_other_values_is_refused(name, given):
    with pytest.raises(cocolab.Error, match="Zeros in '1' would save nothing"):
        cocolab.prune(network(SPOILT[name]), RECIPE, **given)


def test_it_is_refused_in_a_network_whose_input_cannot_be_guessed():
    model = Lambda(lambda m, x, y: m.body(x + y), body=network(SPOILT["standardised"]))
    with pytest.raises(cocolab.Error, match=r"'body\.1' would save nothing"):
        cocolab.prune(model, cocolab.Recipe())


def test_such_a_layer_may_be_left_dense():
    model = network(SPOILT["standardised"])
    pruned = cocolab.prune(model, cocolab.Recipe(layers={"1": None}), example=X)
    assert pruned[0].weight.count_nonzero() == 8 * 4 * 4
    assert torch.equal(pruned[1].weight, model[1].weight)


def test_a_scaled_weight_keeps_its_zeros_and_saves_flops():
    model = network(lambda layer, x: (0.5 * layer.weight).type_as(x))
    pruned = cocolab.prune(model, RECIPE, example=X)
    assert cocolab.flops(pruned, X) < 0.4 * cocolab.flops(model, X)


@pytest.mark.parametrize("example", [None, X], ids=["no example", "example"])
def test_a_network_that_calls_its_layer_through_a_global_is_refused(example):
    scope = {"conv": nn.Conv2d(4, 4, 3)}
    model = Lambda(eval("lambda m, x: conv(x)", scope), conv=scope["conv"])
    with pytest.raises(cocolab.Error, match=r"still reads the original's 'conv\.weight'"):
        cocolab.prune(model, RECIPE, example=example)


def test_the_check_is_not_compiled_with_a_network_that_torch_compiles():
    def backend(graph, inputs):
        compiled.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = []
    model = torch.compile(network(lambda layer, x: layer.weight), backend=backend)
    pruned = cocolab.prune(model, RECIPE, example=X)
    assert cocolab.sparsity(pruned) > 0.5
    assert "count_nonzero" not in compiled
