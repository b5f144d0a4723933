"""The table's accounting, on trials whose scores and seconds are given."""

import math

import pytest

from cocolab.explore.wootz.training import Trained
from cocolab.explore.wootz.trials import Candidate, TrialLog

# As assembled and as tuned. The first three gain at most 0.1.
SCORES = [(0.4, 0.5), (0.5, 0.55), (0.5, 0.5), (0.6, 0.95), (0.65, 0.7), (0.85, 0.9)]


def log_for(*thresholds):
    candidates = [Candidate((n / 10,), n / 10) for n in range(len(SCORES))]
    log = TrialLog(candidates, [], list(thresholds), screens=True)
    log.pretrained[()] = Trained({}, 100.0)
    for scores in SCORES:
        if log.unmet:
            log.add(Trained({}, 10.0, *scores, 1.0))
    return log


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [
        (0.55, [2, 2, 122, 0.1, 0.55]),
        (0.7, [4, 4, 144, 0.3, 0.95]),
        (0.9, [6, 4, 146, 0.5, 0.9]),  # the fourth would have done, but is screened out
        (0.99, [6, 3, 136, math.nan, math.nan]),
    ],
)
def test_a_threshold_costs_the_same_alone_as_among_others(threshold, expected):
    for log in (log_for(threshold), log_for(0.55, 0.7, 0.9, 0.99)):
        assert list(log.summary(threshold).values()) == pytest.approx(expected, nan_ok=True)
        assert log.has_settled(threshold)


def test_a_search_does_not_speak_for_thresholds_that_needed_other_trials():
    assert not log_for(0.55).has_settled(0.9)
    assert not log_for(0.9).has_settled(0.7)
    assert log_for(0.9).has_settled(0.55)


def test_the_screen_tightens_as_better_starters_gain_less():
    scores = [(0.1, 0.6), (0.2, 0.6), (0.3, 0.6), (0.7, 0.75), (0.72, 0.76), (0.74, 0.77)]
    log = TrialLog([Candidate((n / 10,), n / 10) for n in range(9)], [], [0.8], screens=True)
    cutoffs = []
    for each in [*scores[:2], "out of memory", *scores[2:]]:
        log.add(each if isinstance(each, str) else Trained({}, 10.0, *each, 1.0))
        cutoffs.append(log.cutoff())
    assert cutoffs == pytest.approx([-math.inf] * 3 + [0.3, 0.4, 0.5, 0.75])
