"""Tables and text for LaTeX."""

import unicodedata
from collections.abc import Iterable, Sequence

_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def as_latex(text: str) -> str:
    """Escape text. Control characters become spaces, as TeX refuses some or ends the line."""
    signs = (" " if unicodedata.category(sign) in ("Cc", "Zl", "Zp") else sign for sign in text)
    return "".join(_ESCAPES.get(sign, sign) for sign in signs).replace("±", r"$\pm$")


def tabular(
    rows: Sequence[Sequence[str]],
    notes: Iterable[str],
    *,
    columns: str,
    note_column: str = "l",
    ragged: bool = False,
) -> str:
    """A booktabs table of plain text, with its headings in the first row and the notes below.

    `columns` and `note_column` are LaTeX's specifications. `ragged` is for cells that wrap.
    """
    # \raggedright takes \\ for itself.
    start, end = (r"\raggedright ", r"\tabularnewline") if ragged else ("", r"\\")
    head, *body = (" & ".join(start + as_latex(cell) for cell in row) + f" {end}" for row in rows)
    across = rf"\multicolumn{{{len(rows[0])}}}{{{note_column}}}"
    below = (rf"{across}{{\footnotesize {as_latex(note)}}} \\" for note in notes)
    table = [r"\toprule", head, r"\midrule", *body, r"\bottomrule", *below]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *table, r"\end{tabular}", ""])
