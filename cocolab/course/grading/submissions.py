"""Sorts a folder of submissions by student and by lesson."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cocolab.course.grading import students
from cocolab.course.grading.extract import defines
from cocolab.course.grading.students import Entry
from cocolab.errors import FileError
from cocolab.support.files import decoded, read_start

MOST_BYTES = 2**27
_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".rar", ".7z")
_MOST_LISTED = 5
_REMEDY = "If that is wrong, give each student one sub-folder and grade again."

Exercises = Mapping[int, Collection[str]]  # their names, by lesson


@dataclass(frozen=True)
class Notebook:
    name: str
    cells: list[str]  # of code. What they once printed is never read.


@dataclass
class Submission:
    files: list[Path] = field(default_factory=list)
    notebooks: dict[int, list[Notebook]] = field(default_factory=lambda: defaultdict(list))
    others: list[str] = field(default_factory=list)  # the names of files of other kinds
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Submission") -> None:
        self.files += other.files
        self.others += other.others
        self.notes += other.notes
        for number, notebooks in other.notebooks.items():
            self.notebooks[number] += notebooks


def submissions_in(
    folder: Path, exercises: Exercises, warn: Callable[[str], object] = print
) -> dict[str, Submission]:
    """What each student handed in. `warn` is told of doubts, and of files that are nobody's."""
    if not folder.is_dir():
        raise FileError(f"{folder} is not a folder. If it is an archive, unpack it first.")
    try:
        paths = sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from error
    parts = {}
    for path in paths:
        part = _read(path, exercises)
        parts[Entry(path.name, path.is_dir(), frozenset(part.notebooks))] = part
    found, doubts = _by_student(parts, folder.resolve().name, warn)

    lessons = {student: each.notebooks.keys() for student, each in found.items()}
    for student, others in students.namesakes(lessons).items():
        if others:
            doubts[student].append(f"Kept apart, but may be the same student as {_listed(others)}.")
    for student, submission in found.items():
        for number, notebooks in sorted(submission.notebooks.items()):
            if len(notebooks) > 1:
                names = _listed(notebook.name for notebook in notebooks)
                doubts[student].append(f"Lesson {number} is in {names}, taken as one student's.")
        if submission.others:
            submission.notes.append(f"Not graded, as no notebook: {_listed(submission.others)}.")
        if doubts[student]:
            submission.notes[:0] = doubts[student]
            warn(" ".join([f"{student}:", *doubts[student], _REMEDY]))
    return dict(sorted(found.items(), key=lambda item: item[0].casefold()))


def _by_student(
    parts: Mapping[Entry, Submission], folder_name: str, warn: Callable[[str], object]
) -> tuple[dict[str, Submission], defaultdict[str, list[str]]]:
    """The parts joined, and the doubts that there are about each student."""
    names, doubts = students.students_of(parts), defaultdict[str, list[str]](list)
    # Any other file joins a student who is there already, and makes no new one.
    works = [
        entry
        for entry, part in parts.items()
        if entry.is_folder or not part.others or (names[entry] and students.is_named_as_work(entry))
    ]
    is_of_one = not any(names[entry] for entry in works) and students.most_of_one_lesson(works) < 2
    spellings = defaultdict[tuple[str, ...], list[str]](list)
    for entry in works:
        if not names[entry] and is_of_one:
            names[entry] = folder_name
        elif not names[entry]:
            names[entry] = entry.name
            doubts[entry.name].append("The file's name does not say whose it is.")
        spellings[students.words_of(names[entry])].append(names[entry])

    found, strays = defaultdict[str, Submission](Submission), []
    for entry, part in parts.items():
        if known := spellings.get(students.words_of(names[entry])):
            found[known[0]].add(part)
        else:
            strays.append(entry.name)
    for first, *others in map(dict.fromkeys, spellings.values()):
        if others:
            doubts[first].append(f"{_listed(others)} is taken as the same student.")
    if strays:
        warn(f"Not graded, as no notebook and no student's: {', '.join(strays)}.")
    return found, doubts


def _read(entry: Path, exercises: Exercises) -> Submission:
    """Reads a loose file, or all that is in a sub-folder."""
    submission = Submission()

    def note(error: OSError) -> None:
        name = Path(error.filename).relative_to(entry.parent).as_posix()
        submission.notes.append(f"{name} cannot be opened: {error.strerror}.")

    if entry.is_dir():
        for parent, folders, files in os.walk(entry, onerror=note):
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            links = [name for name in folders if Path(parent, name).is_symlink()]  # not followed
            names = sorted(name for name in [*files, *links] if not _is_hidden(name))
            submission.files += [Path(parent, name) for name in names]
    else:
        submission.files.append(entry)
    for path in submission.files:
        _add(submission, path.relative_to(entry.parent).as_posix(), path, exercises)
    return submission


def _add(submission: Submission, name: str, path: Path, exercises: Exercises) -> None:
    try:
        code = _code_cells(path)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        if path.suffix.lower() in _ARCHIVES:
            submission.notes.append(f"{name} was not opened. Unpack it, and grade again.")
        elif ".ipynb" in path.name.lower():
            submission.notes.append(f"{name} cannot be read as a notebook: {error}.")
        else:
            submission.others.append(name)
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


def _code_cells(path: Path) -> list[str]:
    """The source of each code cell. A notebook is known by its contents, since browsers and mail
    change its suffix."""
    if not path.is_file() or b"{" not in read_start(path, 64, "file"):
        raise ValueError("it is not JSON")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
    cells = json.loads(decoded(path.read_bytes(), path.name))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more
