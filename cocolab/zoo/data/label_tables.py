"""`labels.csv`, as programs, spreadsheets and people write it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from cocolab.errors import FormatError
from cocolab.support.files import decoded
from cocolab.zoo.data.listings import File, tidy

SEPARATORS = ",;\t|"
# Headings that will do for each column, the best first.
FILE_HEADINGS = ("file", "filename", "file_name", "path", "image")
LABEL_HEADINGS = ("label", "class")
SPLIT_HEADINGS = ("split", "subset", "set", "usage")
MOST_TITLE_ROWS = 20


class Row(NamedTuple):
    line: int
    file: str
    label: str
    part: str  # What may name its split: the column for that, or else the file's first folder.


def read(table: File) -> list[Row]:
    text = decoded(table.read(), table)
    try:
        for separator in SEPARATORS:
            rows = rows_of(text, separator)
            for _, heading in islice(rows, MOST_TITLE_ROWS):
                if columns := _columns(heading):
                    body = (
                        (line, cells) for line, cells in rows if any(cells) and cells != heading
                    )
                    return [_row(table, line, cells, columns) for line, cells in body]
    except csv.Error as error:
        raise FormatError(f"{table} is not a CSV file ({error}). Save it as one.") from error
    raise FormatError(f"{table} needs a first row that names the columns 'file' and 'label'.")


def rows_of(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _columns(cells: list[str]) -> list[int] | None:
    """Where the file, the label and any split are, if these cells are the headings."""
    headings = [cell.lower().replace(" ", "_") for cell in cells]
    files, labels, splits = (
        [headings.index(name) for name in names if name in headings]
        for names in (FILE_HEADINGS, LABEL_HEADINGS, SPLIT_HEADINGS)
    )
    return [files[0], labels[0], *splits[:1]] if files and labels else None


def _row(table: File, line: int, cells: list[str], columns: list[int]) -> Row:
    file, label, *split = (cells[column] if column < len(cells) else "" for column in columns)
    if not file or not label:
        lacking = "label" if file else "file"
        raise FormatError(
            f"Line {line} of {table} has no {lacking}. Fill it in, or delete the line."
        )
    file = tidy(file)
    part = split[0].lower() if split else file.partition("/")[0] * ("/" in file)
    return Row(line, file, _whole_number(label) or tidy(" ".join(label.split())), part)


def _whole_number(label: str) -> str | None:
    """The plain digits of a number such as 3.0, 3,0 or 3.0e+00. But 3.000 may be thousands."""
    is_number = re.fullmatch(r"\d+([.,]\d+)?(e[+-]?\d+)?", label, re.IGNORECASE)
    is_plain = re.fullmatch(r"[0-9]+", label)
    if not is_number or is_plain or re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label):
        return None
    value = float(label.replace(",", "."))
    return str(int(value)) if value.is_integer() else None
