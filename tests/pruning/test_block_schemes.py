"""The schemes "column-row" and "punched"."""

import math
from itertools import combinations, product

import pytest
import torch
from torch import nn

import cocolab
from cocolab import Recipe, prune
from cocolab.errors import CocolabWarning
from cocolab.pruning.schemes import ColumnsAndRows

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")
both_schemes = pytest.mark.parametrize("scheme", ["column-row", "punched"])


def tiles(shape, size):
    """Each as the set of its places."""
    sides = [
        [range(n)[i : i + k] for i in range(0, n, k)] for n, k in zip(shape, size, strict=True)
    ]
    return [set(product(*ranges)) for ranges in product(*sides)]


def best_by_trying_all(scores, pieces, count):
    unions = (set().union(*some) for some in combinations(pieces, count))
    return max(unions, key=lambda places: sum(scores[place] for place in places))


def best_by_mean(scores, pieces, wanted):
    ranked = sorted(filter(None, pieces), key=lambda p: -sum(scores[at] for at in p) / len(p))
    unions = (set().union(*ranked[:count]) for count in range(len(ranked) + 1))
    return min(unions, key=lambda places: abs(len(places) - wanted))


def places(mask):
    return set(map(tuple, mask.nonzero().tolist()))


def test_punched_is_the_nearest_weight_of_its_form():
    layer = nn.Conv1d(4, 4, 3).eval()
    pruned = prune(layer, Recipe(pointwise=3, block=(2, 2)), scheme="punched")
    scores = layer.weight.detach().square().numpy()
    assert places(pruned.weight) == best_by_trying_all(scores, tiles(scores.shape, (2, 2, 1)), 4)


@pytest.mark.parametrize("kernel", [(5,), (7, 7), (1, 3), (2, 2, 2)])
def test_punched_takes_any_kernel_and_ragged_edges(kernel):
    layer = getattr(nn, f"Conv{len(kernel)}d")(6, 11, kernel).eval()
    pruned = prune(layer, Recipe(pointwise=3, block=(8, 4)), scheme="punched")
    scores = layer.weight.detach().square().numpy()
    units = tiles(scores.shape, (8, 4, *[1] * len(kernel)))
    assert places(pruned.weight) == best_by_mean(scores, units, scores.size / 3)


def test_each_step_of_column_row_is_the_best_of_all():
    scores = torch.rand(4, 6)
    columns = best_by_trying_all(scores.numpy(), tiles((4, 6), (4, 1)), 3)
    rows = [piece & columns for piece in tiles((4, 6), (1, 6))]
    mask = ColumnsAndRows(4, 6, 1, 4)(scores, scores)
    assert places(mask) == best_by_trying_all(scores.numpy(), rows, 2)


@pytest.mark.parametrize("shape", [(16, 32), (19, 37), (10, 3, 5, 5), (3, 40)])
@pytest.mark.parametrize(("block", "run"), [((4, 16), 1), ((8, 5), 4), ((1, 1), 1)])
def test_column_row_leaves_a_dense_matrix_in_each_block(shape, block, run):
    weight, scheme = torch.randn(shape), ColumnsAndRows(*block, run, 3)
    mask, scores = scheme(weight, weight.square()), weight.square().flatten(1).numpy()
    wanted = scores.size / math.sqrt(3)
    columns = best_by_mean(scores, tiles(scores.shape, (block[0], 1)), wanted)
    rows = [piece & columns for piece in tiles(scores.shape, (run, block[1]))]
    kept = places(mask.flatten(1))
    assert kept == best_by_mean(scores, rows, scores.size / 3)
    for tile in tiles(scores.shape, block):
        left = tile & kept
        assert left == set(product({row for row, _ in left}, {column for _, column in left}))
    assert torch.equal(scheme(weight * mask, weight.square() * mask), mask)


def mixed():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(2)),
        *(nn.Conv1d(16, 16, 2), nn.Flatten(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 4)),
    ).eval()


def shares(model):
    return [float(mask.float().mean()) for mask in cocolab.masks(model).values()]


@both_schemes
@pytest.mark.parametrize("method", ["magnitude", "calibrate", "admm", "data-free"])
def test_every_method_keeps_the_recipes_shares_in_runs_of_four_filters(scheme, method):
    x = torch.randn(16, 3, 8, 8)
    given = {"example": x, "steps": 1, "samples": 4} if method == "data-free" else {"data": x}
    pruned = prune(
        mixed(), Recipe(pointwise=4, connectivity=2), scheme=scheme, method=method, **given
    )
    assert shares(pruned) == pytest.approx([1 / 4, 2 / 9, 1 / 4, 1 / 4, 1], abs=0.04)
    for mask in cocolab.masks(pruned).values():
        assert torch.equal(mask, mask[::4].repeat_interleave(4, dim=0))


@both_schemes
def test_a_global_allocation_keeps_the_flops(scheme):
    model, x = mixed(), torch.randn(24, 3, 8, 8)
    even, spread = (
        prune(model, Recipe(pointwise=4, allocation=how), scheme=scheme, data=x, method="magnitude")
        for how in ("uniform", "global")
    )
    assert shares(spread) != shares(even)
    assert cocolab.flops(spread, x[:1]) == pytest.approx(cocolab.flops(even, x[:1]), rel=0.08)


@both_schemes
def test_admm_resumes_with_the_scheme(scheme):
    model, recipe = mixed(), Recipe(pointwise=4)
    wanted = prune(model, recipe, scheme=scheme)
    admm = cocolab.Admm(model, recipe, scheme=scheme)
    admm.load_state_dict(admm.state_dict())
    admm.finish()
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())


def test_the_other_schemes_still_leave_other_kernel_sizes_dense():
    with pytest.warns(CocolabWarning, match="scheme='punched'"):
        pruned = prune(mixed(), Recipe(pointwise=4), scheme="block", example=torch.ones(1, 3, 8, 8))
    assert shares(pruned)[0] == shares(pruned)[2] == 1
