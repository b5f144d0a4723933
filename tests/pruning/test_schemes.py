import itertools
from collections import Counter

import pytest
import torch

from cocolab.pruning.patterns import PCONV, most_frequent
from cocolab.pruning.schemes import Blocks, Kernels, largest


def random(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("entries", range(1, 10))
def test_frequent_patterns_are_those_that_a_plain_count_finds(entries):
    layers = [random(6, 5, 3, 3), random(9, 6, 3, 3).flip(2)]
    votes = Counter()
    for kernel in itertools.chain(*(layer.reshape(-1, 9).tolist() for layer in layers)):
        others = sorted((p for p in range(9) if p != 4), key=lambda p: -kernel[p])
        votes[tuple(sorted([4, *others[: entries - 1]]))] += 1
    expected = sorted(votes, key=lambda pattern: (-votes[pattern], pattern))[:6]
    assert list(most_frequent(layers, 6, entries)) == expected


def test_absent_kernels_have_no_vote():
    scores = torch.zeros(10, 1, 3, 3)
    scores[0, 0, 2] = 1
    assert most_frequent([scores], 8, 4) == ((4, 6, 7, 8),)


def test_kernels_is_the_exact_projection():
    scores = random(2, 3, 3, 3)
    kernels = scores.reshape(6, 9).tolist()
    best = max(
        sum(kernel[p] for kernel, pattern in zip(kept, patterns, strict=True) for p in pattern)
        for kept in itertools.combinations(kernels, 3)
        for patterns in itertools.product(PCONV, repeat=3)
    )
    mask = Kernels(PCONV, 2)(scores, scores)
    assert mask.sum() == 12
    assert scores[mask].sum() == pytest.approx(best)


@pytest.mark.parametrize("shape", [(8, 6), (10, 7), (3, 9, 1, 1), (9, 4, 1)])
@pytest.mark.parametrize("block", [(1, 1), (4, 1), (4, 3), (64, 1)])
def test_the_best_whole_blocks_stay(shape, block):
    scores = random(*shape)
    mask = Blocks(*block, 2.6)(scores, scores)

    def tiles(tensor):
        strips = tensor.flatten(1).split(block[0])
        return [tile for strip in strips for tile in strip.split(block[1], dim=1)]

    assert all(tile.all() or not tile.any() for tile in tiles(mask))
    ranked = sorted(zip(tiles(scores), tiles(mask), strict=True), key=lambda pair: -pair[0].mean())
    kept = [bool(tile.all()) for _, tile in ranked]
    assert kept == sorted(kept, reverse=True)
    assert abs(mask.sum() - scores.numel() / 2.6) <= tiles(mask)[0].numel() / 2


def test_ties_keep_the_count_exact():
    assert largest(torch.tensor([1.0, 2, 1, 1]), 2).tolist() == [True, True, False, False]
