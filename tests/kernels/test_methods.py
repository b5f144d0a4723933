"""Grouped and depthwise layers, Winograd's method, and every field of a schedule, against torch."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import nn

import cocolab
from cocolab.kernels.convolution.broadcast.method import BroadcastMethod
from cocolab.kernels.convolution.methods import choose_schedule
from cocolab.kernels.convolution.winograd.method import WinogradMethod
from cocolab.kernels.kernel import share_table
from cocolab.tuning import task
from tests.support import Lambda, assert_matches, with_patterns


def check(layer, rng, sides=(1, 2, 5, 7, 14, 19, 33), **flags):
    """With some epilogue, on some picture. Gives what was compiled."""
    reach = [(n - 1) * step + 1 for n, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    x = torch.randn(
        rng.choice([1, 1, 2, 16]), layer.in_channels, *(max(n, rng.choice(sides)) for n in reach)
    )
    after = rng.choice([nn.Identity(), nn.ReLU(), nn.ReLU6()])
    if min(layer(x).shape[2:]) > 1 and rng.random() < 0.2:
        after = nn.Sequential(after, nn.MaxPool2d(2))
    inputs = (x, torch.randn_like(layer(x))) if rng.random() < 0.4 else (x,)
    model = Lambda(lambda m, x, *more: m.after(sum(more, m.layer(x))), layer=layer, after=after)
    fast = cocolab.compile(model, inputs, threads=rng.choice([1, 2, 3]), **flags)
    assert_matches(fast(*inputs), model(*inputs))
    assert "torch" not in set(fast.explain()["kernel"])
    return fast


@pytest.mark.parametrize("seed", range(10))
def test_depthwise_and_grouped(seed, target):
    rng = random.Random(f"{seed} {target}")
    groups, channels = rng.choice([2, 3, 10]), 1 if seed % 3 else rng.choice([2, 5])
    filters = groups * rng.choice([1, 1, 2, 4, 5])
    window = [
        rng.choice(each) for each in ([3, 3, 5, (1, 4)], [1, 2, (2, 1)], [0, 1, 2], [1, 1, 2])
    ]
    layer = with_patterns(nn.Conv2d(groups * channels, filters, *window, groups), count=2)
    fast = check(layer, rng, target=target)
    assert ("depthwise" in set(fast.explain()["kernel"])) == (channels == 1)


def test_nan_stays_in_its_group():
    layer, x = nn.Conv2d(6, 6, 1, groups=2), torch.randn(1, 6, 4, 4)
    x[:, :3] = torch.nan
    assert_matches(cocolab.compile(layer, x, storage="block")(x), layer(x))


@pytest.mark.parametrize("seed", range(4))
def test_winograd(seed, target, monkeypatch):
    monkeypatch.setattr(WinogradMethod, "time", lambda *_: 0)
    rng = random.Random(f"{seed} {target}")
    layer = nn.Conv2d(
        rng.choice([1, 9]), rng.choice([1, 13]), 3, padding=rng.choice([0, 1, (2, 0)])
    )
    assert check(layer, rng, target=target).explain()["kernel"][0] == "winograd"


@pytest.mark.parametrize("taps", [5, 6, 7, 8])
def test_winograd_undoes_a_stride_of_two(taps, target, monkeypatch):
    monkeypatch.setattr(WinogradMethod, "time", lambda *_: 0)
    rng = random.Random(f"{taps} {target}")
    layer = nn.Conv2d(rng.choice([1, 3]), 13, taps, 2, rng.choice([0, taps // 2, (1, 4)]))
    assert check(layer, rng, target=target).explain()["kernel"][0] == "winograd"


@pytest.mark.parametrize("window", [(1,), (3, 2, 1), ((2, 3), 1, (2, 0), 2)])
def test_filters_across_the_lanes(window, target, monkeypatch):
    monkeypatch.setattr(BroadcastMethod, "time", lambda *_: 0)
    rng, layer = random.Random(f"{window} {target}"), nn.Conv2d(19, 70, *window)
    model = Lambda(lambda m, x, y: (m.layer(x) + y).relu().tanh(), layer=layer)
    x = torch.randn(2, 19, *rng.choices([7, 14, 23], k=2))
    inputs = x, torch.randn_like(layer(x))
    fast = cocolab.compile(model, inputs, target=target, threads=rng.choice([1, 3]))
    assert fast.layers[0].schedule.method == BroadcastMethod.name
    assert_matches(fast(*inputs), model(*inputs))


def test_a_wide_max_pool_takes_rows_and_then_columns(target):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.MaxPool2d((5, 9), 1, (1, 4))).eval()
    x = torch.randn(1, 2, 13, 18)
    x[0, 0, 5, 2] = torch.nan
    fast = cocolab.compile(model, x.nan_to_num(), target=target)
    assert fast.explain().steps.iloc[-1] == 2
    assert_matches(fast(x), model(x))


@pytest.mark.parametrize(("size", "rows", "cols"), [(1, 1, 3), (3, 1, 3), (3, 3, 2), (3, 1, 6)])
def test_a_residual_is_added_once_whether_tiles_narrow_or_overlap(size, rows, cols, monkeypatch):
    def choose(problem):
        usual = choose_schedule(problem)
        return replace(usual, rows=rows, cols=cols, filters=2, channels=2)

    monkeypatch.setattr(task, "choose_schedule", choose)
    first, second = (nn.Conv2d(5, 5, size, padding=size // 2) for _ in range(2))

    def forward(m, x):
        y = m.first(x)
        y = y + m.second(y)  # the residual is also the input, and must not be written over
        return y + m.first(m.second(y).relu())

    model, x = Lambda(forward, first=first, second=second), torch.randn(1, 5, 28, 28)
    assert_matches(cocolab.compile(model, x, storage="dense", threads=2)(x), model(x))


def test_winograd_is_chosen_only_where_it_pays_and_is_allowed():
    dense, x = nn.Conv2d(96, 96, 3, padding=1), torch.randn(1, 96, 64, 64)

    def kernel(layer, **flags):
        return cocolab.compile(layer, x, **flags).explain()["kernel"][0]

    assert kernel(dense) == "winograd"
    assert kernel(dense, fast_math=False) == kernel(dense, storage="dense") == "dense"
    assert torch.equal(*(cocolab.compile(dense, x, threads=n)(x) for n in (1, 3)))
    assert kernel(with_patterns(dense, keep=0.3)) == "fkw"


@pytest.mark.parametrize("seed", range(8))
def test_no_field_of_a_schedule_changes_the_answer(seed, monkeypatch):
    rng = random.Random(seed)

    def choose(problem):
        return replace(
            choose_schedule(problem),
            channels=rng.choice([3, 11]),
            packed=not problem.layer.is_flat or seed % 4 == 0,
            unroll=rng.choice([1, 2, 3]),
            filter_blocks=rng.choice([1, 3, 100]),
            filters_first=rng.random() < 0.5,
            chunks=rng.choice([1, 64]),
        )

    monkeypatch.setattr(task, "choose_schedule", choose)
    layer = with_patterns(nn.Conv2d(11, 14, 1 + seed % 2 * 2), count=2)
    check(layer, rng, sides=(9, 30), storage=rng.choice(["auto", "block", "dense"]))


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_threads_share_each_cell_of_a_table_once(threads):
    for rows, cols in product([1, 2, 7, 70], [1, 3, 8]):
        chunks = share_table(rows, cols, threads)
        cells = [(row, col) for row, first, last in chunks for col in range(first, last)]
        assert sorted(cells) == list(product(range(rows), range(cols)))
    assert share_table(3, 4, 2) == [(0, 0, 4), (2, 0, 2), (1, 0, 4), (2, 2, 4)]
