import json

import pytest

from cocolab.course import Lesson
from cocolab.course.lesson import lesson_modules
from tests.course.answers import blanks, code_cells, master, solutions

each_lesson = pytest.mark.parametrize("number", lesson_modules())


@each_lesson
def test_every_checker_passes_the_solution_and_not_the_blank(number):
    lesson = Lesson(number)
    for name in lesson.exercises:
        verdict = lesson.check(solutions(number)[name])
        assert verdict, verdict
        assert lesson.check(blanks(number)[name]).status == "not attempted"


@each_lesson
def test_the_master_checks_each_exercise_and_holds_no_outputs(number):
    text = master(number).read_bytes()
    for name in Lesson(number).exercises:
        assert any(f"lesson.check({name})" in cell for cell in code_cells(text))
    assert not any(cell.get("outputs") for cell in json.loads(text)["cells"])
