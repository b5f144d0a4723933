"""A compiled network can be called inside a module that torch compiles."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import cocolab
from tests.support import Lambda, assert_all_match, assert_matches


@dataclass
class Result:
    sum: torch.Tensor
    rest: dict


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, shift):
        return Result(self.layer(x) + shift, {"a": [x.relu(), None], "batch": x.shape[0]})


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        result = self.inner(x.sin().T, shift=x[:3].T)
        return result.sum.cos() * result.rest["batch"], result.rest["a"][0]


def test_in_one_graph_for_each_shape_and_each_network(plans):
    example = torch.randn(2, 4), torch.randn(2, 3)
    first, second = Pair().eval(), Pair().eval()
    compiled = cocolab.compile(first, example), copy.deepcopy(cocolab.compile(second, example))
    for inner, fast, batch in [
        (first, compiled[0], 2),
        (first, compiled[0], 5),
        (second, compiled[1], 5),
    ]:
        plans.clear()
        x = torch.randn(4, batch)
        found = torch.compile(Outer(fast), backend="aot_eager", fullgraph=True)(x)
        assert_all_match(found, Outer(inner)(x))
        assert plans


def test_arrays_and_shapes_that_depend_on_the_data_break_the_graph():
    layer, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    fast, picking = cocolab.compile(layer, x), cocolab.compile(Lambda(lambda _, x: x[x > 0]), x)

    def both(x):
        return torch.from_numpy(fast(x.numpy())) + 1, picking(x) + 1

    assert_all_match(torch.compile(both, backend="aot_eager")(x), (layer(x) + 1, x[x > 0] + 1))


def test_a_head_is_trained_on_a_compiled_body_and_then_compiled_too(backend):
    body, head, x = nn.Linear(4, 3).eval(), nn.Linear(3, 2), torch.randn(2, 4)
    fast = cocolab.compile(body, x)
    (wanted,) = torch.autograd.grad(head(body(x)).sum(), head.weight)
    torch.compile(lambda x: head(fast(x)), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert_matches(head.weight.grad, wanted)
    with torch.no_grad():
        assert_matches(torch.compile(lambda x: head(fast(x)), backend=backend)(x), head(body(x)))


def test_a_size_that_needs_another_trace():
    layer, x = nn.Conv2d(2, 3, 1).eval(), torch.randn(1, 2, 5, 5)
    fast = cocolab.compile(layer, x[..., :3])
    with pytest.raises(Exception, match="Call it once"):
        torch.compile(lambda x: fast(x + 1), backend="eager", fullgraph=True)(x)
    assert_matches(torch.compile(lambda x: fast(x + 1), backend="eager")(x), layer(x + 1))
    assert_matches(torch.compile(lambda x: fast(-x), backend="eager", fullgraph=True)(x), layer(-x))


def test_a_wrong_input_gets_the_usual_error():
    fast = cocolab.compile(nn.Linear(4, 3).eval(), torch.randn(2, 4))
    with pytest.raises(cocolab.Error, match="convert the input's type"):
        torch.compile(lambda x: fast(x + 1), backend="aot_eager")(torch.ones(2, 4).double())
