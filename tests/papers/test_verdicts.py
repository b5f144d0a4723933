import csv
from dataclasses import replace
from pathlib import Path

import pytest

import cocolab
from cocolab.papers import typesetting
from cocolab.papers.published import PUBLISHED, Published
from cocolab.papers.verdicts import Claim

FOUR_TIMES = Published(
    "Paper", "Table 1", "net", "data", "pruned", "gain", 4, "x", "phone", "paper"
)
RATIO = Claim("x", neutral=1, tolerance=0.1, relative=True)
ABSOLUTE = Claim("x", tolerance=0.4)


@pytest.mark.parametrize(
    ("claim", "ours", "margin", "same_setup", "verdict"),
    [
        (RATIO, 4.2, 0.1, True, "reproduced"),
        (RATIO, 4.2, 0.3, True, "same trend"),
        (RATIO, 4, 0, False, "same trend"),
        (RATIO, 9, 0, True, "same trend"),
        (RATIO, 1.1, 0.2, True, "not reproduced"),
        (RATIO, 1, 0, False, "not reproduced"),
        (RATIO, 0.5, 0.1, False, "not reproduced"),
        (RATIO, 3, 2.5, True, "not measurable here"),
        (RATIO, float("nan"), 0, True, "not measurable here"),
        (ABSOLUTE, 4.3, 0, True, "reproduced"),
        (ABSOLUTE, 4.5, 0, True, "not reproduced"),
        (ABSOLUTE, 4, 0, False, "not measurable here"),
    ],
)
def test_verdicts(claim, ours, margin, same_setup, verdict):
    line = claim.judge("gain", FOUR_TIMES, ours, margin=margin, setup="", same_setup=same_setup)
    assert line.verdict == verdict


def test_neither_number_stands_in_for_the_other():
    lines = [RATIO.unmeasured("a", FOUR_TIMES, "no phone"), RATIO.judge("b", None, 2, setup="ours")]
    rows, footnotes = typesetting.arranged(lines)
    assert rows == [
        ("a", "4x [1]", "not measured", "not measurable here: no phone"),
        ("b", "none", "2.00x [2]", "no published figure"),
    ]
    assert footnotes[0] == "[1] Paper, Table 1: net; data; pruned, on phone. Checked: paper."


def test_other_units_are_never_compared():
    with pytest.raises(ValueError, match="ms"):
        RATIO.judge("gain", replace(FOUR_TIMES, unit="ms"), 4, setup="")


def test_a_difference_of_published_figures_is_in_points():
    vgg = {"table": "Table 3", "model": "VGG-16"}
    eight = PUBLISHED.find(**vgg, setting="8 patterns, no connectivity pruning")
    change = eight.less(PUBLISHED.find(**vgg, setting="dense"))
    assert (change.value, change.unit) == (0.6, "points")
    with pytest.raises(LookupError, match="4 rows"):
        PUBLISHED.find(**vgg)


def test_every_published_figure_has_its_source():
    for path in Path(cocolab.papers.__file__).parent.rglob("published.csv"):
        for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
            assert row["paper"] and row["table"] and row["checked"], row
