"""A lesson's exercises, as a notebook sees them."""

import importlib
import pkgutil
from functools import cached_property
from typing import Any

from cocolab.course import lessons
from cocolab.course.exercise import Answer, Exercise
from cocolab.course.verdict import WRONG, Verdict
from cocolab.errors import InputError
from cocolab.support.options import suggest


def lesson_modules() -> dict[int, str]:
    names = sorted(module.name for module in pkgutil.iter_modules(lessons.__path__))
    return {int(name[1:3]): f"{lessons.__name__}.{name}" for name in names if name[1:3].isdigit()}


class Lesson:
    """The checkers of the lesson with this number. An answer is known by its function's name."""

    def __init__(self, number: int) -> None:
        if number not in (known := list(lesson_modules())):
            raise InputError(f"There is no lesson {number!r}. Choose from {known}.")
        self.number = number
        self._last: dict[str, tuple[Answer, Verdict]] = {}

    @cached_property
    def exercises(self) -> dict[str, Exercise]:
        module = importlib.import_module(lesson_modules()[self.number])
        return {item.name: item for item in vars(module).values() if isinstance(item, Exercise)}

    def check(self, answer: Any) -> Verdict:
        """The verdict: passed, not attempted, or wrong with a counter-example. It never raises."""
        name = getattr(answer, "__name__", type(answer).__name__)
        if name not in self.exercises:
            reason = f"No exercise of this lesson has that name. {suggest(name, self.exercises)}"
            return Verdict(name, WRONG, reason)
        self._last[name] = answer, self.exercises[name].check(answer)
        return self._last[name][1]

    def solved(self, *answers: Any) -> bool:
        """Whether all of these pass. If not, it says which one the cell is waiting for."""
        for answer in answers:
            known = (verdict for tried, verdict in self._last.values() if tried is answer)
            if (verdict := next(known, None)) is None:
                verdict = self.check(answer)
            if not verdict:
                print(f"Run this cell again when {verdict.exercise} passes its check.")
                return False
        return True

    def __repr__(self) -> str:
        return f"<Lesson {self.number}: {', '.join(self.exercises)}>"
