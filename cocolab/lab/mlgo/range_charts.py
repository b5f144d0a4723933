"""Live ranges as bars along a function's instructions. Each chart is a table with a track a row."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from cocolab.lab.page import box, text
from cocolab.mlgo.inputs import OWN_SLOT
from cocolab.mlgo.llvm.channel import Question
from cocolab.mlgo.teaching.allocations import Allocation, Conflict, LiveRange

MOST_RANGES = 48
# The heading of each feature, and what it means.
FEATURES = {
    "use_def_density": ("weight", "How densely it is used: LLVM evicts the lightest"),
    "weighed_reads_by_max": ("reads", "Its reads, by how often they run"),
    "weighed_writes_by_max": ("writes", "Its writes, by how often they run"),
    "liverange_size": ("length", "How long it is live"),
    "nr_broken_hints": ("hints", "Copies that would be needed if it moved"),
    "nr_rematerializable": ("remat", "Ranges that can be computed again, not reloaded"),
    "max_stage": ("stage", "How far it has come: 1 is fresh, and later ones are split or spilled"),
}


def conflict(conflict: Conflict, question: Question, odds: np.ndarray) -> str:
    """A row for each legal answer, with the features of what it would evict."""
    allocation, features, rows = conflict.allocation, question.features, []
    for slot in sorted(question.legal, key=lambda slot: slot != OWN_SLOT):
        figures = [_figure(float(features[name][slot])) for name in FEATURES]
        if slot == OWN_SLOT:
            name, bars = "none", _bars(allocation, [conflict.asking], "asked")
        else:
            name = conflict.register(slot)
            evicted = conflict.interfering(name)
            others = [each for each in conflict.holders(name) if each not in evicted]
            bars = _bars(allocation, others, "waiting") + _bars(allocation, evicted, "kept")
        rows.append(_row(name, bars, *figures, f"{odds[slot]:.0%}"))
    if OWN_SLOT not in question.legal:
        rows.insert(0, _row("must", _bars(allocation, [conflict.asking], "asked")))
    headings = [*FEATURES.values(), ("policy", "The policy's probability")]
    return _chart(allocation, rows, headings) + text(
        "Blue asks, and orange would be evicted. With none, the blue range waits, or is split or "
        "spilled. All features but stage are shares of the largest. Point at a heading for more.",
        "coco-hint",
    )


def live_ranges(start: Allocation, bank: list[str], ends: Mapping[str, Allocation]) -> str:
    """Each virtual register before allocation, and what each player did with it."""
    every, pressure = start.ranges_in(bank), start.pressure(bank)
    longest = sorted(every, key=lambda r: sum(a - b for a, b in r.segments))[:MOST_RANGES]
    peak = max(*pressure, len(bank))
    columns = (
        _mark(
            start,
            at,
            at + 1,
            "kept" if live > len(bank) else "waiting",
            f"{live} live",
            live / peak,
        )
        for at, live in enumerate(pressure)
    )
    limit = f'<hr style="bottom: {len(bank) / peak:.1%}">'
    rows = [_row("live", "".join(columns) + limit, kind="coco-pressure")]
    for each in sorted(longest, key=lambda r: r.segments):
        locations = (end.location_of(each.name) for end in ends.values())
        rows.append(_row(each.name, _bars(start, [each], "asked", named=False), *locations))
    note = f"Up to {max(pressure)} values are live at once, for {len(bank)} registers: the line."
    if len(longest) < len(every):
        note += f" These are the longest {len(longest)} of {len(every):,} ranges."
    return text(note, "coco-hint") + _chart(start, rows, [(who, "Where it ended") for who in ends])


def outcomes(ends: Mapping[str, Allocation], bank: list[str]) -> str:
    """Side by side: the registers as each player left them, and the traffic with the stack."""
    charts = []
    for who, end in ends.items():
        rows = [
            _row(name, "".join(_mark(end, at, at, "traffic", name) for at in places))
            for name, places in (("spills", end.spills), ("reloads", end.reloads))
        ]
        for register in bank:
            held = [each for its, each in end.held.values() if its == register]
            rows.append(_row(register, _bars(end, held, "waiting")))
        tally = f"cost {end.cost:,.1f}, spills {len(end.spills):,}, reloads {len(end.reloads):,}"
        heading = box("coco-heading", text(who, tag="span"), text(tally, "coco-hint", "span"))
        charts.append(box("", heading, _chart(end, rows, [])))
    return box("coco-abreast", *charts)


def _chart(allocation: Allocation, rows: Iterable[str], headings: Sequence[tuple[str, str]]) -> str:
    """A table of rows under the function's basic blocks. Those in loops are tinted all the way
    down."""
    blocks = "".join(
        _mark(
            allocation, b.start, b.end, "block", b.name + " (in a loop)" * b.is_in_loop, 1, b.name
        )
        for b in allocation.blocks
    )
    named = "".join(f'<th title="{escape(meaning)}">{name}</th>' for name, meaning in headings)
    tints = ", ".join(
        f"{'var(--loop)' if b.is_in_loop else 'transparent'} 0 {b.end / allocation.length:.2%}"
        for b in allocation.blocks
    )
    return (
        f'<table class="coco-chart tex2jax_ignore mathjax_ignore" '
        f'style="--tints: linear-gradient(to right, {tints})">'
        f'<tr><th></th><th class="coco-track">{blocks}</th>{named}</tr>{"".join(rows)}</table>'
    )


def _row(name: str, marks: str, *cells: str, kind: str = "") -> str:
    label, figures = text(name.lstrip("$"), tag="td"), "".join(text(c, tag="td") for c in cells)
    return f'<tr class="{kind}">{label}<td class="coco-track">{marks}</td>{figures}</tr>'


def _bars(
    allocation: Allocation, ranges: Iterable[LiveRange], kind: str, named: bool = True
) -> str:
    return "".join(
        _mark(allocation, start, end, kind, each.name, 1, each.name * named)
        for each in ranges
        for start, end in each.segments
    )


def _mark(
    allocation: Allocation,
    start: float,
    end: float,
    kind: str,
    tip: str,
    height: float = 1,
    label: str = "",
) -> str:
    place = f"left: {start / allocation.length:.2%}; width: {(end - start) / allocation.length:.2%}"
    tall = f"; --tall: {height:.2f}" if height != 1 else ""
    return f'<i class="coco-{kind}" style="{place}{tall}" title="{escape(tip)}">{escape(label)}</i>'


def _figure(value: float) -> str:
    """A feature as text. NaN is an infinite weight, divided by itself as the largest."""
    return "inf" if np.isnan(value) else f"{value:.{0 if value.is_integer() else 2}f}"
