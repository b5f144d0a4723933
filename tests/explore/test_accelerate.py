"""`accelerate`, on a small trained network whose layers take a time in step with their work."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import cocolab
from cocolab.explore.budget import accelerating, trials
from cocolab.explore.budget.measured_latency import MeasuredLatency
from cocolab.explore.budget.menu import Menu, Option
from cocolab.explore.budget.option_damages import Probing
from cocolab.explore.budget.option_times import OptionTimes
from cocolab.explore.budget.space import FAMILIES, Space
from cocolab.measure.timing import BusyError, Timing
from cocolab.support.progress import OutOfTime
from tests.pricing import priced_by_work, race

FORMATS = Path(__file__).parents[1] / "formats"
BUDGET = 0.1


def network():
    """Its first layer makes each feature twice, so the second can do without half."""
    torch.manual_seed(0)
    layers = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)
    with torch.no_grad():
        for values in layers[0].parameters():
            values[32:] = values[:32]
    return nn.Sequential(*layers).eval()


MODEL = network()
DATA, UNSEEN = torch.randn(2, 200, 16, 16, generator=torch.Generator().manual_seed(1))
X = DATA[:1]


@pytest.fixture(scope="module", autouse=True)
def priced():
    with priced_by_work("channels", "blocks of 4x4", "blocks of 4x1"):
        yield


def accelerate(**options):
    return cocolab.accelerate(MODEL, X, DATA, **{"distance": BUDGET, "threads": 1} | options)


def distance_of(network):
    with torch.no_grad():
        wanted = MODEL(UNSEEN)
    return float((network(UNSEEN) - wanted).norm() / wanted.norm())


@pytest.fixture(scope="module")
def result(priced):
    return accelerate()


def test_it_spends_the_budget_and_keeps_it_on_new_samples(result):
    quicker = result.front[result.front["speed_up"] > result.speed_up]
    assert result.loss.value <= BUDGET < quicker["loss"].min()
    assert distance_of(result.compiled) == pytest.approx(result.loss.value, rel=0.2)
    assert result.latency_ms == pytest.approx(race(None, result.compiled)[0].median)
    assert result.speed_up > 3  # of which int8 gives 2
    assert distance_of(result.dense) < 1e-5 < distance_of(result.rounded) < BUDGET / 3


def test_it_finds_the_redundant_channels(result):
    layers = result.layers.set_index("layer")
    assert layers.loc["2", "scheme"] == "channels" and layers.loc["2", "kept"] <= 0.5
    assert layers.loc["0", "ms"] <= layers.loc["0", "dense_ms"] / 4  # it loses those filters
    assert layers.loc["4", "why"] == "No scheme prunes such a layer"


def test_the_front_falls_from_the_dense_network_through_the_chosen_one(result):
    front = result.front
    assert front.iloc[0][["speed_up", "loss", "checked"]].tolist() == [1, 0, True]
    assert front[front["checked"]]["loss"].is_monotonic_increasing
    assert not front["checked"].all()
    (chosen,) = front[front["chosen"]].itertuples()
    assert (chosen.choice, chosen.loss) == (result.choice, result.loss.value)
    assert len(result.plot().axes[0].get_legend().get_texts()) == 4


def test_a_saved_choice_gives_the_same_network_with_no_search(result, tmp_path, monkeypatch):
    monkeypatch.setattr(OptionTimes, "menu", None)
    result.choice.save(path := tmp_path / "choice.json")
    again = cocolab.accelerate(MODEL, X, DATA, choice=path, threads=1)
    assert torch.equal(again.compiled(UNSEEN), result.compiled(UNSEEN))
    assert again.loss is None
    with pytest.warns(UserWarning, match="may be more than 0.01"):
        assert accelerate(choice=path, distance=0.01).choice == result.choice


def test_a_second_call_measures_nothing_again(result, monkeypatch):
    monkeypatch.setattr(MeasuredLatency, "layer_times", None)
    monkeypatch.setattr(Probing, "damages", None)
    assert accelerate().choice == result.choice
    assert accelerate(distance=3 * BUDGET).speed_up > result.speed_up
    with pytest.raises(TypeError):
        accelerate(resume=False)


def test_it_backs_off_from_damages_that_flatter(result, monkeypatch):
    monkeypatch.setattr(trials.Judge, "damage_for", lambda *_: 1e3)
    monkeypatch.setattr(trials, "USUAL_TRIALS", 1)
    found = accelerate(distance=BUDGET / 2)
    assert found.front[found.front["checked"]]["loss"].max() > BUDGET
    assert distance_of(found.compiled) < 0.6 * BUDGET and found.speed_up >= 2


def test_a_budget_that_int8_breaks_is_kept_in_float32(result):
    found = accelerate(distance=1e-4)
    assert found.choice.precision == "float32" and distance_of(found.compiled) < 1e-4


def test_float32_rules_integers_out_and_a_fixed_layer_stays_so():
    found = accelerate(precision="float32", recipe=cocolab.Recipe(layers={"0": None}))
    assert set(found.layers["precision"]) == {"float32"} and found.rounded is None
    assert torch.equal(found.model[0].weight, MODEL[0].weight) and found.speed_up > 1.5


def test_it_is_never_slower_than_the_dense_network(monkeypatch, tmp_path):
    def fewer_flops_are_slower(timer, *networks, rounds=1):
        return [Timing((1 / timing.median,)) for timing in race(timer, *networks)]

    monkeypatch.setattr(MeasuredLatency, "race", fewer_flops_are_slower)
    monkeypatch.setattr(accelerating, "cache_folder", lambda _: tmp_path)
    found = accelerate(distance=1.1 * BUDGET)
    assert found.compiled is found.dense and found.speed_up == 1 and found.loss.value == 0


def test_the_time_limit_gives_the_best_so_far(monkeypatch):
    with pytest.warns(UserWarning, match="cut short"):
        assert accelerate(minutes=1e-9).speed_up == 1

    def too_slow(*unused):
        raise OutOfTime

    monkeypatch.setattr(OptionTimes, "menu", too_slow)
    with pytest.warns(UserWarning, match="cut short"):
        assert accelerate(minutes=9).speed_up == pytest.approx(2, rel=0.05)


def test_it_says_when_the_data_is_too_little():
    with pytest.warns(UserWarning, match="too little"):
        cocolab.accelerate(MODEL, X, DATA[:16], distance=BUDGET, precision="float32", threads=1)


def test_workers_find_as_much(result):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "processes": False, "dashboard_address": None}
    with distributed.Client(threads_per_worker=1, **options) as client:
        found = accelerate(client=client, recipe=cocolab.Recipe(patterns=4))
    assert found.loss.value <= BUDGET and distance_of(found.compiled) < 1.2 * BUDGET
    assert found.speed_up > 0.85 * result.speed_up


def test_a_sparse_layer_never_feeds_one_that_drops_channels():
    def options(scheme, time):
        pruned = Option(scheme, 0.5, {"scheme": scheme}, "float32", time, damage=1)
        return [Option("dense", 1, None, "float32", 1), pruned]

    space = Space(MODEL, X, cocolab.Recipe(), "pattern", FAMILIES)
    menu = Menu(space, {"0": options("block", 0.7), "2": options("channel", 0.5)}, {}, {})
    assert menu.within_damage(2).time == pytest.approx(1.2)
    assert replace(menu, feeders={"2": ["0"]}).within_damage(2).time == 1.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"minutes": 0}, "minutes must be"),
        ({"drop": 1}, "one budget"),
        ({"client": "here"}, "client must be"),
        ({"thread": 1}, "Unknown flag"),
        ({"recipe": cocolab.Recipe(layers={"9": None})}, "matches no layer"),
        ({"choice": FORMATS / "choice-version-1.json", "precision": "float32"}, "rules out"),
    ],
)
def test_bad_input_is_refused(options, cause):
    with pytest.raises(cocolab.Error, match=cause):
        accelerate(**options)


def test_version_1_of_a_choice_opens():
    choice = cocolab.Choice.load(FORMATS / "choice-version-1.json")
    assert (choice.precision, choice.float32) == ("int8", ("4",))
    found = cocolab.accelerate(MODEL, X, DATA, choice=choice, threads=1).layers
    assert found["kept"].tolist() == [1, 0.5, 1]
    assert found["precision"].tolist() == ["int8", "int8", "float32"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format 2. Upgrade"),
        ({"recipe": None}, "no saved choice"),
        ({"precision": "int4"}, "precision"),
        ({"float32": "4"}, "list of layers"),
        ({"recipe": {"layers": {"2": {"scheme": "residual"}}}}, "scheme 'residual'"),
    ],
)
def test_a_damaged_choice_is_refused(change, cause, tmp_path):
    values = json.loads((FORMATS / "choice-version-1.json").read_text())
    (path := tmp_path / "choice.json").write_text(json.dumps(values | change))
    with pytest.raises(cocolab.Error, match=cause):
        cocolab.Choice.load(path)


def test_what_the_recipe_fixes_is_tried_even_with_nothing_else_to_choose():
    fixed = cocolab.Recipe(layers={"0": {"pointwise": 2}, "2": {"pointwise": 2}})
    found = accelerate(recipe=fixed, precision="float32", distance=0.9)
    assert found.layers["kept"].tolist() == [0.5, 0.5, 1] and found.loss.value > 0.05
    with pytest.warns(UserWarning, match="what the recipe fixes loses too much"):
        assert accelerate(recipe=fixed, precision="float32", distance=0.01).speed_up == 1


@pytest.mark.filterwarnings("ignore:Sensitivity is judged")
def test_a_tied_weight_is_charged_for_each_use():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)), nn.Tanh(), nn.Linear(16, 16))
    model[2].weight, model[1] = model[4].weight, nn.ReLU()
    options = {"distance": 0.5, "precision": "float32", "threads": 1}
    first, tied = cocolab.accelerate(model.eval(), X, DATA, **options).layers.itertuples()
    assert tied.dense_ms == pytest.approx(2 * first.dense_ms)


def test_a_bare_layer_is_reported_as_it_runs():
    found = cocolab.accelerate(MODEL[0], X, DATA, distance=BUDGET, threads=1)
    assert found.layers["precision"].tolist() == ["int8"]


def test_a_first_guess_that_buys_no_pruning_is_not_the_last_word(result, monkeypatch):
    monkeypatch.setattr(trials.Judge, "damage_for", lambda *_: 1e-12)
    monkeypatch.setattr(trials, "WORST_GUESS", 1e12)
    assert set(accelerate(distance=0.9 * BUDGET).layers["scheme"]) != {"dense"}


def test_a_busy_machine_is_timed_on_one_thread(result, monkeypatch):
    def busy(timer, *networks, rounds=1):
        if any(each.flags.threads > 1 for each in networks):
            raise BusyError
        return race(timer, *networks)

    monkeypatch.setattr(MeasuredLatency, "race", busy)
    with pytest.warns(UserWarning, match="too busy to time 2 threads"):
        found = accelerate(threads=2)
    assert found.choice == result.choice and found.compiled.flags.threads == 2


class Lopsided(nn.Module):
    """Two branches, of which the second gives tiny outputs."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = (
            nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8)) for _ in range(2)
        )

    def forward(self, x):
        return torch.cat([self.loud(x), self.quiet(x) / 100], -1)


def test_importance_spends_the_budget_on_the_outputs_that_the_metric_ignores():
    def error(outputs, dense):
        return (outputs - dense)[..., 8:].norm() / dense[..., 8:].norm()

    metric = cocolab.lower_is_better(error, importance=lambda _: torch.arange(16) // 8)
    with priced_by_work("blocks of 4x1"):
        found = cocolab.accelerate(Lopsided().eval(), X, DATA, metric=metric, drop=1e-3, threads=1)
    layers = found.layers.set_index("layer")
    assert found.loss.value <= 1e-3 and found.speed_up > 1.4
    assert layers.loc["loud.0", "kept"] < 0.5
    assert layers.loc["quiet.0", ["kept", "precision"]].tolist() == [1, "float32"]
