"""`fit`, with a latency that charges each layer a known price for each weight."""

import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.explore.budget import search
from cocolab.explore.budget.choice import DENSE
from cocolab.explore.budget.measured_latency import MeasuredLatency
from cocolab.explore.budget.option_times import OptionTimes
from cocolab.explore.budget.records import Records
from cocolab.explore.budget.space import Family, Space
from cocolab.measure.metrics import higher_is_better
from cocolab.measure.timing import Timing
from tests.support import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")
PRICES = {"1": 1e-3, "3": 1e-2}  # milliseconds
DENSE_MS = 16 * 16 * 9 * sum(PRICES.values())


def times(network):
    return {name: p * int(network[int(name)].weight.count_nonzero()) for name, p in PRICES.items()}


@pytest.fixture
def task():
    torch.manual_seed(0)
    middle = [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
    data = torch.randn(64, 3, 10, 10)
    return nn.Sequential(nn.Conv2d(3, 16, 5), *middle).eval(), data[:1], data


@pytest.fixture
def priced(monkeypatch):
    def row_times(timer, network):
        weights = network.graph.constants
        return [(k, p * int(weights[f"{k}.weight"].count_nonzero())) for k, p in PRICES.items()]

    def race(timer, *networks, rounds=1):
        return [Timing((sum(ms for _, ms in row_times(timer, each)),)) for each in networks]

    monkeypatch.setattr(MeasuredLatency, "_row_times", row_times)
    monkeypatch.setattr(MeasuredLatency, "race", race)
    monkeypatch.setattr(MeasuredLatency, "profiles", 1)


def timer_for(model, example):
    space = Space(model, example, cocolab.Recipe(), "pattern", [Family("pruned", "pattern")])
    return MeasuredLatency(space, Flags(threads=1))


def test_it_meets_the_budget_by_pruning_the_dear_layer(task, priced):
    model, example, _ = task
    pruned = cocolab.prune(model, cocolab.fit(*task, latency_ms=DENSE_MS / 3), example=example)
    assert 0.9 * DENSE_MS / 3 <= sum(times(pruned).values()) <= DENSE_MS / 3
    assert pruned[1].weight.count_nonzero() > 2 * pruned[3].weight.count_nonzero()


def test_it_meets_the_budget_under_the_winograd_scheme(task, priced):
    model, example, data = task
    recipe = cocolab.fit(model, example, data[:16], latency_ms=DENSE_MS / 2, scheme="winograd")
    pruned = cocolab.prune(model, recipe, scheme="winograd", example=example)
    assert pruned[3].square == 2
    assert 0.9 * DENSE_MS / 2 <= sum(times(pruned).values()) <= DENSE_MS / 2


def test_the_users_metric_judges_the_last_two(task, priced):
    @higher_is_better
    def perverse(outputs, targets):
        return (outputs - targets).square().mean()

    recipe = cocolab.fit(*task, latency_ms=DENSE_MS / 3, metric=perverse)
    assert recipe.layers["1"] == recipe.layers["3"]


def test_a_budget_out_of_reach_states_the_best_possible(task, priced):
    best = DENSE_MS / 2.25 / 8  # a layer of 16 channels keeps at least one kernel in 8
    with pytest.raises(cocolab.Error, match=f"best possible on this machine is {best:.3g} ms"):
        cocolab.fit(*task, latency_ms=best / 2)


def test_a_budget_that_the_dense_network_meets_prunes_nothing(task):
    model, example, _ = task
    recipe = cocolab.fit(*task, latency_ms=1e6, threads=1)
    assert cocolab.sparsity(cocolab.prune(model, recipe, example=example)) == 0


def test_every_layer_finds_its_time_in_a_real_profile(task):
    menu = OptionTimes(timer_for(*task[:2]), DENSE, ["float32"], [0.3], Records()).menu()
    assert list(menu.options) == ["0", *PRICES]
    assert all(option.time > 0 for own in menu.options.values() for option in own)


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "5", True, None])
def test_a_budget_must_be_a_positive_number(task, budget):
    with pytest.raises(cocolab.Error, match="latency_ms"):
        cocolab.fit(*task, latency_ms=budget)


def test_a_fixed_layer_is_pruned_just_as_the_recipe_says(task, priced):
    model, example, _ = task
    given = cocolab.Recipe(layers={"1": {"entries": 6}})
    recipe = cocolab.fit(*task, latency_ms=DENSE_MS / 3, recipe=given)
    assert cocolab.Recipe.from_json(recipe.to_json()) == recipe
    assert cocolab.prune(model, recipe, example=example)[1].weight.count_nonzero() == 16 * 16 * 6


def test_inference_mode_does_not_change_the_recipe(task, priced):
    with torch.inference_mode():
        inside = cocolab.fit(*task, latency_ms=DENSE_MS / 3)
    assert inside == cocolab.fit(*task, latency_ms=DENSE_MS / 3)


def test_labels_are_not_read_without_a_metric(task, priced):
    model, example, data = task
    model.append(Lambda(lambda _, x: (x, x.mean((2, 3))))).eval()
    recipe = cocolab.fit(model, example, (data, torch.arange(64)), latency_ms=DENSE_MS / 3)
    assert set(recipe.layers) == set(PRICES)


def test_the_matrices_of_attention_share_its_time(monkeypatch):
    parts = {"mix": nn.MultiheadAttention(16, 2, batch_first=True), "head": nn.Linear(16, 2)}
    model = Lambda(lambda m, x: m.head(m.mix(x, x, x)[0]), **parts).eval()
    example = torch.randn(1, 3, 16)
    monkeypatch.setattr(MeasuredLatency, "_row_times", lambda *_: [("mix", 3), ("softmax", 1)])
    timer = timer_for(model, example)
    assert list(timer.layer_ms(timer.network(DENSE)).values()) == [3, 1, 0]


def test_a_loss_judges_the_last_two_with_lower_for_better(task, priced):
    by_loss = cocolab.fit(*task, latency_ms=DENSE_MS / 3, metric=nn.functional.mse_loss)
    assert by_loss == cocolab.fit(*task, latency_ms=DENSE_MS / 3)
    assert by_loss.layers["1"] != by_loss.layers["3"]


def test_repeated_samples_are_not_both_fitted_to_and_judged_by(task):
    fitting, held_out = search._split(task[2].repeat_interleave(2, 0))
    both = torch.cat([torch.stack(fitting), *(inputs for inputs, _ in held_out)])
    assert len(both.unique(dim=0)) == len(both) == len(task[2])


def test_the_held_out_samples_are_of_every_class_even_if_those_take_turns(task):
    _, held_out = search._split((task[2], torch.arange(64) % 4))
    assert {int(label) for _, label in held_out} == {0, 1, 2, 3}


def test_int8_is_calibrated_on_the_data_that_fit_was_given(task, priced):
    model, example, _ = task
    recipe = cocolab.fit(*task, latency_ms=DENSE_MS / 3, precision="int8", threads=1)
    assert sum(times(cocolab.prune(model, recipe, example=example)).values()) <= DENSE_MS / 3
