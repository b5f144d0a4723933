import copy
import random
import warnings
from functools import partial

import pytest
import torch

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.measure.timing import clearly_faster
from cocolab.support.progress import listening
from cocolab.tuning import layer_timer, without_records
from cocolab.tuning.history import read_history
from cocolab.tuning.tuner import Tuner
from tests.support import assert_matches
from tests.tuning.support import pointwise, schedule_of, tuned

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")


def test_the_faster_schedule_is_found_within_the_budget_and_used_ever_after(machine):
    assert not schedule_of(tuned(0)).packed
    fast = tuned(4)
    (report,) = fast.tuning
    assert schedule_of(fast).packed and report.kept_ms < 0.6 * report.default_ms
    assert report.seconds < 4.5 and report.curve()[-1][1] < report.curve()[0][1]
    assert_matches(fast(pointwise()[1]), pointwise()[0](pointwise()[1]))
    assert len(read_history()) == report.trials

    for seconds in (0, 4):
        again = tuned(seconds)
        assert schedule_of(again) == schedule_of(fast) and not again.tuning
    with without_records():
        assert not schedule_of(tuned(0)).packed
    assert tuned(5).tuning


def test_a_confirmed_schedule_outlives_a_later_search_that_finds_nothing(machine):
    found = schedule_of(tuned(4))
    machine.cost = lambda kernel, company: 1
    assert found.packed and schedule_of(tuned(5)) == schedule_of(tuned(0)) == found


def test_a_layer_whose_turn_never_came_is_not_recorded_as_tuned(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Tuner, "_search", lambda *_: None)
        assert not tuned(4).tuning[0].trials
    assert schedule_of(tuned(4)).packed


def test_equal_layers_are_tuned_once(machine):
    fast = tuned(8, layers=3)
    (outcome,) = fast.tuning[0].outcomes
    assert outcome.layers == ("0", "1", "2")
    assert [layer.schedule for layer in fast.layers] == [outcome.kept] * 3 != [outcome.default] * 3


def test_a_winner_that_loses_in_the_whole_network_is_not_kept(machine):
    machine.cost = lambda kernel, company: (0.5, 2)[len(company) > 1] if kernel.packed else 1
    fast = tuned(layers=2)
    assert min(trial.ratio for trial in fast.tuning[0].outcomes[0].trials) < 0.6
    assert not schedule_of(fast).packed and not schedule_of(tuned(0, layers=2)).packed


def test_a_lucky_schedule_is_not_kept(machine):
    machine.cost = lambda kernel, company: 0.5 if kernel.packed and machine.now < 2.3 else 1
    (outcome,) = tuned().tuning[0].outcomes
    assert outcome.trials[-1].best < 0.8 and outcome.kept == outcome.default


def test_a_gain_must_be_larger_than_the_noise():
    draw = random.Random(1)
    noise = [draw.gauss(0, 1) for _ in range(10)]
    noise += [-value for value in noise]
    assert clearly_faster([0.95 + 0.01 * value for value in noise], [1] * 20)
    assert not clearly_faster([0.95 + 0.2 * value for value in noise], [1] * 20)
    assert not clearly_faster([0.995] * 20, [1] * 20)


def test_a_schedule_with_a_wrong_answer_is_never_kept(machine, monkeypatch):
    steps = layer_timer.convolution_steps

    def faulty(layer, storage, bias, *rest):
        return steps(layer, storage, bias + 0.01 * layer.schedule.packed, *rest)

    monkeypatch.setattr(layer_timer, "convolution_steps", faulty)
    with pytest.warns(CocolabWarning, match="another answer"):
        assert not schedule_of(tuned()).packed


def test_on_a_busy_machine_nothing_is_tuned_or_recorded(machine, busy_machine):
    tune = partial(cocolab.compile, *pointwise(), tune=1, threads=2, simplify=False)
    with pytest.warns(CocolabWarning, match="too busy to time"):
        assert not tune().tuning
    assert not read_history()
    busy_machine()
    assert tune().tuning


def test_one_thread_is_tuned_by_its_own_clock_on_a_busy_machine(machine, busy_machine):
    machine.own_share = 0.6
    assert schedule_of(tuned(4)).packed


def test_a_core_that_changes_its_pace_is_reported(machine):
    def cost(kernel, company):
        machine.reference_seconds = 2e-4
        return 1

    machine.cost = cost
    with pytest.warns(CocolabWarning, match="cold"):
        tuned(1)


def test_only_the_example_is_tuned_and_only_by_compile(machine, tmp_path, monkeypatch):
    fast = tuned()
    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco", threads=1)
    assert schedule_of(loaded) == schedule_of(fast)

    monkeypatch.setattr("cocolab.compiler.cpu.backend.tune", lambda *_: pytest.fail("it tuned"))
    cocolab.load(tmp_path / "net.coco", threads=2)
    for network in (fast, copy.deepcopy(fast)):
        network(torch.randn(1, 2, 3, 2))


def test_a_cancelled_search_leaves_no_record(machine):
    def listener(progress):
        if machine.now > 1:
            raise KeyboardInterrupt

    with listening(listener), pytest.raises(KeyboardInterrupt):
        tuned()
    assert machine.now < 1.2 and tuned().tuning


def test_code_for_another_processor_is_not_tuned(monkeypatch):
    monkeypatch.setattr("cocolab.kernels.targets.Target.runs_here", False)
    with pytest.warns(CocolabWarning, match="cannot tune"):
        assert not tuned(target="neon").tuning


@pytest.mark.parametrize("seconds", [-1, True, "60", float("nan"), float("inf")])
def test_a_wrong_budget_is_refused(seconds):
    with pytest.raises(cocolab.Error, match="tune must be a number of seconds"):
        tuned(seconds)


def test_the_command_tunes_once_and_compares(machine, cli, tmp_path):
    warnings.simplefilter("ignore")  # that the network is untrained, and the recipe misses it
    factory = tmp_path / "net.py"
    factory.write_text("from torch import nn\ndef make(): return nn.Conv2d(2, 2, 1).eval()\n")
    command = "tune", f"{factory}:make", "--shape", "1,2,2,2", "--seconds", 4, "--rounds", 2
    command += "--threads", 1
    outputs = [cli(*command, *more) for more in ([], [], ["--again"])]
    assert [code for code, _, _ in outputs] == [0] * 3
    assert ["packed=True" in out for _, out, _ in outputs] == [True, False, True]
    assert all("Untuned" in out for _, out, _ in outputs)
