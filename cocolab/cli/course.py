"""`cocolab course`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cocolab.cli import console
from cocolab.course.grading import marking
from cocolab.errors import FileError, InputError
from cocolab.lab.launch import COURSE, copy_notebooks, shipped_notebooks

app = typer.Typer(
    help="Hand out the course's lessons, and grade them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def copy(
    folder: Annotated[Path, Argument(help="Where the notebooks go. It is made if need be.")],
    solutions: Annotated[bool, Option("--solutions", help="The teacher's copy.")] = False,
) -> None:
    """Copy the lessons, with blanks for the answers. No file that is there is overwritten."""
    made = copy_notebooks(folder, part=COURSE, solutions=solutions)
    for master in sorted((shipped_notebooks() / COURSE).glob("*.ipynb")):
        path = folder / master.name
        if path in made:
            console.say(f"Made {path}.")
        elif not solutions and path.is_file() and b"# BEGIN SOLUTION" in path.read_bytes():
            console.complain("Warning", f"Left {path} as it is, and it holds the solutions.")
        else:
            console.say(f"Left {path} as it is. For a fresh copy, move it away.")


@app.command()
def grade(
    folder: Annotated[Path, Argument(help="A folder for each student, or files named for them.")],
    out: Annotated[Path, Option(help="The CSV file to write.")] = Path("grades.csv"),
    lesson: Annotated[
        list[int] | None, Option(help="Repeat it for more. By default, all that were handed in.")
    ] = None,
    seconds: Annotated[
        float, Option(min=1, max=3600, help="After which a statement or a check is stopped.")
    ] = marking.SECONDS,
    replace: Annotated[bool, Option("--replace", help="Overwrite that file.")] = False,
) -> None:
    """Grade a folder of submissions. This RUNS the students' code, with all your rights."""
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, not {out}.")
    if os.path.lexists(out) and not replace:
        raise FileError(f"{out} is there already. Give another --out, or --replace.")
    marks = marking.grade(folder, lessons=lesson or (), seconds=seconds, out=out, warn=_warn)
    rows = [
        (_printable(each.student), f"{each.passed} of {len(each.statuses)}", str(len(each.notes)))
        for each in marks
    ]
    console.table(("Student", "Passed", "Notes"), rows)
    console.say(f"Wrote {out}, which has each exercise and the notes.")


def _warn(doubt: str) -> None:
    console.complain("Warning", _printable(doubt))


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)
