"""Integers and truths in the plan: arithmetic, lookups and scans, beside torch and ONNX Runtime."""

import contextlib
import math
import operator
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import cocolab
from cocolab.graph import Graph
from tests.compiler.onnx_models import by_onnxruntime, normal, written
from tests.support import Lambda, assert_matches, kernels_of, on_one_target_each

LARGEST = 2**24 - 1
TYPES = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float32]


@contextlib.contextmanager
def without_torch():
    with mock.patch.object(Graph, "__call__", lambda *_: pytest.fail("torch ran it")):
        yield


def assert_same(found, wanted):
    """Types and bits: of zeros too, as an integer's has no sign."""
    leaves = zip(pytree.tree_leaves(found), pytree.tree_leaves(wanted), strict=True)
    for number, (ours, theirs) in enumerate(map(torch.as_tensor, pair) for pair in leaves):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": f"{number}: {{}}".format}
        torch.testing.assert_close(ours, theirs, **exactly)
        assert torch.equal(ours[ours == 0].signbit(), theirs[ours == 0].signbit()), number


def in_kernels(function, *inputs, **flags):
    model = Lambda(lambda _, *given: function(*given))
    fast = cocolab.compile(model, inputs, threads=2, **flags)
    assert not fast.explain().query("kernel == 'torch'")[["op", "reason"]].values.tolist()
    with without_torch():
        assert_same(fast(*inputs), function(*inputs))
    return fast


def drawn(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    values = torch.randint(-200, 200, shape) * (torch.rand(shape) < 0.8)
    return values / 4 if dtype == torch.float32 else values.to(dtype)


ON_ANY = [
    *(getattr(operator, name) for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge")),
    *(torch.logical_and, torch.logical_or, torch.logical_xor),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: a * b * 3 + (b == 1) * 0.5,
    lambda a, b: (a.logical_not() ^ b.bool()) | ~a.bool(),
]
ON_NUMBERS = [operator.sub, operator.truediv, lambda a, b: 1.0 - a.clamp(min=2) * (7 - (a + b))]
ON_INTEGERS = [
    *(operator.and_, operator.or_, operator.xor, torch.maximum),
    lambda a, b: a // (b | 1),
    lambda a, b: a % (b | 1),
    lambda a, b: torch.fmod(a, b | 1),
    lambda a, b: torch.div(a, 7, rounding_mode="trunc"),
    lambda a, b: (-a).abs().clamp(3, 90) * b * 0,
]


@on_one_target_each(5)
def test_arithmetic_on_any_two_types_has_torchs_bits(seed, target):
    torch.manual_seed(seed)
    types = [TYPES[n] for n in [(0, 1), (4, 4), (2, 3), (5, 0), (1, 6)][seed]]
    functions = ON_ANY + ON_NUMBERS * (torch.bool not in types)
    functions += ON_INTEGERS * {torch.bool, torch.float32}.isdisjoint(types)

    def every(a, b):
        results = [function(a, b) for function in functions]
        casts = [a.to(dtype) for dtype in TYPES if dtype != a.dtype]
        return [*results, *casts, (a * b * -1.0).int().float()]

    a, b = drawn(types[0], 3, 1, 37), drawn(types[1], 5, 37 if seed % 2 else 1)
    in_kernels(every, a, b, target=target, simplify=False, fast_math=bool(seed % 2))


def test_division_is_exact_up_to_the_bound():
    torch.manual_seed(0)
    near = torch.cat([LARGEST - torch.arange(40), 2 ** torch.arange(24), torch.arange(1, 40)])
    a = torch.cat([near, -near, torch.randint(-LARGEST, LARGEST, (300,))])
    b = torch.cat([near, -near, torch.randint(2, 5000, (100,))])[:, None]
    in_kernels(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")), a, b)


@pytest.mark.parametrize(
    ("function", "inside", "beyond"),
    [
        (lambda x: x == 5, [LARGEST, -LARGEST], [2**24, -(2**24), 2**24 + 5, -(2**63)]),
        (lambda x: x + 2, [LARGEST - 2], [LARGEST - 1, LARGEST]),
        (lambda x: (x * x) % 7, [4095, -4095], [4096, 4097, -100_001]),
        (lambda x: (x * 0.75).long() + (x * 2.0).int(), [2**22], [2**23 + 1]),
        (lambda x: x.cumsum(0), [LARGEST - 69], [LARGEST - 68, LARGEST]),
    ],
)
def test_past_the_bound_torch_gives_the_answer(function, inside, beyond):
    fast = in_kernels(function, x := torch.ones(70, dtype=torch.int64))
    for value in beyond:
        x[33] = value
        with pytest.warns(UserWarning, match="torch ran the whole call"):
            assert_same(fast(x), function(x))
    for value in inside:
        x[33] = value
        with without_torch():
            assert_same(fast(x), function(x))


def test_what_is_no_integer_is_left_to_torch():
    x, by = torch.tensor([3.5, -1, 2]), torch.tensor([1, 2, 3])
    fast = in_kernels(lambda x, by: x.long() // by, x, by)
    with pytest.warns(UserWarning, match="came of NaN"):
        assert_same(fast(x / 0, by), (x / 0).long() // by)
    with pytest.raises(cocolab.Error, match="ZeroDivision"):
        fast(x, by - 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, small: x + (2**24 + 1),
        lambda x, small: torch.where(x > 0, x, torch.tensor([2**24 + 1])),
        lambda x, small: small > -1,
        lambda x, small: small < x[0],
        lambda x, small: (x / 4) // 0.1,
    ],
)
def test_no_kernel_takes_what_floats_would_change(function):
    inputs = torch.tensor([300, -LARGEST, -7]), torch.tensor([1, 100, 255], dtype=torch.uint8)
    fast = cocolab.compile(Lambda(lambda _, *given: function(*given)), inputs)
    assert "torch" in kernels_of(fast)
    assert_same(fast(*inputs), function(*inputs))


def test_integers_that_depend_on_no_input_are_computed_once():
    """As T5's buckets are, which cast the logarithm of zero and then throw that away."""
    table = torch.randn(9, 2)

    def biased(x):
        distance = (torch.arange(150) - torch.arange(150)[:, None]).abs()
        return x + table[distance.where(distance < 3, distance.float().log().long() + 2)]

    assert kernels_of(in_kernels(biased, torch.randn(150, 150, 2))) == {"gather", "map"}


@on_one_target_each(6)
def test_random_lookups_match_torch(seed, target):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    shape = [rng.choice([1, 2, 3, 5, 19]) for _ in range(1 + seed % 4)]
    x, table = drawn(TYPES[-1 - seed % 3], *shape), torch.randn(shape)
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    fewer = [7 if n == axis else rng.randint(1, side) for n, side in enumerate(shape)]
    rows, each = (torch.randint(shape[axis], size) for size in ((4, 1), fewer))
    signed = torch.randint(-shape[other], shape[other], (3,), dtype=torch.int32)

    along = torch.randint(shape[axis], [4 if n == axis else 1 for n in range(len(shape))])

    def lookups(x, rows, each, signed, along):
        at = {other: signed} | {axis: rows}
        indices = tuple(at.get(n, slice(None)) for n in range(len(shape)))
        return [
            (
                data[indices],
                data[(slice(None),) * other + (signed,)],
                data.index_select(axis - len(shape), rows.flatten()),
                data.gather(axis, each),
                data.take_along_dim(along, axis),
            )
            for data in (x, table)
        ]

    in_kernels(lookups, x, rows, each, signed, along, target=target)


def test_lookups_that_threads_share_and_that_pick_from_axes_apart():
    x, a, b = torch.randn(9, 70, 11, 130), torch.randint(9, (40, 1)), torch.randint(11, (3,))
    each = torch.randint(130, (9, 70, 11, 5))
    in_kernels(lambda x, a, b, c: (x[a, :, b], x[:, a, :, b], x.gather(3, c)), x, a, b, each)


@pytest.mark.parametrize(
    ("function", "wrong", "message"),
    [
        (lambda x, at: x[:, at + 1], [4, -7, 2**23], "out of bounds for dimension . with size 5"),
        (lambda x, at: x.index_select(1, at), [5, -1, 2**40], "positions 0 to 4, and is asked"),
        (lambda x, at: x.gather(0, at[None]), [3, -1], "out of bounds for dimension 0 with size 3"),
    ],
)
def test_an_index_outside_its_axis_is_an_error(function, wrong, message):
    x, at = torch.randn(3, 5), torch.tensor([0, 2, 1])
    fast = in_kernels(function, x, at)
    for value in wrong:
        with pytest.raises(cocolab.Error, match=message):
            fast(x, torch.tensor([0, value, 1]))
    with without_torch():
        assert_same(fast(x, at), function(x, at))


@on_one_target_each(4)
def test_random_scans_match_torch_with_ties_and_nan(seed, target):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    shape = [rng.choice(sides) for sides in ([1, 3], [2, 21], [5, 16, 17, 150])][seed % 2 :]
    x, ids = torch.randn(shape).round(decimals=1), drawn(TYPES[(0, 5, 4, 1)[seed]], *shape)
    for special in (math.nan, math.inf, -math.inf):
        x[torch.rand(shape) < 0.01] = special

    def scans(x, ids):
        axes = range(-len(shape), 0)
        sums = [each.cumsum(axis) for each in (x, ids) for axis in axes]
        places = [(x.argmax(axis), x.argmin(axis, True), ids.int().argmax(axis)) for axis in axes]
        totals = [(ids.sum(axis), ids.amax(axis), x.all(axis), ids.any(axis)) for axis in axes]
        totals += [(x > 2).sum((-1, -2), True), ids.min(), (x > 9).any(), ids.long().max(-1)[:]]
        return sums, places, totals, x.min(0)[1], x.argmax(), ids.cumsum(0, dtype=torch.float32)

    in_kernels(scans, x, ids, target=target)


@on_one_target_each(3)
def test_a_segmenter_takes_bytes_and_gives_classes_and_masks(seed, target):
    def forward(m, picture):
        scores = m.head(m.conv(picture / 255).relu())
        return scores, scores.argmax(1), scores > 0.1, (scores * 200).clamp(0, 255).byte()

    model = Lambda(forward, conv=nn.Conv2d(3, 8, 3, padding=1), head=nn.Conv2d(8, 5, 1))
    picture = torch.randint(256, ((1, 16, 4)[seed], 3, 13, 21), dtype=torch.uint8)
    fast = cocolab.compile(model, picture, target=target)
    with without_torch():
        scores, *others = fast(picture)
    assert "torch" not in kernels_of(fast)
    assert_matches(scores, model(picture)[0])
    assert_same(others, [scores.argmax(1), scores > 0.1, (scores * 200).clamp(0, 255).byte()])


def test_integers_hide_neither_a_fill_value_nor_the_nan_that_winograd_spreads():
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 32, 3, padding=1)
    heights = torch.randint(1, 9, (1, 32, 64, 64), dtype=torch.int16)
    model = Lambda(lambda m, x: m.conv(x.float().abs().log()).argmax(1), conv=conv)
    fast = cocolab.compile(model, heights)
    assert "winograd" in kernels_of(fast)
    for value in (0, -32768):
        heights[0, 3, 21, 21] = value
        with mock.patch.object(Graph, "__call__", autospec=True, side_effect=Graph.__call__) as run:
            assert_same(fast(heights), model(heights))
        assert run.call_count == 1


def test_onnx_integers_match_onnx_runtime(tmp_path):
    text = """(float[4, 6, 5] x, int64[4, 3, 2] at, int32[4, 6] n) => (
        float[4, 4, 3, 2, 5] a, float[4, 3, 2] b, float[4, 3] c, float[4, 3, 5] d, int32[4, 6] e,
        int32[4, 6] f, int32[4, 6] g, int32[4, 6] h, int64[4, 1, 5] i, int64[4, 6] j, bool[4, 6] k,
        float[4, 3, 2, 9] l) {
        a = Gather<axis = 1>(x, at)
        b = GatherElements<axis = -1>(x, at)
        c = GatherND<batch_dims = 1>(x, at)
        d = GatherND(x, at)
        e = Div(n, three)
        f = Mod(n, three)
        rest = Mod<fmod = 1>(n, three)
        g = Clip(rest, one)
        h = CumSum<exclusive = 1, reverse = 1>(n, one)
        i = ArgMax<axis = 1, select_last_index = 1>(x)
        j = ArgMin<axis = -1, keepdims = 0>(x)
        above = GreaterOrEqual(e, f)
        bits = BitwiseAnd(n, three)
        odd = Cast<to = 9>(bits)
        k = Xor(above, odd)
        l = Gather(table, at)
    }"""
    path = written(tmp_path, text, table=normal(4, 9), three=np.int32(-3), one=np.int32(1))
    rng = np.random.default_rng(0)
    inputs = {"x": normal(4, 6, 5).round(), "at": rng.integers(-4, 4, (4, 3, 2))}
    inputs["n"] = rng.integers(-50, 50, (4, 6), np.int32)
    fast = cocolab.compile(path, inputs)
    assert not fast.explain().query("kernel == 'torch'")[["op", "reason"]].values.tolist()
    with without_torch():
        assert_same(fast(**inputs), by_onnxruntime(path, inputs))
    inputs["at"][1, 1, 1] = -7
    with pytest.raises(cocolab.Error, match="positions -6 to 5, and is asked for -7"):
        fast(**inputs)


def test_onnx_attention_gives_zeros_where_its_weights_are_nan(tmp_path):
    text = """(float[2, 9, 4] q, float[2, 4, 9] k, float[2, 9, 4] v, bool[2, 9, 9] seen)
        => (float[2, 9, 4] y) {
        mask = Where(seen, zero, never)
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        spoiled = IsNaN(weights)
        cleared = Where(spoiled, zero, weights)
        y = MatMul(cleared, v)
    }"""
    path = written(tmp_path, text, zero=np.float32(0), never=np.float32(-np.inf))
    inputs = {"q": normal(2, 9, 4), "k": normal(2, 4, 9), "v": normal(2, 9, 4)}
    inputs["seen"] = normal(2, 9, 9) > 0
    fast = cocolab.compile(path, inputs)
    inputs["seen"][0, 3], inputs["q"][1, 2, 0] = False, np.nan
    assert "attention" in kernels_of(fast)
    found, (wanted,) = fast(**inputs), by_onnxruntime(path, inputs)
    assert not found[0, 3].any() and not found[1, 2].any()
    np.testing.assert_allclose(found, wanted, atol=1e-5)
