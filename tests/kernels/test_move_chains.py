"""Random chains of moves and reductions against torch, and what such chains cost."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cocolab
from cocolab.kernels.operators.move import Move
from tests.support import Lambda, assert_all_match, kernels_of, on_one_target_each

LARGEST = 100_000  # elements


def reshape(rng, shape):
    left, sides = math.prod(shape), []
    for _ in range(rng.randrange(4)):
        sides.append(rng.choice([n for n in range(1, 40) if left % n == 0]))
        left //= sides[-1]
    sides.insert(rng.randint(0, len(sides)), left)
    return lambda x: x.reshape(sides)


def split_an_axis(rng, shape):
    axis = rng.randrange(len(shape))
    parts = rng.choice([n for n in range(1, 9) if shape[axis] % n == 0])
    return lambda x: x.unflatten(axis, (parts, -1))


def flatten(rng, shape):
    first = rng.randrange(len(shape))
    return lambda x: x.flatten(first, min(first + 1, len(shape) - 1))


def permute(rng, shape):
    order = rng.sample(range(len(shape)), len(shape))
    return lambda x: x.permute(order)


def strided_slice(rng, shape):
    axis = rng.randrange(len(shape))
    start = rng.randrange((shape[axis] + 1) // 2)
    span = slice(
        start, rng.choice([None, rng.randint(start + 1, shape[axis])]), rng.choice([1, 1, 2, 3])
    )
    return lambda x: x[(slice(None),) * axis + (span,)]


def roll(rng, shape):
    axes = rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape))))
    shifts = [rng.randint(-5, 5) for _ in axes]
    return lambda x: x.roll(shifts, axes)


def expand(rng, shape):
    axis = rng.randint(0, len(shape))
    return lambda x: x.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:])


def pad(rng, shape):
    widths = [rng.randrange(3) for _ in range(2 * rng.randint(1, len(shape)))]
    value = rng.choice([0.0, -1.5])
    return lambda x: F.pad(x, widths, value=value)


def join(rng, shape):
    axis, kind = rng.randrange(len(shape)), rng.randrange(4)
    constant = torch.randn(*shape[:axis], 1, *shape[axis + 1 :])
    return [
        lambda x: torch.cat([x, -x], axis),
        lambda x: torch.cat([constant, x], axis),
        lambda x: torch.cat(x.chunk(3, axis)[::-1], axis),
        lambda x: torch.stack([x.relu(), x], axis),
    ][kind]


def gather(rng, shape):
    axis, kind = rng.randrange(len(shape)), rng.randrange(5)
    index = torch.randint(shape[axis], (rng.randint(1, 20),))
    each = torch.randint(shape[axis], shape)
    return [
        lambda x: x.index_select(axis, index),
        lambda x: x[(slice(None),) * axis + (index - shape[axis],)],
        lambda x: x.gather(axis, each),
        lambda x: x.flip(axis),
        lambda x: x.unfold(axis, min(3, shape[axis]), 2),
    ][kind]


def arithmetic(rng, shape):
    """It ends one chain and starts another, in whichever layout it finds."""
    factor = torch.randn([side if rng.random() < 0.5 else 1 for side in shape])
    return lambda x: x * factor + 1


def reduction(rng, shape):
    axes, keeps = rng.sample(range(len(shape)), rng.randint(1, len(shape))), rng.random() < 0.5
    return rng.choice(
        [
            lambda x: x.sum(axes, keeps),
            lambda x: x.mean(axes, keeps),
            lambda x: x.amax(axes, keeps),
            lambda x: x - x.amin(axes, True),
            lambda x: x.logsumexp(axes, keeps),
            lambda x: x.var(axes, correction=0, keepdim=keeps),
            lambda x: torch.linalg.vector_norm(x, dim=axes, keepdim=keeps),
            lambda x: x.softmax(axes[0]),
        ]
    )


MOVES = reshape, split_an_axis, flatten, permute, strided_slice, roll, expand, pad, join, gather


def random_chain(rng, shape, kinds):
    x, steps = torch.zeros(shape), []
    for _ in range(rng.randint(1, 6)):
        step = rng.choice(kinds)(rng, x.shape)
        if (y := step(x)).numel() <= LARGEST and 0 < y.ndim <= 6:
            x, steps = y, [*steps, step]

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    return chain, x.shape


def random_network(rng, kinds, chains=8):
    """Chains from a plain tensor and from tiles. They end plain, or in a layer that wants tiles."""
    shape = rng.choice([1, 1, 1, 2]), rng.choice([3, 16, 20]), *rng.choices([4, 7, 16, 21, 64], k=2)
    made = [(*random_chain(rng, shape, kinds), rng.random() < 0.7) for _ in range(chains)]

    def forward(m, x):
        tiled = F.max_pool2d(x, 1)
        ends = [chain(tiled if from_tiles else x) for chain, _, from_tiles in made]
        pictures = [y.flatten(0, -3)[None] for y in ends[::2] if y.ndim > 2]
        return *ends[1::2], *(F.max_pool2d(y, 3, 1, 1) for y in pictures)

    return Lambda(forward), torch.randn(shape)


@on_one_target_each(9)
def test_random_chains_of_moves_keep_every_bit(seed, target):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, x = random_network(rng, MOVES)
    fast = cocolab.compile(model, x, target=target, threads=rng.choice([1, 3]))
    assert "torch" not in kernels_of(fast)
    for found, wanted in zip(fast(x), model(x), strict=True):
        assert torch.equal(found, wanted)


@on_one_target_each(9)
def test_random_chains_of_moves_and_reductions(seed, target):
    rng = random.Random(f"reductions {seed}")
    torch.manual_seed(seed)
    model, x = random_network(rng, (*MOVES, *[arithmetic] * 2, *[reduction] * 5))
    fast = cocolab.compile(model, x, target=target, threads=rng.choice([1, 3]))
    assert "torch" not in kernels_of(fast)
    assert_all_match(fast(x), model(x))


def moves_in(fast):
    plan = fast.build.plan
    return sum(isinstance(plan.kernels[number], Move) for number in plan.steps[:, 0])


def windows(x):
    rolled = x.permute(0, 2, 3, 1).roll((-2, -2), (1, 2))
    parts = rolled.reshape(1, 4, 4, 4, 4, -1).transpose(2, 3).reshape(1, 16, 16, -1)
    return parts.permute(0, 3, 1, 2)


def focus(x):
    return torch.cat([x[..., row::2, col::2] for row in (0, 1) for col in (0, 1)], 1)[:, 4:12]


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@pytest.mark.parametrize(
    ("between", "steps"),
    [
        (windows, 1),
        (focus, 1),
        (shuffled, 1),
        (lambda x: F.pad(x[..., 1:-2], (2, 1), value=3.0).flip(2), 1),
        (lambda x: x.flatten(2).transpose(1, 2).roll(3, 1).roll(-3, 1).mT.view_as(x), 0),
        (lambda x: torch.cat([x[:, 4:].exp(), x[:, :4].tanh()], 1), 0),
    ],
)
def test_a_chain_is_one_step_or_none(between, steps):
    layers = {"first": nn.Conv2d(2, 8, 1), "last": nn.Conv2d(8, 2, 1)}
    model = Lambda(lambda m, x: m.last(between(m.first(x))), **layers)
    fast = cocolab.compile(model, x := torch.randn(1, 2, 16, 16))
    assert_all_match(fast(x), model(x))
    assert moves_in(fast) == steps + 2  # and one on the way in, and one out


def test_a_resize_of_a_signal_or_a_volume_picks_the_neighbours_that_torch_does():
    def resized(m, x):  # at these sizes torch picks others in float64
        modes = {"nearest": 82, "nearest-exact": 41}
        signals = [F.interpolate(x[:, :, 0, 0], size, mode=mode) for mode, size in modes.items()]
        return *signals, F.interpolate(x, (82, 3, 94))

    model, x = Lambda(resized), torch.randn(1, 2, 4, 2, 4)
    fast = cocolab.compile(model, x)
    assert "torch" not in set(fast.explain().kernel)
    assert all(map(torch.equal, fast(x), model(x)))


@pytest.mark.parametrize("samples", [1, 3])
def test_fills_and_assignments_to_slices_are_moves(samples):
    def decoded(m, x):
        y, blank = m.layer(x), x.new_zeros(x.shape[0], 6, 5, 7)
        y[:, :2] = y[:, 2:].sigmoid()
        y[..., 0], y[:, 3, 1] = x[:, :1, :, 1], 2.5
        blank[:, 1:5] = y
        mask = torch.ones_like(x, dtype=torch.bool) & (x > 0)
        return y, blank, mask * torch.full_like(x, -2.5, dtype=torch.int64), x.new_full((), 3)

    model = Lambda(decoded, layer=nn.Conv2d(2, 4, 1))
    fast = cocolab.compile(model, x := torch.randn(samples, 2, 5, 7))
    assert "torch" not in set(fast.explain().kernel)
    assert_all_match(fast(-x), model(-x))
