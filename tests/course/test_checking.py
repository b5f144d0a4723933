import os

import numba
import numpy as np
import pytest

import cocolab
from cocolab import course
from cocolab.course import worker
from cocolab.course.exercise import Exercise, Trial
from cocolab.course.verdict import Verdict


def sums(isolated=False):
    def checker(answer):
        Trial(answer, values=np.array([1.0, 2.0])).expect(3.0, "Add them all.")

    return Exercise("total", checker, isolated)


def test_a_counter_example_has_the_input_and_both_results():
    def total(values):
        values[0] = 7  # which must not show in the counter-example
        return values[1]

    example = {"input": "values = [1. 2.]", "given": "2.0", "wanted": "3.0"}
    assert sums().check(total) == Verdict("total", "wrong", "Add them all.", example)
    assert sums().check(np.sum)


def raising(error):
    def total(values):
        raise error

    return total


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (raising(NotImplementedError), "not attempted"),
        (raising(NotImplementedError("for this type")), "wrong"),
        (raising(SystemExit), "SystemExit"),
        (lambda values: 1 / 0, "ZeroDivisionError"),
        (lambda values: None, "`return` missing"),
        (lambda values: [[1], 2], "wrong"),
        (lambda values: "<b>", "&lt;b&gt;"),
        (lambda: 3, "TypeError"),
        (3, "not callable"),
    ],
)
def test_a_check_never_raises(answer, words):
    verdict = sums().check(answer)
    assert not verdict
    assert words in verdict._repr_html_()


def test_an_endless_loop_is_stopped_and_its_input_shown():
    def total(values):
        while True:
            pass

    verdict = sums().check_here(total, seconds=0.3)
    assert (verdict.reason, verdict.example) == (worker.ENDLESS, {"input": "values = [1. 2.]"})


def test_a_lesson_knows_answers_by_name(capsys):
    def count_flop(graph):
        return 0

    assert "Did you mean 'count_flops'" in course.Lesson(1).check(count_flop).reason
    assert not course.Lesson(1).solved(count_flop)
    assert "again when count_flop passes" in capsys.readouterr().out
    with pytest.raises(cocolab.Error, match="no lesson 77"):
        course.Lesson(77)


def test_the_child_is_kept_until_it_crashes_or_hangs(capsys):
    first = course.isolated(os.getpid)
    assert first == course.isolated(os.getpid) != os.getpid()
    course.isolated(print, "hello")
    assert capsys.readouterr().out == "hello\n"
    verdict = sums(isolated=True).check(lambda values: os._exit(1))
    assert (verdict.reason, verdict.example) == (worker.CRASHED, {"input": "values = [1. 2.]"})
    with pytest.raises(cocolab.Error, match="never ends"):
        worker.SHARED_CHILD.run(exec, "while True: pass", seconds=0.2)
    assert sums(isolated=True).check(lambda values: values.sum())


def test_a_bad_index_in_numba_is_named():
    @numba.njit
    def total(values):
        return values[0] + values[len(values)]

    assert "values[2] is outside values, of shape (2,)" in sums(isolated=True).check(total).reason


def test_a_control_redraws_the_view():
    row, panel = course.play(lambda n=2: f"<{6 // n}>", n=(0, 3, 1)).children
    assert "&lt;3&gt;" in panel.value
    row.children[0].value = 3
    assert "&lt;2&gt;" in panel.value
    row.children[0].value = 0
    assert "ZeroDivisionError" in panel.value
