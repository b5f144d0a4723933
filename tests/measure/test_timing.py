import itertools
import math

import pytest
import torch

from cocolab.measure import timing
from cocolab.measure.agreement import WrongAnswerError, check_answer, relative_error


def test_contenders_take_turns_and_are_timed_apart(monkeypatch):
    calls, clock = [], [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def run():
            calls.append(name)
            clock[0] += seconds

        return run

    times = timing.race({"a": contender("a", 0.03), "b": contender("b", 0.5)}, rounds=3)
    assert [name for name, _ in itertools.groupby(calls)] == ["a", "b"] * 4
    assert times["a"].rounds == pytest.approx([30] * 3)
    assert times["b"].rounds == pytest.approx([500] * 3)


def test_median_and_spread():
    taken = timing.Timing((5, 1, 100, 2, 3))
    assert (taken.median, taken.spread) == (3, 3)
    assert taken.unsteady
    assert not timing.Timing((10, 11, 100, 9, 10)).unsteady


def test_a_wrong_answer_cannot_pass_the_check():
    wanted = torch.tensor([1.0, -4])
    assert relative_error([wanted.numpy() + 1], wanted) == 0.25
    assert relative_error(torch.tensor([1, math.nan]), wanted) == math.inf
    assert relative_error(wanted[None], wanted) == math.inf
    assert check_answer("it", wanted * 0, wanted * 0) == 0
    with pytest.raises(WrongAnswerError, match="a rival"):
        check_answer("a rival", wanted + 0.001, wanted)
