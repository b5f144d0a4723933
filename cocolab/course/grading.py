"""Grades submissions by running their answers against the package's own checkers."""

import csv
import io
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from cocolab.course.lesson import Lesson, lesson_modules
from cocolab.course.sitting import Sitting
from cocolab.course.submissions import Submission, submissions_in
from cocolab.course.verdict import PASSED
from cocolab.course.worker import Worker
from cocolab.errors import InputError
from cocolab.progress import track

SECONDS = 120.0
MISSING = "missing"


@dataclass(frozen=True)
class Marks:
    student: str
    statuses: dict[str, str]  # by column, such as "01 count_flops"
    notes: list[str]

    @property
    def passed(self) -> int:
        return list(self.statuses.values()).count(PASSED)


def grade(folder: Path, *, lessons: Collection[int] = (), seconds: float = SECONDS) -> list[Marks]:
    """Each student's marks in these lessons, or else in those that anyone handed in."""
    asked = [Lesson(number) for number in sorted(set(lessons))]
    every = {number: Lesson(number).exercises for number in lesson_modules()}
    submissions = submissions_in(folder, every)
    handed_in = {number for each in submissions.values() for number in each.notebooks}
    if not handed_in:
        notes = [note for each in submissions.values() for note in each.notes]
        raise InputError(" ".join([f"{folder} holds no notebook of the course.", *notes[:3]]))
    graded = asked or [Lesson(number) for number in sorted(handed_in)]
    students = track(submissions.items(), "Grading")
    return [_marks(student, submission, graded, seconds) for student, submission in students]


def as_csv(marks: Sequence[Marks]) -> bytes:
    """With the byte-order mark that tells a spreadsheet how to read the names."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["student", "passed", "out of", *marks[0].statuses, "notes"])
    for each in marks:
        student, notes = _inert(each.student), _inert(" | ".join(each.notes))
        writer.writerow([student, each.passed, len(each.statuses), *each.statuses.values(), notes])
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _inert(text: str) -> str:
    """A spreadsheet would take `=x` for a formula, `007` for a number and `3-4` for a date."""
    return f"'{text}" if text and not text[0].isalpha() else text


def _marks(student: str, submission: Submission, lessons: list[Lesson], seconds: float) -> Marks:
    statuses, notes = {}, list(submission.notes)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        worker = Worker(scratch)  # of this student alone, whose code cannot then reach another's
        try:
            for lesson in lessons:
                notebooks = submission.notebooks.get(lesson.number, [])
                sittings = [Sitting(worker, n.name, n.cells, lesson, seconds) for n in notebooks]
                best = max(sittings, key=lambda each: each.standing, default=None)
                for name in lesson.exercises:
                    status = best.verdicts[name].status if best else MISSING
                    statuses[f"{lesson.number:02} {name}"] = status
                if best and len(sittings) > 1:
                    notes.append(f"Lesson {lesson.number}: {best.name} is the best of several.")
                notes += best.notes if best else []
        finally:
            worker.stop()
    return Marks(student, statuses, notes)
