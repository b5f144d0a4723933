import itertools

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab import Recipe
from cocolab.errors import CocolabWarning
from cocolab.pruning.allocation.levels import least_damage
from cocolab.pruning.allocation.sensitivity import interpolated
from cocolab.zoo.cards import ModelCard, attach
from tests.support import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")
GLOBAL = Recipe(connectivity=2, allocation="global")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def two_branches():
    """Two layers of equal cost, of which one hardly matters."""
    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("loud", "quiet")}

    def forward(m, x):
        x = m.stem(x).relu()
        return m.loud(x) + 0.01 * m.quiet(x)

    return Lambda(forward, stem=nn.Conv2d(3, 16, 5), **layers).eval(), torch.randn(96, 3, 10, 10)


def error(pruned, model):
    x = torch.randn(64, 3, 10, 10, generator=torch.Generator().manual_seed(1))
    return float((pruned(x) - model(x)).square().mean())


def test_the_same_flops_go_where_they_matter():
    model, data = two_branches()
    spread = cocolab.prune(model, GLOBAL, data=data)
    even = cocolab.prune(model, Recipe(connectivity=2), data=data)
    assert 0.93 < cocolab.flops(spread, data[:1]) / cocolab.flops(even, data[:1]) <= 1.001
    assert spread.loud.weight.count_nonzero() > 3 * spread.quiet.weight.count_nonzero()
    assert error(spread, model) < 0.8 * error(even, model)


def test_a_named_layer_keeps_its_own_rate():
    model, data = two_branches()
    recipe = Recipe(connectivity=2, allocation="global", layers={"quiet": {"connectivity": 1}})
    pruned = cocolab.prune(model, recipe, data=data)
    assert pruned.quiet.weight.count_nonzero() == 16 * 16 * 4
    assert pruned.loud.weight.count_nonzero() == 16 * 16 * 2


def test_without_data_the_weights_decide():
    model, data = two_branches()
    model.quiet.weight[:, 2:] *= 1e-3  # nearly all of it can go
    pruned = cocolab.prune(model, GLOBAL, example=data[:1])
    assert pruned.loud.weight.count_nonzero() > 2 * pruned.quiet.weight.count_nonzero()


def test_only_the_users_own_recipe_is_said_to_reach_little(recwarn):
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=p) for p in (1, 0, 0))).eval()
    model[1].weight[:, 1:] *= 1e-3
    model[2].weight[:, 1:] *= 1e-3
    mild = Recipe(entries=7, allocation="global")
    pruned = cocolab.prune(model, mild, example=torch.zeros(1, 8, 6, 6))
    assert pruned[0].weight.all()  # it has most of the work, and the allocation spared it
    assert not recwarn

    spared = Recipe(allocation="global", layers={"0": None})
    cocolab.prune(model, spared, example=torch.zeros(1, 8, 6, 6))
    assert [str(each.message)[:27] for each in recwarn] == ["The recipe reaches only 35%"]


def test_a_scheme_with_no_rates_is_refused():
    model, data = two_branches()
    with pytest.raises(cocolab.Error, match="does not follow"):
        cocolab.prune(model, GLOBAL, data=data, scheme=lambda weight, scores: weight > 0)


def test_damage_is_the_error_that_pruning_that_layer_really_causes():
    model, data = two_branches()
    table = cocolab.sensitivity(model, Recipe(), data=data)
    for name, rows in table.groupby("layer"):
        assert rows.damage.is_monotonic_increasing
        row = rows[np.isclose(rows.kept, 4 / 9)].iloc[0]
        alone = cocolab.prune(model, Recipe(layers={"*": None, name: row.fields}), data=data)
        half_relative_error = error(alone, model) / float(model(data).square().mean()) / 2
        assert row.damage == pytest.approx(half_relative_error, rel=0.4)
    assert set(table.layer) == {"loud", "quiet"}


@pytest.mark.parametrize("seed", range(20))
def test_the_greedy_choice_is_within_budget_and_near_the_best(seed):
    rng, shares = np.random.default_rng(seed), np.linspace(1, 0.1, 8)
    costs = {name: shares * rng.uniform(1, 3) for name in "abcd"}
    damages = {name: (1 / shares - 1) * rng.uniform(1, 9) for name in costs}
    budget = sum(cost[0] for cost in costs.values()) / 2

    def total(table, levels):
        return sum(table[name][level] for name, level in zip(costs, levels, strict=True))

    affordable = (c for c in itertools.product(range(8), repeat=4) if total(costs, c) <= budget)
    chosen = least_damage(costs, damages, budget).values()
    assert total(costs, chosen) <= budget
    assert total(damages, chosen) <= 1.1 * min(total(damages, each) for each in affordable)


def test_calibration_keeps_the_filters_that_later_layers_listen_to():
    model = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 1)).eval()
    model[1].weight[:, :4] *= 1e-3
    pruned = cocolab.prune(model, Recipe(pointwise=2), data=torch.randn(256, 16))
    assert pruned[0].weight[4:].count_nonzero() > 8 * pruned[0].weight[:4].count_nonzero()


@pytest.mark.parametrize("scheme", ["filter", "channel", "block", "column"])
@pytest.mark.parametrize("entries", [2, 4])
def test_a_coarse_scheme_keeps_some_of_each_layer_and_no_more_flops(scheme, entries):
    def kept(allocation):
        recipe = Recipe(entries=entries, block=(16, 16), allocation=allocation)
        pruned = cocolab.prune(model, recipe, data=data[:12], method="magnitude", scheme=scheme)
        return sum(int(layer.weight.count_nonzero()) for layer in (pruned[0].loud, pruned[0].quiet))

    model, data = two_branches()
    model = nn.Sequential(model, nn.Conv2d(16, 2, 1)).eval()
    assert 0.85 * kept("uniform") <= kept("global") <= kept("uniform")


def test_inference_mode_does_not_change_the_damage():
    model, data = two_branches()
    with torch.inference_mode():
        inside = cocolab.sensitivity(model, Recipe(), data=data[:12].clone())
    assert inside.equals(cocolab.sensitivity(model, Recipe(), data=data[:12]))


def test_an_output_may_be_a_single_number():
    model, data = two_branches()
    model = Lambda(lambda m, x: (y := m.body(x), y.square().mean()), body=model).eval()
    assert cocolab.sparsity(cocolab.prune(model, GLOBAL, data=data[:12])) > 0.5


def test_answers_with_no_gradient_are_not_taken_for_no_damage():
    model, data = two_branches()
    model = Lambda(lambda m, x: m.body(x).argmax(1), body=model).eval()
    with pytest.warns(CocolabWarning, match="judged from the weights"):
        assert cocolab.sensitivity(model, Recipe(), data=data[:12]).damage.max() > 0.1


def test_sensitivity_refuses_what_prune_refuses():
    model, data = two_branches()
    with pytest.raises(cocolab.Error, match="matches no layer"):
        cocolab.sensitivity(model, Recipe(layers={"lowd": None}), data=data)
    with pytest.raises(cocolab.Error, match="data holds NaN"):
        cocolab.sensitivity(model, Recipe(), data=data * torch.nan)
    model.loud.weight[0] = torch.nan
    with pytest.raises(cocolab.Error, match="NaN or infinite weights"):
        cocolab.sensitivity(model, Recipe(), data=data)


@pytest.mark.parametrize("offset", [0, 30])
def test_two_outputs_of_a_regression_are_judged_by_squared_error(offset):
    """As logits, outputs that move together, or that lie far apart, would hide all damage."""
    parts = {name: nn.Linear(32, 32) for name in ("loud", "quiet")}

    def forward(m, x):
        both, apart = m.head(m.loud(x)), 0.05 * m.head(m.quiet(x))
        return torch.cat([both + apart + offset, both - apart], dim=1)

    model, data = Lambda(forward, head=nn.Linear(32, 1), **parts), torch.randn(768, 32)
    table = cocolab.sensitivity(model, Recipe(pointwise=4), data=data)
    at_4 = table[np.isclose(table.kept, 1 / 4)].set_index("layer").damage
    assert at_4["loud"] > 20 * at_4["quiet"]
    alone = cocolab.prune(model, Recipe(pointwise=4, layers={"quiet": None}), data=data)
    real = (alone(data) - model(data)).square().mean() / model(data).square().mean() / 2
    assert float(real) / 4 < at_4["loud"] < 4 * float(real)
    spread = cocolab.prune(model, Recipe(pointwise=2, allocation="global"), data=data)
    assert spread.loud.weight.count_nonzero() > 2 * spread.quiet.weight.count_nonzero()


def test_a_network_that_names_its_classes_is_judged_by_its_probabilities():
    """Moving both logits together changes no probability, so `loud` does no damage."""

    def forward(m, x):
        both, apart = m.head(m.loud(x)), 0.05 * m.head(m.quiet(x))
        return torch.cat([both + apart, both - apart], dim=1)

    parts = {name: nn.Linear(32, 32) for name in ("loud", "quiet")}
    model = Lambda(forward, head=nn.Linear(32, 1), **parts)
    attach(model, ModelCard("pets", class_names=("cat", "dog")))
    table = cocolab.sensitivity(model, Recipe(pointwise=4), data=torch.randn(96, 32))
    at_4 = table[np.isclose(table.kept, 1 / 4)].set_index("layer").damage
    assert at_4["loud"] < at_4["quiet"] / 20


def test_damage_between_a_free_rate_and_a_ruinous_one_is_not_taken_to_be_small():
    lighter, between = interpolated([0.9, 0.5], {0.75: 1e-12, 0.25: 0.1})
    assert lighter < 1e-12 and 0.005 < between < 0.1
