"""Fused element-wise loops against torch, in an arena that is full of NaN."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.fusion import LONGEST_CHAIN
from cocolab.compiler.stages import optimise
from cocolab.graph import capture
from cocolab.graph.rewriting.queries import same_bits
from cocolab.kernels.operators.move import Move
from tests.support import Lambda, assert_matches

SPECIAL = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-45, 3e38, 0.5])
EXACT = [
    *(torch.add, torch.sub, torch.mul, torch.div) * 2,
    lambda a, b: -a.abs(),
    lambda a, b: a.reciprocal() * 3,
    lambda a, b: a.floor() - b.ceil(),
    lambda a, b: (a + b).relu(),
    lambda a, b: a.clamp(-0.5, 0.7) / 3,
    lambda a, b: functional.leaky_relu(a, -0.3),
    lambda a, b: torch.where(a > b, a, b * 0.1),
    lambda a, b: torch.where(torch.logical_or(a <= 0.1, torch.logical_not(b != a)), b, a),
    lambda a, b: (a >= b).float() * a,
    lambda a, b: torch.minimum(a, torch.tensor(0.25)),
]
INEXACT = [
    torch.maximum,
    torch.minimum,
    lambda a, b: a.abs().sqrt(),
    lambda a, b: a.sigmoid() * b,
    lambda a, b: a.tanh() + b.erf(),
    lambda a, b: functional.silu(a),
]
SMOOTH = [
    *(torch.add, torch.sub, torch.mul, *INEXACT[:2], *INEXACT[3:]),
    lambda a, b: (a * a + 1).log() - (-b.abs()).exp(),
    lambda a, b: a * (b * b + 0.5).rsqrt(),
    lambda a, b: functional.gelu(a) + functional.gelu(b, approximate="tanh"),
    lambda a, b: functional.hardswish(a) * functional.hardsigmoid(b),
]


def random_network(rng, operators, shape):
    """A DAG on three inputs and a constant, which broadcast to `shape`, with two results."""

    def part_of(shape):
        sides = [rng.choice([1, side]) for side in shape]
        return sides[rng.randrange(len(sides) + 1) :] if rng.random() < 0.3 else sides

    steps = [(rng.choice(operators), rng.randrange(4 + n)) for n in range(rng.randint(6, 14))]
    also = rng.randrange(4, 4 + len(steps))

    def forward(module, *inputs):
        values = [module.constant, *inputs]
        for operator, other in steps:
            values.append(operator(values[-1], values[other]))
        return values[-1], values[also]

    model = Lambda(forward, constant=nn.Buffer(torch.randn(part_of(shape))))
    return model, tuple(torch.randn(each) for each in (part_of(shape), part_of(shape), shape))


def random_shape(rng):
    return [rng.choice([1, 2, 3, 5, 8, 19]) for _ in range(rng.randint(1, 4))]


def kernels(fast):
    return list(fast.explain()["kernel"])


def conversions(fast):
    return sum(isinstance(fast.build.plan.kernels[n], Move) for n in fast.build.plan.steps[:, 0])


def test_without_fast_math_random_graphs_keep_their_bits(target):
    rng, loops = random.Random(target), 0
    for _ in range(6):
        model, inputs = random_network(rng, EXACT * 2 + INEXACT, random_shape(rng))
        flags = {"threads": rng.choice([1, 3]), "vectorize": rng.random() < 0.8, "target": target}
        fast = cocolab.compile(model, inputs, fast_math=False, **flags)
        loops += kernels(fast).count("loop")
        odd = [SPECIAL[torch.randint(len(SPECIAL), x.shape)] for x in inputs]
        for given in (inputs, odd):
            assert all(map(same_bits, fast(*given), model(*given)))
    assert loops >= 5


def test_with_fast_math_random_graphs_are_close(target):
    rng = random.Random(target)
    for _ in range(4):
        model, inputs = random_network(rng, SMOOTH, random_shape(rng))
        fast = cocolab.compile(model, inputs, target=target)
        assert "loop" in kernels(fast)
        for found, wanted in zip(fast(*inputs), model(*inputs), strict=True):
            assert_matches(found, wanted)


def test_threads_share_a_long_run_and_change_no_bit():
    model, x = Lambda(lambda m, x: (x * 2 + 1).tanh() * x), torch.randn(1, 100_003)
    one, three = (cocolab.compile(model, x, threads=threads) for threads in (1, 3))
    assert three.build.plan.steps[0, 2] > 3
    assert torch.equal(one(x), three(x))
    assert_matches(one(x), model(x))


def test_a_fork_that_meets_again_is_one_row_with_a_reference():
    model = Lambda(lambda m, x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))))
    x = torch.randn(1, 50)
    (row,) = cocolab.compile(model, x).explain().itertuples()
    assert (row.kernel, sorted(row.fused.split())) == ("loop", ["add", "erf", "mul", "mul", "mul"])
    assert_matches(optimise(capture(model, x), Flags())(x), model(x))
    assert "loop" not in kernels(cocolab.compile(model, x, fuse=False))


def test_a_path_through_torch_cuts_a_chain_in_two():
    def forward(_, x):
        y = ((x * 2 + 1).tanh() - x).abs()
        return ((y.lgamma().abs() * y + 1).log() - y).exp()

    x = torch.randn(1, 30)
    fast = cocolab.compile(Lambda(forward), x)
    assert kernels(fast) == ["loop", "torch", "loop"]
    assert_matches(fast(x), forward(None, x))


def test_a_long_chain_is_cut_into_several_loops():
    def forward(_, x):
        for _ in range(LONGEST_CHAIN + 6):
            x = (x + 0.1).tanh()
        return x

    x = torch.randn(1, 9)
    fast = cocolab.compile(Lambda(forward), x)
    assert kernels(fast) == ["loop"] * 3
    assert_matches(fast(x), forward(None, x))


def test_a_tiny_number_is_not_lost_and_is_not_in_the_code():
    x = torch.zeros(1, 9)
    small, large = (cocolab.compile(Lambda(lambda m, x, c=c: (x + c).log()), x) for c in (1e-9, 2))
    assert kernels(small) == ["loop"]
    assert small(x)[0, 0].item() == pytest.approx(-20.7233, abs=1e-4)
    assert small.build.plan.kernels == large.build.plan.kernels


@pytest.mark.parametrize("cheap", [torch.relu, torch.neg, lambda x: x + x.flip(1)])
def test_a_lone_operator_between_torch_calls_stays_in_torch(cheap):
    model = Lambda(lambda m, x: cheap(x.lgamma()).digamma())
    assert set(kernels(cocolab.compile(model, torch.ones(1, 9)))) == {"torch"}


def test_the_order_in_memory_is_left_to_torch_where_bits_depend_on_it():
    model, x = Lambda(lambda m, x: ((x.T * 3 + 1) * 0.7 - 2).sigmoid()), torch.randn(7, 9)
    fast = cocolab.compile(model, x, fast_math=False)
    assert all(same_bits(fast(x), model(x)) for x in torch.randn(30, 7, 9))


def between_convolutions(function):
    parts = {
        "first": nn.Conv2d(3, 6, 3, padding=1),
        "last": nn.Conv2d(6, 4, 3, padding=1),
        "squeeze": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid()),
        "spatial": nn.Conv2d(6, 1, 1),
        "prelu": nn.PReLU(6),
        "table": nn.Buffer(torch.randn(6, 11, 1)),
    }
    nn.init.normal_(parts["prelu"].weight)
    return Lambda(lambda m, x: m.last(function(m, m.first(x))), **parts)


def test_activations_between_convolutions_keep_the_layout(target):
    def activations(m, x):
        x = functional.hardswish(m.prelu(functional.silu(x))) / x.abs().add(0.1) + m.table
        return x * m.spatial(x).sigmoid()

    model, x = between_convolutions(activations), torch.randn(1, 3, 11, 13)
    fast = cocolab.compile(model, x, target=target)
    assert "torch" not in kernels(fast)
    assert conversions(fast) == 2  # in and out
    assert_matches(fast(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * m.squeeze(x) + m.table,
        lambda m, x: (x - x.mean((2, 3), True)) * (x.var((2, 3), keepdim=True) + 1e-5).rsqrt(),
        lambda m, x: (x - x.mean(0)).tanh() * x.amax((0, 2, 3))[:, None, None] - x.mean(),
        lambda m, x: torch.where(x.mean(3, True) > 0, x, -x * x.sum(2, True)),
    ],
)
def test_computed_operands_broadcast_over_tiles_and_over_samples_in_lanes(function):
    model, lanes = between_convolutions(function), Flags().machine.lanes
    fast = cocolab.compile(model, torch.zeros(lanes, 3, 11, 13), threads=2)
    assert "loop" in kernels(fast)
    for samples in (1, 3, lanes):
        x = torch.randn(samples, 3, 11, 13)
        assert_matches(fast(x), model(x))


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 2, 3, 1), (2, 3, 1, 0), (0, 1, 3, 2)])
def test_transposes_around_a_convolution_are_done_by_its_conversions(order, target):
    conv = nn.Conv2d(3, 10, (3, 2), padding=1)
    model = Lambda(lambda m, x: m.conv(x.permute(0, 3, 1, 2)).relu().permute(order), conv=conv)
    x = torch.randn(1, 9, 12, 3)
    fast = cocolab.compile(model, x, target=target)
    assert len(fast.build.plan.steps) - 1 == conversions(fast) == 2
    assert_matches(fast(x), model(x))


@pytest.mark.parametrize("flags", [{}, {"vectorize": False}, {"simplify": False, "fuse": False}])
def test_a_transposed_value_may_have_readers_of_every_kind(flags):
    def forward(m, x):
        x = x.permute(0, 3, 1, 2)
        y = (m.conv(x) + x).permute(0, 2, 3, 1)
        pools = functional.max_pool2d(x, 3), functional.avg_pool2d(x, 2)
        return *pools, x, y.softmax(1), m.linear(y), (y * 2).tanh(), y.permute(0, 1, 3, 2)

    model = Lambda(forward, conv=nn.Conv2d(5, 5, 3, padding=1), linear=nn.Linear(5, 2))
    x = torch.randn(Flags().machine.lanes, 9, 7, 5)
    for found, wanted in zip(cocolab.compile(model, x, **flags)(x), model(x), strict=True):
        assert_matches(found, wanted)
