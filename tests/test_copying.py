"""A copy runs its own layers, however the network holds them."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cocolab
from cocolab.support.copying import true_copy
from tests.support import assert_matches


def over_a_list(net):
    layers = [net.a, net.b]
    return [lambda x: layers[1](layers[0](x))]


def over_an_object(net):
    held = SimpleNamespace(a=net.a, b=net.b, lock=threading.Lock())
    return [lambda x: held.b(held.a(x))]


def over_a_function(net):
    def inner(x, *, last=net.b.forward):
        return last(net.a(x))

    return [partial(lambda step, x: step(x), inner)]


def over_a_view(net):
    weight = net.b.weight.detach()
    return [net.a, lambda x: nn.functional.conv2d(x, weight, net.b.bias)]


STEPS = {
    "lambdas": lambda net: [lambda x: net.a(x), lambda x: net.b(x)],
    "a list": over_a_list,
    "defaults": lambda net: [lambda x, layer=layer: layer(x) for layer in (net.a, net.b)],
    "an object": over_an_object,
    "a function": over_a_function,
    "a view": over_a_view,
}


class Stepped(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3)
        self.steps = STEPS[steps](self)
        self.eval()

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("with_example", [False, True])
def test_a_pruned_copy_runs_its_own_layers(steps, with_example):
    model, x = Stepped(steps), torch.randn(2, 4, 8, 8)
    dense = model(x)
    pruned = cocolab.prune(
        model, cocolab.Recipe(connectivity=4), example=x if with_example else None
    )
    assert cocolab.sparsity(pruned) > 0.7
    assert_matches(pruned(x), pruned.b(pruned.a(x)))
    assert torch.equal(model(x), dense)


@pytest.mark.parametrize("method", ["calibrate", "admm"])
def test_the_methods_own_copies_are_true_too(method):
    model, x = Stepped("lambdas"), torch.randn(32, 4, 8, 8)

    plain = nn.Sequential(model.a, model.b).eval()
    found, wanted = (
        cocolab.prune(m, cocolab.Recipe(), data=x, method=method) for m in (model, plain)
    )
    assert_matches(found(x), wanted(x))


def test_compiled_code_does_not_follow_later_changes():
    model, x = Stepped("defaults"), torch.randn(1, 4, 8, 8)
    larger = torch.randn(1, 4, 9, 11)
    fast, wanted = cocolab.compile(model, x), model(larger)
    model.b.weight.data.zero_()
    assert_matches(fast(larger), wanted)


def test_a_function_that_holds_no_layer_stays_and_a_hook_fills_the_callers_list():
    model, seen = nn.Sequential(nn.Linear(2, 2)), [torch.ones(1)]
    model.activation = nn.functional.relu
    model[0].register_forward_hook(lambda *unused: seen.append(model[0]))
    twin = true_copy(model)
    twin(torch.ones(2))
    assert twin.activation is nn.functional.relu
    assert seen[1] is twin[0]


class Remembering(nn.Module):
    """Keeps what it last computed, as networks do for Grad-CAM or for distillation."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)
        self.every, self.notes = [], SimpleNamespace(last=SimpleNamespace())

    def forward(self, x):
        self.features = [self.a(x).relu()]
        self.every.append({"features": self.features[0]})
        self.notes.last.mean = self.features[0].mean()
        return self.b(self.features[0])


def test_a_network_that_keeps_its_features_is_pruned_and_compiled_after_a_call_with_gradients():
    model, x = Remembering().eval(), torch.randn(4, 3, 8, 8)
    model(x)
    pruned = cocolab.prune(model, cocolab.Recipe(connectivity=2), data=x)
    wanted = pruned(x)
    assert cocolab.sparsity(pruned) > 0.3
    torch.testing.assert_close(cocolab.compile(pruned, x[:1])(x), wanted)
    assert len(model.every) == 1 and model.features[0].grad_fn is not None
