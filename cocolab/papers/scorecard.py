"""One page of Markdown for all the results that a folder holds."""

import os
import re
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from cocolab.papers import catalogue, typesetting
from cocolab.papers.reproduction import SMOKE, Reproduction
from cocolab.papers.verdicts import VERDICTS, Line
from cocolab.support.files import write_whole

INTRODUCTION = """# Scorecard

The papers' results beside ours, as `cocolab reproduce` wrote them. Each row gives a result's first
comparison, and counts the verdicts on all of its lines, which are in its table. Most set-ups are
far smaller than the paper's. [The manual](papers.md) says how a verdict is reached.
"""


def write_scorecard(folder: Path, page: Path) -> None:
    stored = {name: folder / f"{name}.json" for name in catalogue.names()}
    found = [catalogue.load(path) for path in stored.values() if path.exists()]
    place = quote(Path(os.path.relpath(folder, page.parent)).as_posix())
    rows, footnotes = typesetting.arranged([_first(each) for each in found])
    table = [["Result", *typesetting.HEADINGS, "All lines"], ["---"] * 6]
    for each, row in zip(found, rows, strict=True):
        links = f"[{each.name}]({place}/{each.name}.csv), [figure]({place}/{each.name}.png)"
        table.append([links, *map(_text, row), _tally(each._findings.lines)])
    parts = [INTRODUCTION]
    if any(each.record["scale"] == "smoke" for each in found):
        parts.append(f"**{SMOKE}**\n")
    parts.append(f"In all: {_tally([line for each in found for line in each._findings.lines])}.\n")
    parts.append("".join(f"| {' | '.join(cells)} |\n" for cells in table))
    if absent := [name for name, path in stored.items() if not path.exists()]:
        parts.append(f"Not run: {', '.join(absent)}.\n")
    for heading, notes in (("Sources and set-ups", footnotes), ("Runs", _runs(found))):
        parts += [f"## {heading}\n", "".join(f"- {_text(note)}\n" for note in notes)]
    write_whole(page, "\n".join(parts).encode())


def _first(found: Reproduction) -> Line:
    """The first measured line, if possible one with a tolerance. Its verdict plays no part."""
    return min(found._findings.lines, key=lambda line: (line.ours is None, not line.tolerance))


def _tally(lines: list[Line]) -> str:
    counts = Counter(line.verdict for line in lines)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def _runs(found: list[Reproduction]) -> list[str]:
    """A line on how the results were measured. Those that were measured alike share one."""
    alike: dict[str, list[str]] = {}
    for each in found:
        record = each.record
        versions = ", ".join(f"{name} {number}" for name, number in record["versions"].items())
        run = (
            f"scale {record['scale']}, seed {record['seed']}, on {record['finished'].split()[0]}; "
            f"{record['hardware']}; {versions}"
        )
        marks = [f"{name}={value}" for name, value in record["options"].items()]
        marks += [f"partly from {min(record['resumed'])}"] if record["resumed"] else []
        alike.setdefault(run, []).append(each.name + (f" ({', '.join(marks)})" if marks else ""))
    return [f"{', '.join(names)}: {run}." for run, names in alike.items()]


def _text(words: str) -> str:
    return re.sub(r"[\\`*_|<>&$~]|\](?=[(:])", r"\\\g<0>", " ".join(words.split()))
