"""Sorts a folder of submissions by student and by lesson."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cocolab.course.answers import defines
from cocolab.errors import FileError
from cocolab.lab.launch import COURSE, shipped_notebooks

MOST_BYTES = 2**27
_ARCHIVES = (".zip", ".gz", ".tar", ".rar", ".7z")
_BY_NUMBER = r"(?<![a-z])(lesson|hw|homework)[-_ ]?\d+"
# What Moodle and Canvas add to a name. The student's own number stays, as names may be alike.
_MOODLE, _CANVAS = r"_assignsubmission_\w*$", r"(?:_late)?(_\d+)_\d+$"


@dataclass(frozen=True)
class Notebook:
    name: str
    cells: list[str]  # of code. What they once printed is never read.


@dataclass
class Submission:
    notebooks: dict[int, list[Notebook]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)


def submissions_in(folder: Path, exercises: Mapping[int, Collection[str]]) -> dict[str, Submission]:
    """A student is a sub-folder, or what a loose file's name has beside the lesson's."""
    if not folder.is_dir():
        raise FileError(f"{folder} is not a folder. If it is an archive, unpack it first.")
    found: dict[str, Submission] = defaultdict(Submission)
    for path in sorted(folder.rglob("*")):
        parts, suffix = path.relative_to(folder).parts, path.suffix.lower()
        if any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        if len(parts) > 1 or path.is_dir():
            submission = found[re.sub(_MOODLE, "", parts[0])]
        elif suffix in (".ipynb", *_ARCHIVES):
            submission = found[_student_in(path.stem) or folder.resolve().name]
        else:
            continue
        name = "/".join(parts)
        if suffix in _ARCHIVES:
            submission.notes.append(f"{name} was not opened. Unpack it, and grade again.")
        elif suffix == ".ipynb" and path.is_file():
            _add(submission, name, path, exercises)
    return dict(sorted(found.items(), key=lambda item: item[0].casefold()))


def _student_in(stem: str) -> str:
    titles = [re.escape(path.stem) for path in (shipped_notebooks() / COURSE).glob("*.ipynb")]
    if not (lesson := re.search("|".join([*titles, _BY_NUMBER]), stem, re.IGNORECASE)):
        return stem
    student = stem[: lesson.start()].strip("-_ .") or stem[lesson.end() :].strip("-_ .")
    return re.sub(_CANVAS, r"\1", student, flags=re.IGNORECASE)


def _add(
    submission: Submission, name: str, path: Path, exercises: Mapping[int, Collection[str]]
) -> None:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise OSError(f"it is over {MOST_BYTES >> 20} MiB")
        cells = json.loads(path.read_bytes())["cells"]
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        submission.notes.append(f"{name} cannot be read as a notebook: {error}.")
        return
    said = {int(number) for number in re.findall(r"\bLesson\((\d\d?)\)", "\n".join(code))}
    answered = {
        number
        for number, names in exercises.items()
        if any(defines(cell, name) for cell in code for name in names)
    }
    lessons = said & answered or answered or said & exercises.keys()
    if not lessons:
        submission.notes.append(f"{name} is no lesson of the course.")
    for number in lessons:
        submission.notebooks[number].append(Notebook(name, code))
