"""Seeded random programs on tensors, full of the waste that rules look for."""

import contextlib
import random

import torch
from torch.nn import functional

from tests.support import Lambda

SIDE = 6
NUMBERS = (0, 0.0, -0.0, 1, -1, 2, 0.5, 3, -4, 1e-9, 0.1)


def _constant(rng, like):
    shape = [rng.choice((1, SIDE)) for _ in range(rng.randrange(3))]
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    values = torch.randn(shape, generator=generator) * 2 + 0.1
    return rng.choice((values, values, values * 0, values**0)).to(like.dtype)


def _index(rng, x):
    entries = (slice(None), slice(None), slice(1, None), slice(None, -2), slice(0, 99), 0, -1)
    return tuple(rng.choice((*entries, slice(None, None, 2), slice(2, 3))) for _ in x.shape)


def _steps(rng, x):
    """Each takes three earlier values. Those that do not suit their shapes are passed over."""
    n = rng.choice(NUMBERS if x.is_floating_point() else (0, 1, -1, 2, 3))
    c, index, axis = _constant(rng, x), _index(rng, x), rng.randrange(max(x.ndim, 1))
    order, cut = rng.sample(range(x.ndim), x.ndim), rng.randrange(4)
    back, power = sorted(range(x.ndim), key=order.__getitem__), rng.choice((0, 1, 2, 2, 3, 4))
    matrix = rng.choice((torch.eye(SIDE), torch.arange(SIDE**2).view(SIDE, SIDE) % 5 - 2.0))
    matrix = matrix.to(x.dtype)
    function = rng.choice((torch.relu, torch.abs, torch.neg, torch.sigmoid, torch.tanh, torch.sin))
    join = rng.choice((torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, torch.minimum))
    return [
        lambda x, y, z: join(x, y),
        lambda x, y, z: join(x, c),
        lambda x, y, z: join(c, x),
        lambda x, y, z: x + n,
        lambda x, y, z: n - x,
        lambda x, y, z: x * n,
        lambda x, y, z: x / (n or 8),
        lambda x, y, z: x * y - z * x,
        lambda x, y, z: x * n + x,
        lambda x, y, z: x / (y.abs() + 1) + z / (y.abs() + 1),
        lambda x, y, z: x * (y.abs() + 1).reciprocal(),
        lambda x, y, z: x**power,
        lambda x, y, z: function(x),
        lambda x, y, z: function(function(x)),
        lambda x, y, z: functional.gelu(x),
        lambda x, y, z: x.clamp(min(n, 1), max(n, 1)),
        lambda x, y, z: x.tanh().exp() * y.tanh().exp(),
        lambda x, y, z: torch.where(x > c, y, z),
        lambda x, y, z: x.double().to(x.dtype),
        lambda x, y, z: x @ y,
        lambda x, y, z: x @ matrix,
        lambda x, y, z: matrix @ x,
        lambda x, y, z: x @ (y @ z),
        lambda x, y, z: x @ y + x @ z,
        lambda x, y, z: x.mT @ y.mT,
        lambda x, y, z: x.permute(order),
        lambda x, y, z: x.mT,
        lambda x, y, z: join(x.mT, y.mT),
        lambda x, y, z: function(x.permute(order)).permute(back),
        lambda x, y, z: x.contiguous(),
        lambda x, y, z: x.flatten().view(x.shape),
        lambda x, y, z: x.unsqueeze(axis),
        lambda x, y, z: x.flatten(axis),
        lambda x, y, z: x[index],
        lambda x, y, z: join(x, y)[index],
        lambda x, y, z: x.expand(2, *x.shape),
        lambda x, y, z: x.expand_as(y),
        lambda x, y, z: torch.cat([x, y], axis),
        lambda x, y, z: torch.cat([x[..., :cut], x[..., cut:]], -1),
        lambda x, y, z: torch.cat(x.chunk(2, -1)[:: 1 if cut else -1], -1),
        lambda x, y, z: functional.pad(x, (cut, 0), value=n),
        lambda x, y, z: x.sum(axis, keepdim=True),
    ]


def random_program(seed, dtype=torch.float32, length=14):
    """A network, and the shapes of its three inputs, whose first axis may be a batch."""
    rng = random.Random(seed)
    shapes = rng.choice(([(SIDE, SIDE)] * 3, [(3, SIDE, SIDE)] * 2 + [(3, 1, SIDE)]))
    values, steps = [torch.ones(shape, dtype=dtype) for shape in shapes], []
    while len(steps) < length:
        # Mostly the newest values, so that chains form.
        reads = [max(0, len(values) - 1 - int(rng.expovariate(rate))) for rate in (1, 0.3, 0.3)]
        step = rng.choice(_steps(rng, values[reads[0]]))
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            result = step(*(values[read] for read in reads))
            if result.dtype == dtype and 0 < result.numel() < 2000 and 0 < result.ndim < 5:
                values.append(result)
                steps.append((step, reads))
    also = rng.randrange(len(values))

    def run(_, *inputs):
        values = list(inputs)
        for step, reads in steps:
            values.append(step(*(values[read] for read in reads)))
        return values[-1], values[also]

    return Lambda(run), shapes
