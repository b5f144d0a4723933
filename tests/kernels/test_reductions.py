"""Random reductions, pools and norms, plain and in tiles, beside torch and ONNX Runtime."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from tests.compiler.onnx_models import by_onnxruntime, normal, written
from tests.support import Lambda, assert_all_match, assert_matches, kernels_of, on_one_target_each

SIDES = (1, 2, 3, 5, 8, 17, 37)
REDUCTIONS = [
    torch.sum,
    torch.mean,
    torch.amax,
    torch.amin,
    torch.logsumexp,
    lambda x, axes, keepdim: torch.var_mean(x, axes, correction=0, keepdim=keepdim),
    lambda x, axes, keepdim: x.std(axes, keepdim=keepdim),
    lambda x, axes, keepdim: (1 + x / 8).prod(axes[0], keepdim),
    lambda x, axes, keepdim: (x.max(axes[0], keepdim).values, x.min(), x.sum()),
    lambda x, axes, keepdim: functional.normalize(x, dim=axes),
    lambda x, axes, keepdim: [
        torch.linalg.vector_norm(x.relu(), order, axes, keepdim) for order in (0, 1, 2.5, math.inf)
    ],
]


def random_reduction(rng, rank):
    axes = [axis - rng.choice([0, rank]) for axis in rng.sample(range(rank), rng.randint(1, rank))]
    function, keepdim = rng.choice(REDUCTIONS), rng.random() < 0.5
    return lambda x: function(x, axes, keepdim)


def random_pool(rng, sides):
    kind, rank = rng.choice(["max", "avg", "avg", "lp", "adaptive_max", "adaptive_avg"]), len(sides)
    pool = getattr(functional, f"{kind}_pool{rank}d")
    if "adaptive" in kind:
        size = [rng.choice([1, side, rng.randint(1, 9)]) for side in sides]
        return lambda x: pool(x, size)
    taps = [rng.choice([side, min(side, rng.randint(1, 4))]) for side in sides]
    options = {
        "stride": [rng.choice([1, 2, 3, 40]) for _ in sides],
        "ceil_mode": rng.random() < 0.5,
    }
    if kind == "lp":
        return lambda x: pool(x.abs(), 3, taps if rank > 1 else taps[0], **options)
    options["padding"] = [rng.randint(0, count // 2) for count in taps]
    if kind == "max":
        gaps = [
            rng.randint(1, 2) if 2 * n <= side else 1 for n, side in zip(taps, sides, strict=True)
        ]
        return lambda x: pool(x, taps, dilation=gaps, **options)
    options["count_include_pad"] = rng.random() < 0.5
    if rank > 1:
        options["divisor_override"] = rng.choice([None, None, 3])
    return lambda x: pool(x, taps, **options)


def check(functions, x, first=None, **flags):
    """All in one network, as tracing takes longer than the rest."""
    first = first or nn.Identity()
    model = Lambda(lambda m, x: [f(y) for y in [m.first(x)] for f in functions], first=first)
    fast = cocolab.compile(model, x, **flags)
    assert_all_match(fast(x), model(x))
    assert_all_match(fast.stages["legalise_calls"](x), model(x))  # by the operators' references
    assert "torch" not in kernels_of(fast)
    return fast


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@on_one_target_each(3)
def test_random_reductions_of_any_rank(seed, target):
    rng = random.Random(seed)
    x = torch.randn([rng.choice(SIDES) for _ in range(rng.randint(2, 5))])
    check([random_reduction(rng, x.ndim) for _ in range(8)], x, target=target, threads=2)


@on_one_target_each(3)
def test_random_pools_of_any_rank(seed, target):
    rng = random.Random(seed)
    sides = [rng.choice(SIDES[1:]) for _ in range(1 + seed % 3)]
    x = torch.randn(*[2, 3][rng.randint(0, 1) :], *sides)
    check([random_pool(rng, sides) for _ in range(8)], x, target=target, threads=2)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@on_one_target_each(3)
def test_random_reductions_and_pools_in_tiles(seed, target):
    rng = random.Random(seed)
    x = torch.randn(rng.choice([1, 1, 3, 16]), 3, *rng.choices(SIDES[1:], k=2))
    functions = [random_reduction(rng, 4) for _ in range(5)]
    functions += [random_pool(rng, x.shape[2:]) for _ in range(5)]
    check(functions, x, nn.Conv2d(3, 5, 1), target=target, threads=2)


def random_onnx_call(rng, shape):
    rank = len(shape)
    if rng.random() < 0.5:
        name = rng.choice("Sum Mean Max Min L1 L2 SumSquare LogSumExp".split())  # noqa: SIM905
        axes = rng.sample(range(-rank, 0), rng.randint(1, rank))
        return f"Reduce{name}<keepdims = {rng.randint(0, 1)}>", np.array(axes)
    taps = [rng.randint(1, min(4, side)) for side in shape[2:]]
    window = f"kernel_shape = {taps}, strides = {[rng.randint(1, 3) for _ in taps]}, "
    window += f"pads = {[rng.randrange(count) for count in taps * 2]}"
    counting = f"count_include_pad = {rng.randint(0, 1)}"
    pools = f"MaxPool<{window}>", f"AveragePool<{window}, {counting}>", f"LpPool<{window}, p = 3>"
    return rng.choice(pools), None


@pytest.mark.parametrize("shape", [(2, 3, 19), (1, 3, 9, 21), (1, 2, 5, 6, 7)])
def test_onnxs_beside_onnx_runtime(shape, tmp_path):
    rng, sides = random.Random(len(shape)), len(shape) - 2
    calls = [random_onnx_call(rng, shape) for _ in range(10)]
    same = f'kernel_shape = {[2] * sides}, strides = {[2] * sides}, auto_pad = "SAME_UPPER"'
    others = ["GlobalMaxPool", "GlobalAveragePool", "LpNormalization<axis = 1>", f"MaxPool<{same}>"]
    calls += [(call, None) for call in (*others, "Softplus", "Elu", "Selu", "Mish", "Softsign")]
    lines = [f"c = {'Conv(x, w)' if sides == 2 else 'Identity(x)'}"]  # which puts it in tiles
    weights = {"w": normal(5, 3, 1, 1)}
    for n, (call, axes) in enumerate(calls):
        weights |= {} if axes is None else {f"axes{n}": axes}
        lines.append(f"y{n} = {call}(c{'' if axes is None else f', axes{n}'})")
    outputs = ", ".join(f"float[] y{n}" for n in range(len(calls)))
    text = f"(float{list(shape)} x) => ({outputs}) {{ {' '.join(lines)} }}"
    path, x = written(tmp_path, text, **weights), normal(*shape)
    fast = cocolab.compile(path, x)
    for pair in zip(fast(x), by_onnxruntime(path, {"x": x}), strict=True):
        assert_matches(*map(torch.from_numpy, pair))
    assert "torch" not in kernels_of(fast)


def test_nan_and_infinity_go_where_torch_has_them():
    x = torch.randn(6, 3, 21)
    x[0, 1, 20], x[1, 0, 0], x[2], x[3, 2, 7] = math.nan, math.inf, -math.inf, -math.inf
    kinds = torch.sum, torch.amax, torch.amin, torch.logsumexp
    functions = [lambda x, f=f, axis=axis: f(x, axis) for f in kinds for axis in (1, 2)]
    check([*functions, lambda x: functional.adaptive_max_pool1d(x, 4)], x)


def test_a_long_sum_is_shared_out_and_keeps_its_digits_on_any_threads():
    x, model = torch.rand(3, 700_001) * 1e-3 + 0.1, Lambda(lambda _, x: (x.sum(), x.mean(1)))
    fast = cocolab.compile(model, x, threads=2)
    assert list(fast.explain().query("kernel == 'reduce'").steps) == [2, 2]
    for found, alone, true in zip(fast(x), fast.with_threads(1)(x), model(x.double()), strict=True):
        assert torch.equal(found, alone)
        torch.testing.assert_close(found.double(), true, rtol=2e-6, atol=0)


def test_attention_to_channels_and_pixels_stays_in_tiles():
    def block(m, x):
        x = m.first(x)
        x = x * m.gate(x.amax((2, 3), keepdim=True) + x.mean((2, 3), keepdim=True)).sigmoid()
        x = x * m.map(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()
        return m.last(x / x.std(1, keepdim=True))

    layers = {name: nn.Conv2d(8, 8, 1) for name in ("first", "gate", "last")}
    model, x = Lambda(block, map=nn.Conv2d(2, 1, 1), **layers), torch.randn(1, 8, 16, 16)
    fast = cocolab.compile(model, x)
    assert_matches(fast(x), model(x))
    assert "torch" not in kernels_of(fast)
    assert fast.explain().query("kernel in ('reduce', 'pool', 'loop')").steps.max() == 1


@pytest.mark.parametrize("axis", [1, -1, 2])
def test_norms_that_are_written_out(axis):
    def norms(m, x):
        centred = x - x.mean(axis, keepdim=True)
        deviation = (centred.pow(2).mean(axis, keepdim=True) + 0.1).sqrt()
        biased, unbiased = (x.var(axis, correction=n, keepdim=True) + 0.2 for n in (0, 1))
        return (
            m.weight * (centred / deviation) + m.weight.flip(0),
            centred * biased.rsqrt() + m.weight,
            x * ((x * x).mean(axis, keepdim=True) + 0.3).sqrt().reciprocal() * m.weight,
            centred * unbiased.rsqrt(),  # which is no LayerNorm
        )

    x, weight = torch.randn(1, 6, 6, 6) + 1, nn.Parameter(torch.randn(6, *[1] * (3 - axis % 4)))
    fast = cocolab.compile(model := Lambda(norms, weight=weight), x)
    assert_all_match(fast(x), model(x))
    assert list(fast.explain().kernel).count("normalise") == (0 if axis == 2 else 3)


def test_a_dead_channel_is_followed_through_an_extreme_of_its_plane():
    layers = {"first": nn.Conv2d(3, 8, 1), "last": nn.Linear(8, 2)}
    model, x = (
        Lambda(lambda m, x: m.last(m.first(x).amax((2, 3))), **layers),
        torch.randn(1, 3, 5, 5),
    )
    model.first.weight.data[:4] = 0
    fast = cocolab.compile(model, x)
    assert fast.explain().output[0] == "float32[1, 4, 5, 5]"
    assert_matches(fast(x), model(x))


def test_a_window_larger_than_its_picture():
    pools = nn.AvgPool2d(1280, ceil_mode=True), nn.MaxPool2d(1280, ceil_mode=True)
    check(pools, torch.randn(1, 3, 7, 7), nn.Conv2d(3, 5, 1))


def test_softmax_of_few_rows_and_layer_norm_with_computed_weights():
    functions = [
        lambda x: x[:1].softmax(-1),
        lambda x: x.log_softmax(1),
        lambda x: x.softmax(0),
        lambda x: functional.layer_norm(x, x.shape),
        lambda x: functional.layer_norm(x, x.shape[1:], x[0], x[1]),
    ]
    fast = check(functions, 10 * torch.randn(2, 5003))
    assert list(fast.explain().kernel).count("normalise") == 1  # the softmax of many columns


def test_torch_keeps_them_without_fast_math():
    x, model = torch.randn(2, 3, 40), Lambda(lambda _, x: x.std(1) + x.softmax(2).sum(1))
    assert torch.equal(cocolab.compile(model, x, fast_math=False)(x), model(x))
