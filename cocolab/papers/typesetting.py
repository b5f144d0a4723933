"""A result's lines as people read them: short rows, with sources and set-ups as footnotes."""

import math
from collections.abc import Sequence
from html import escape

from cocolab.papers.published import Published
from cocolab.papers.verdicts import UNPUBLISHED, Line
from cocolab.support.latex import tabular

HEADINGS = ("What", "Published", "Ours", "Verdict")
_WIDTHS = (0.28, 0.15, 0.21, 0.23)  # of the line, which leaves room for the gaps


def arranged(lines: Sequence[Line]) -> tuple[list[tuple[str, ...]], list[str]]:
    """The rows under `HEADINGS`, and the footnotes that their marks refer to."""
    marks: dict[str, int] = {}

    def marked(text: str, footnote: str) -> str:
        return f"{text} [{marks.setdefault(footnote, len(marks) + 1)}]" if footnote else text

    rows: list[tuple[str, ...]] = [
        (
            line.what,
            marked(theirs(line), _citation(line.published)),
            marked(ours(line), line.setup and f"Ours: {line.setup}."),
            line.verdict + (f": {line.reason}" if line.reason else ""),
        )
        for line in lines
    ]
    footnotes = [f"[{mark}] {text}" for text, mark in marks.items()]
    if any(line.verdict == UNPUBLISHED for line in lines):
        footnotes.append("No published figure: we hold no checked one, so ours stands alone.")
    return rows, footnotes


def theirs(line: Line) -> str:
    return _with_unit(f"{line.published.value:,g}", line.unit) if line.published else "none"


def ours(line: Line) -> str:
    """Our number as text: three figures, or as many as the margin supports."""
    if line.ours is None:
        return "not measured"
    decimals = _decimals(line.ours, 3)
    if not line.margin:
        whole = line.ours == round(line.ours) and line.unit not in ("x", "%")
        return _with_unit(f"{line.ours:,.{0 if whole else decimals}f}", line.unit)
    decimals = min(decimals, _decimals(line.margin, 2))
    margin = max(line.margin, 10**-decimals)  # rounded to zero, it would claim exactness
    return _with_unit(f"{line.ours:,.{decimals}f} ± {margin:,.{decimals}f}", line.unit)


def latex(lines: Sequence[Line], notes: Sequence[str]) -> str:
    rows, footnotes = arranged(lines)
    columns = "".join(rf"p{{{width}\linewidth}}" for width in _WIDTHS)
    return tabular(
        [HEADINGS, *rows],
        [*footnotes, *notes],
        columns=f"@{{}}{columns}@{{}}",
        note_column=r"@{}p{0.97\linewidth}@{}",
        ragged=True,
    )


def html(title: str, lines: Sequence[Line], notes: Sequence[str]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        inner = (f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    rows, footnotes = arranged(lines)
    table = row(HEADINGS, "th") + "".join(row(cells, "td") for cells in rows)
    below = "<br>".join(map(escape, [*footnotes, *notes]))
    return f"<b>{escape(title)}</b><table>{table}</table><small>{below}</small>"


def _citation(published: Published | None) -> str:
    if published is None:
        return ""
    device = f", on {published.device}" if published.device else ""
    return f"{published.source}: {published.setup}{device}. Checked: {published.checked}."


def _decimals(value: float, figures: int) -> int:
    return max(0, figures - 1 - math.floor(math.log10(abs(value) or 1)))


def _with_unit(number: str, unit: str) -> str:
    return f"{number}{unit}" if unit in ("x", "%", "") else f"{number} {unit}"
