"""Lines and tables in the terminal. Markup is off throughout, so that users' names stay text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_out = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str = "") -> None:
    _out.print(text, style=style, soft_wrap=True)


def complain(kind: str, message: str) -> None:
    colour = "bold red" if kind == "Error" else "bold yellow"
    _errors.print(Text.assemble((f"{kind}: ", colour), message), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        grid.add_column(
            heading, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(Text, row))
    _out.print(grid)
