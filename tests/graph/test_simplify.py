"""`simplify`, the graph that it gives, and users' own rules."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.rewriting.engine import Engine
from figures.simplifiers import wasteful_chain
from tests.support import Lambda, assert_matches, small_network, with_statistics


def simplified(function, *shapes, **options):
    """The graph of a function, once it has given the function's answer."""
    inputs = tuple(torch.randn(shape) for shape in shapes)
    graph = cocolab.simplify(Lambda(lambda _, *xs: function(*xs)), inputs, **options)
    torch.testing.assert_close(graph(*inputs), function(*inputs), rtol=1e-3, atol=2e-3)
    return graph


def operators(graph):
    return [node.op for node in graph.nodes]


def test_a_matrix_chain_goes_from_200_000_multiply_adds_to_20_000():
    chain = (lambda a, b, c: a @ (b @ c), (10, 100), (100, 10), (10, 100))
    assert simplified(*chain).flops == 2 * 200_000
    assert simplified(*chain, fast_math=True).flops == 2 * 20_000


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_a_batched_chain_is_cheaper(seed):
    random = np.random.default_rng(seed)
    sides, batches = random.integers(1, 12, 6).tolist(), random.choice([1, 1, 7], 5).tolist()
    shapes = [(n, *pair) for n, pair in zip(batches, itertools.pairwise(sides), strict=True)]

    def costs(first, last):
        for cut in range(first + 1, last):
            own = max(batches[first:last]) * sides[first] * sides[cut] * sides[last]
            yield from (own + a + b for a in costs(first, cut) for b in costs(cut, last))
        yield from [0] * (last == first + 1)

    graph = simplified(lambda *xs: functools.reduce(torch.matmul, xs), *shapes, fast_math=True)
    assert graph.flops == 2 * min(costs(0, 5))


def test_a_chain_that_ends_in_a_vector_runs_from_that_end():
    graph = simplified(lambda a, b, v: a @ b @ v, (20, 20), (20, 20), (20,), fast_math=True)
    assert graph.flops == 2 * 2 * 400


def test_transposes_cancel_across_arithmetic_that_forks():
    def channels_last(x):
        y = x.permute(0, 2, 3, 1) + torch.arange(3.0)
        return (y * y.sigmoid()).permute(0, 3, 1, 2)

    assert operators(simplified(channels_last, (2, 3, 4, 5))) == ["add", "sigmoid", "mul"]


@pytest.mark.parametrize("fast_math", [False, True])
def test_no_transpose_is_left_around_a_product(fast_math):
    graph = simplified(lambda a, b: ((a.T @ b).T / 5).T, (4, 3), (4, 5), fast_math=fast_math)
    assert "transpose" not in operators(graph)


def test_a_slice_goes_ahead_of_the_broadcast_and_the_work_that_it_drops():
    graph = simplified(lambda x, y: (x.expand(500, 8).exp() * y)[3:5], (8,), (500, 8))
    assert max(graph.types[node.name].size for node in graph.nodes) == 16


def test_a_small_constant_is_not_blown_up():
    graph = simplified(lambda x: x + torch.full((1,), 2.0).expand(300, 300).sqrt(), (300, 300))
    assert operators(graph) == ["add"]
    assert sum(tensor.numel() for tensor in graph.constants.values()) == 1


def test_integers_are_not_taken_for_reals():
    network = Lambda(lambda _, n: (n // 2 * 2, n / 4, n * 1.0, n**2 + 0))
    n = torch.tensor([-3, 5, 2**40 + 1])
    found = cocolab.simplify(network, n, fast_math=True)(n)
    torch.testing.assert_close(found, network(n), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, groups=2),
        nn.Conv3d(4, 6, 1, bias=False),
        nn.ConvTranspose2d(4, 6, 3, 2, groups=2),
    ],
)
def test_batch_norm_folds_into_every_kind_of_convolution(layer):
    rank = layer.weight.ndim - 2
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[rank - 1](6)
    network, x = with_statistics(nn.Sequential(layer, norm)), torch.randn(2, 4, *[5] * rank)
    graph = cocolab.simplify(network, x, fast_math=True)
    assert len(graph.nodes) == 1
    assert_matches(graph(x), network(x))


def test_folding_into_one_use_of_a_shared_weight_leaves_the_other():
    network = Lambda(lambda m, x: (m.layer(x) * 3, m.layer(x.relu())), layer=nn.Linear(4, 4))
    x, before = torch.randn(2, 4), network.layer.weight.clone()
    torch.testing.assert_close(cocolab.simplify(network, x, fast_math=True)(x), network(x))
    assert torch.equal(network.layer.weight, before)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_graph_is_called_like_a_compiled_network(batch):
    network = small_network()
    graph = cocolab.simplify(network, torch.randn(batch, 3, 8, 8), fast_math=True)
    assert isinstance(graph, cocolab.Graph)
    assert graph.flops == cocolab.flops(network, torch.ones(batch, 3, 8, 8))
    for x in (torch.randn(1, 3, 8, 8), torch.randn(5, 3, 8, 8)):
        assert_matches(graph(x), network(x))
        assert_matches(torch.from_numpy(graph(x.numpy())), network(x))
    with pytest.raises(cocolab.Error, match=r"not float32\[1, 4, 8, 8\]"):
        graph(torch.randn(1, 4, 8, 8))


def test_a_result_is_in_fresh_memory():
    x = torch.ones(3)
    cocolab.simplify(Lambda(lambda _, x: x * 1), x)(x).zero_()
    assert x.tolist() == [1, 1, 1]


def test_a_branch_on_the_batch_is_never_taken_wrongly():
    network = Lambda(lambda _, x: x + 1 if x.shape[0] == 1 else x - 1)
    for traced_at, other in ((1, 2), (2, 1)):
        graph = cocolab.simplify(network, torch.ones(traced_at, 3))
        assert torch.equal(graph(torch.ones(traced_at, 3)), network(torch.ones(traced_at, 3)))
        with pytest.raises(cocolab.Error, match=r"must be (at least 2|1)"):
            graph(torch.ones(other, 3))


def test_one_sample_is_refused_where_a_squeeze_would_treat_it_otherwise():
    network = Lambda(lambda _, x: x.squeeze().softmax(0))
    graph, x = cocolab.simplify(network, torch.randn(4, 1, 3)), torch.randn(2, 1, 3)
    assert torch.equal(graph(x), network(x))
    with pytest.raises(cocolab.Error, match="must be at least 2"):
        graph(x[:1])


def test_channels_last_takes_any_batch():
    network = Lambda(lambda m, x: m.layer(x.permute(0, 3, 1, 2)), layer=nn.Conv2d(3, 4, 3))
    graph = cocolab.simplify(network, torch.randn(2, 5, 5, 3))
    for x in (torch.randn(1, 5, 5, 3), torch.randn(3, 5, 5, 3)):
        assert_matches(graph(x), network(x))
    with pytest.raises(cocolab.Error, match="must be 3"):
        cocolab.simplify(network, torch.randn(3, 5, 5, 3), shapes={"batch": 3})(x[:2])


def test_shapes_may_depend_on_the_data():
    network, x = Lambda(lambda _, x: x[x > 0] * 2 + 1), torch.randn(2, 6)
    graph = cocolab.simplify(network, torch.randn(3, 6))
    for runner in (graph, cocolab.simplify(graph, x), cocolab.compile(graph, x)):
        assert torch.equal(runner(x), network(x))


def test_unsigned_and_complex_numbers_keep_their_bits():
    for function, x in (
        (lambda _, x: (-x).abs(), torch.tensor([1, 2], dtype=torch.uint8)),
        (lambda _, x: (x * x.flip(0))[:, ::2], torch.randn(8, 37, dtype=torch.complex64)),
    ):
        assert torch.equal(cocolab.simplify(Lambda(function), x)(x), function(None, x))


def test_a_weight_that_every_step_shares_stays_one():
    def steps(m, x):
        for _ in range(12):
            x = ((x @ m.weight) * 0.9).tanh()
        return x

    network = Lambda(steps, weight=nn.Parameter(torch.randn(16, 16)))
    graph = cocolab.simplify(network, torch.ones(2, 16), fast_math=True)
    assert sum(tensor.ndim == 2 for tensor in graph.constants.values()) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.zeros_like(x),
        lambda x: x.multiply(torch.tensor(1)).type_as(x).view_as(x),
        lambda x: x.repeat(1, 1).ravel().view(4, 6),
        lambda x: x.movedim(0, 1).swapaxes(0, 1),
        lambda x: torch.stack([x[:, n] for n in range(6)], 1),
        lambda x: torch.hstack([x[:, :2], x[:, 2:]]) ** torch.tensor(1.0),
    ],
)
def test_other_spellings_of_nothing(function):
    assert not simplified(function, (4, 6), fast_math=True).nodes


@pytest.mark.parametrize(
    ("function", "multiply_adds"),
    [
        (lambda a, b, c: torch.einsum("ij,jk->ik", a, torch.linalg.matmul(b, c)), 20_000),
        (lambda a, b, c: torch.addmm(c, a, b @ c), 20_000),
        (lambda a, b, c: a @ b + 1 + a @ b.relu(), 10_000),
        (lambda a, b, c: a[:1].expand(50, 100) @ b, 1000),
        (lambda a, b, c: torch.linalg.multi_dot([a, b, c]), 20_000),
        (lambda a, b, c: torch.tensordot(a, b, 1), 10_000),
    ],
)
def test_other_spellings_of_products(function, multiply_adds):
    graph = simplified(function, (10, 100), (100, 10), (10, 100), fast_math=True)
    assert graph.flops == 2 * multiply_adds


def test_a_users_rule_does_not_take_a_size_for_a_number():
    by_size = cocolab.Rule("mean", lambda x: x.sum(-1) / x.shape[-1], lambda x: x.mean(-1))
    simplified(lambda x: x.sum(-1) / 9, (3, 6), fast_math=True, rules=[by_size])
    by_length = cocolab.Rule("sum", lambda x: x.mean(0), lambda x: x.sum(0) / len(x))
    graph = simplified(lambda x: x.mean(0), (3, 6), fast_math=True, rules=[by_length])
    assert graph(torch.ones(7, 6)).tolist() == [1] * 6


def test_rewrites_say_what_fired_and_a_rule_can_be_left_out():
    graph = simplified(lambda x: (x * 1) / 4, (3,))
    assert [(each.rule, each.exact) for each in graph.rewrites] == [
        ("multiply_by_one", True),
        ("divide_by_power_of_two", True),
    ]
    assert str(graph.rewrites[1]).endswith("inputs_0 / 4 → inputs_0 * 0.25")
    assert operators(simplified(lambda x: x * 1, (3,), without=["multiply_by_one"])) == ["mul"]


def test_work_grows_with_the_graph_and_no_faster(monkeypatch):
    tries, fire = [], Engine._fire
    monkeypatch.setattr(Engine, "_fire", lambda *call: tries.append(1) or fire(*call))
    counts = []
    for nodes in (200, 2000):
        tries.clear()
        graph = cocolab.simplify(read_onnx(wasteful_chain(nodes)), fast_math=True)
        assert len(graph.nodes) == nodes * 3 // 10
        counts.append(len(tries))
    assert counts[1] <= 10.5 * counts[0]


def test_a_users_rule_fires_whatever_the_order_of_a_sum_and_the_shapes():
    rule = cocolab.Rule(
        "hypotenuse", lambda x, y: (x**2 + y * 3).sqrt(), lambda x, y: (y * 3 + x * x).sqrt()
    )
    softplus = cocolab.Rule("softplus", lambda x: (x.exp() + 1).log(), nn.functional.softplus)
    function = lambda x: (1 + x.exp()).log()  # noqa: E731
    graph = simplified(function, (2, 3, 4), fast_math=True, rules=[rule, softplus])
    assert operators(graph) == ["aten.softplus.default"]
    assert_matches(graph(torch.ones(7, 3, 4)), function(torch.ones(7, 3, 4)))
    assert len(simplified(function, (3,), rules=[softplus]).nodes) == 3
    assert (
        len(simplified(lambda x: (2 + x.exp()).log(), (3,), fast_math=True, rules=[softplus]).nodes)
        == 3
    )


def test_a_condition_sees_constants():
    rule = cocolab.Rule(
        "scale first",
        lambda x, c: x.relu() * c,
        lambda x, c: (x * c).relu(),
        condition=lambda x, c: c.tensor is not None and (c.tensor > 0).all(),
        example=lambda x: x.relu() * 2,
    )
    assert cocolab.check_rule(rule) is None
    for scale, order in ((2, ["mul", "clamp"]), (-2, ["clamp", "mul"])):
        graph = simplified(lambda x, c=scale: x.relu() * c, (4,), fast_math=True, rules=[rule])
        assert operators(graph) == order


def test_check_rule_finds_what_is_wrong_with_a_claim():
    found = cocolab.check_rule(cocolab.Rule("r", lambda x: x + 0, lambda x: x, exact=True))
    assert (math.copysign(1, found.before), math.copysign(1, found.after)) == (1, -1)
    assert "turns 0.0 into -0.0" in repr(found)
    for pattern, replacement, exact in (
        (lambda x: x - x, torch.zeros_like, True),
        (lambda x: x / 3, lambda x: x * (1 / 3), True),
        (lambda x: (x + 1e-9).log(), torch.log, False),
        (lambda x: (x * x).sqrt(), lambda x: x, False),
        (nn.functional.relu6, torch.relu, False),
        (lambda x: x * 1e-6, lambda x: x * -1e-6, False),
        (lambda x, y: (x + y).sum(), lambda x, y: x.sum() + y.sum(), False),
        (lambda a, b: a @ b, lambda a, b: b @ a, False),
    ):
        assert cocolab.check_rule(cocolab.Rule("r", pattern, replacement, exact=exact))


@pytest.mark.parametrize(
    "replacement", [lambda x, y: y + x, lambda x, y: (x + y) + (y + x) - (x + y)]
)
def test_a_rule_that_never_settles_is_stopped(replacement):
    rule = cocolab.Rule("restless", lambda x, y: x + y, replacement)
    with pytest.warns(CocolabWarning, match="'restless' fired .* switched off"):
        simplified(torch.add, (3,), (3,), fast_math=True, rules=[rule])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cocolab.simplify(nn.ReLU()), "example"),
        (lambda: cocolab.simplify(torch.relu, torch.ones(1)), "not builtin_function"),
        (lambda: cocolab.simplify("absent.onnx"), "absent.onnx"),
        (lambda: cocolab.simplify(nn.ReLU(), torch.ones(1), fast_math="no"), "True or False"),
        (lambda: cocolab.simplify(nn.ReLU(), torch.ones(1), without="add_zeros"), "'add_zero'"),
        (lambda: cocolab.simplify(nn.ReLU(), torch.ones(1), rules=[torch.relu]), "cocolab.Rule"),
        (lambda: cocolab.Rule("r", lambda x: x + 1, lambda x: x.sum()), "would turn"),
        (lambda: cocolab.Rule("r", lambda x: x, lambda x: x), "must compute"),
        (lambda: cocolab.Rule("r", lambda x: -x, lambda x, y: x), "cannot be used"),
        (lambda: cocolab.check_rule("nothing"), "no rule"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(cocolab.Error, match=message):
        call()


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x.relu().view(-1).relu().view(x.shape).relu(), ["clamp"]),
        (lambda x: x.relu().view(-1).relu(), ["clamp", "reshape"]),
        (lambda x: (x.abs().view(-1).abs() * 3).view(x.shape), ["abs", "mul"]),
    ],
)
def test_a_reshape_hides_nothing_from_the_rules(function, left):
    graph = cocolab.simplify(Lambda(lambda _, x: function(x)), torch.randn(2, 3, 4))
    assert [node.op for node in graph.nodes] == [node.op for node in graph.general.nodes] == left
    x = torch.randn(5, 3, 4)
    assert torch.equal(graph(x), function(x))
