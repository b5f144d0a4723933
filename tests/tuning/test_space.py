import random
import statistics
from dataclasses import replace

import pytest
import torch
from torch import nn

import cocolab
from cocolab.kernels.convolution.direct_method import LARGEST_PATCH
from cocolab.kernels.convolution.patch import Patch
from cocolab.tuning.estimator import Estimator
from cocolab.tuning.genetic import Genetic
from cocolab.tuning.layer_timer import LayerTimer
from cocolab.tuning.space import Space
from tests.tuning.support import tasks_of


def space_of(*layers, side=9, recipe=None, **flags):
    model = nn.Sequential(*layers).eval()
    example = torch.randn(1, layers[0].in_channels, side, side)
    if recipe is not None:
        model = cocolab.prune(model, recipe, example=example)
    return Space(tasks_of(model, example, **flags)[0])


def patterned(channels=7, side=9, **flags):
    layers = nn.Conv2d(channels, 10, 3, padding=1), nn.ReLU()
    return space_of(*layers, side=side, recipe=cocolab.Recipe(patterns=3), **flags)


def drawn(space, count):
    draw = random.Random(0)
    pick = lambda gene, value, options: draw.choice(options)  # noqa: E731
    return [space.settle(space.task.default, pick) for _ in range(count)]


SPACES = {
    "patterns": lambda: patterned(threads=2),
    "pooled": lambda: space_of(nn.Conv2d(3, 5, 3, padding=1), nn.MaxPool2d(2), side=16),
    "pointwise": lambda: space_of(nn.Conv2d(13, 9, 1), threads=3),
    "depthwise": lambda: space_of(nn.Conv2d(5, 5, 3, 2, 1, groups=5), side=19, threads=2),
    "grouped": lambda: space_of(nn.Conv2d(6, 10, (1, 3), 2, groups=2), side=15),
}


@pytest.mark.parametrize("kind", SPACES)
def test_any_legal_schedule_gives_the_answer_of_the_default(kind):
    space = SPACES[kind]()
    wanted = LayerTimer(space.task, space.task.default).answer()
    for schedule in drawn(space, 6):
        assert schedule in space
        assert LayerTimer(space.task, schedule).gives(wanted), schedule


def test_no_patch_outgrows_its_indices():
    space = patterned(channels=2048)
    sizes = [
        s.channels * Patch.under(space.task.layer.windows, s.rows, s.cols).cells
        for s in drawn(space, 200)
        if s.method != "winograd"
    ]
    assert LARGEST_PATCH / 2 < max(sizes) <= LARGEST_PATCH


@pytest.mark.parametrize(
    ("flags", "gene", "values"),
    [
        ({}, "method", {"direct", "taps", "with_zeros", "winograd"}),
        ({"fast_math": False}, "method", {"direct", "taps", "with_zeros"}),
        ({"storage": "fkw"}, "method", {"direct"}),
        ({"reorder": False}, "reorder", {False}),
        ({"reuse_loads": False}, "live_taps", {1}),
        ({}, "packed", {True}),
    ],
)
def test_the_flags_bound_the_space(flags, gene, values):
    assert {getattr(schedule, gene) for schedule in drawn(patterned(**flags), 60)} == values


def test_the_search_beats_as_many_random_trials():
    space = patterned(channels=64, side=56, threads=2)
    default = space.task.default

    def ratio(s):
        distance = abs(s.rows - 3) + abs(s.cols - 2) + abs(s.channels - 8) / 8
        return 1 + 0.05 * (distance + s.filter_blocks + 3 * (s.method != "direct") + 4 / s.chunks)

    def best(seed):
        genetic = Genetic(space)
        genetic._random.seed(seed)
        for _ in range(20):
            for schedule in genetic.generation([]):
                genetic.tell(schedule, ratio(schedule) / ratio(default))
        return ratio(genetic.best)

    assert statistics.median(map(best, range(5))) < min(map(ratio, [default, *drawn(space, 60)]))


def test_the_estimator_carries_observations_to_a_new_layer():
    old, new = (space_of(nn.Conv2d(channels, 16, 1), side=20) for channels in (24, 40))
    for gain in (0.7, 1.4):
        earlier, later = Estimator(old), Estimator(new)
        later.fit([], [earlier.observation(s, gain if s.packed else 1) for s in drawn(old, 60)])
        assert (later.predict(replace(new.task.default, packed=True)) < 0) == (gain < 1)
