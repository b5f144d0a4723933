"""A call graph as SVG, with callers above their callees."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise

from cocolab.graph.drawing.layout import Arrow, Cell, Layout
from cocolab.lab.page import box, text
from cocolab.mlgo.teaching.call_graphs import ASKED, INLINED, KEPT, WAITING, CallGraph
from cocolab.mlgo.teaching.names import demangled, short_name

MOST_FUNCTIONS = 10
_STATES = {ASKED: "in question", WAITING: "not decided", KEPT: "kept", INLINED: "inlined"}
_LONGEST_NAME, _LETTER, _SMALL_LETTER, _HEIGHT = 28, 7.3, 6.1, 44
_ROOM, _MARGIN, _APART, _LEAST_SCALE = 12, 24, 9, 0.6  # room is above and below a box


def shortened(name: str) -> str:
    name = "".join(c if c.isprintable() else "?" for c in short_name(name)) or "(unnamed)"
    return name if len(name) <= _LONGEST_NAME else f"{name[:9]}…{name[10 - _LONGEST_NAME :]}"


def drawing_of(graph: CallGraph) -> str:
    shown, gone = graph.around(MOST_FUNCTIONS), graph.gone
    edges = {pair: states for pair, states in graph.edges.items() if {*pair} <= {*shown}}
    order = _callers_first(shown, edges)
    captions = {name: _caption(graph, name, name in gone) for name in order}
    # A call that goes back up is laid out as if it went down.
    arrows = {
        pair: Arrow(min(pair, key=order.index), max(pair, key=order.index))
        for pair in edges
        if pair[0] != pair[1]
    }
    sizes = {name: (_width(lines), _HEIGHT + 2 * _ROOM) for name, lines in captions.items()}
    layout = Layout(sizes, list(arrows.values()))

    parts = []
    for (caller, callee), states in edges.items():
        route = layout.route(arrows[caller, callee]) if caller != callee else []
        is_upward = bool(route) and arrows[caller, callee].source != caller
        for number, state in enumerate(states):
            aside = _APART * (2 * number - len(states) + 1 + 3 * is_upward)
            cell = layout.boxes[caller]
            line = _line(route, aside, is_upward, states[state]) if route else _loop(cell, number)
            parts.append(f'<g class="coco-{state}">{line}</g>')
    for name, lines in captions.items():
        kind = ASKED if name in (graph.caller, graph.callee) else "gone" * (name in gone)
        parts.append(_box(layout.boxes[name], name, lines, f"coco-{kind or 'function'}"))

    width, height = layout.width + 2 * _MARGIN, layout.height
    svg = (
        f'<svg width="{width:.0f}" viewBox="{-_MARGIN} 0 {width:.0f} {height:.0f}" '
        f'style="min-width: {width * _LEAST_SCALE:.0f}px; '
        f'min-height: {height * _LEAST_SCALE:.0f}px">'
        f"{''.join(parts)}</svg>"
    )
    key = [text(words, f"coco-badge coco-{state}", "span") for state, words in _STATES.items()]
    if len(shown) < len(graph.functions):
        key.append(
            text(f"the nearest {len(shown)} of {len(graph.functions):,}", "coco-hint", "span")
        )
    return box("coco-picture tex2jax_ignore mathjax_ignore", svg) + box("coco-key", *key)


def _callers_first(names: Sequence[str], edges: Iterable[tuple[str, str]]) -> list[str]:
    callers, order, seen = defaultdict(list), list[str](), set[str]()
    for caller, callee in sorted(edges):
        callers[callee].append(caller)

    def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for caller in callers[name]:
                visit(caller)
            order.append(name)

    for name in names:
        visit(name)
    return order


def _caption(graph: CallGraph, name: str, is_gone: bool) -> tuple[str, str, str]:
    function = graph.functions[name]
    size = f"{'≈' * function.is_estimated}{function.instructions:,} instructions"
    if name in (graph.sizes or {}):
        size = f"{(graph.sizes or {})[name]:,} bytes"
    return shortened(name), "gone" if is_gone else size, function.linkage or "external"


def _width(lines: Sequence[str]) -> float:
    """A box's width. It fits the longest size, so that the boxes stay put from step to step."""
    return max(len(lines[0]) * _LETTER, max(16, *map(len, lines[1:])) * _SMALL_LETTER) + 14


def _box(cell: Cell, name: str, lines: Sequence[str], kind: str) -> str:
    top = cell.y - _HEIGHT / 2
    words = (
        f'<text x="{cell.x:.1f}" y="{top + 14 + 12.5 * number:.1f}">{escape(line)}</text>'
        for number, line in enumerate(lines)
    )
    return (
        f'<g class="coco-box {kind}"><title>{escape(demangled(name))}</title>'
        f'<rect x="{cell.x - cell.width / 2:.1f}" y="{top:.1f}" width="{cell.width:.1f}" '
        f'height="{_HEIGHT}" rx="5"/>{"".join(words)}</g>'
    )


def _line(route: Sequence[Cell], aside: float, is_upward: bool, count: int) -> str:
    """An arrow's SVG, which runs straight through each row. Each end leans towards the other, so
    that arrows fan out."""
    first, last = route[0], route[-1]
    xs = [_leaning(first, route[1]), *(lane.x for lane in route[1:-1]), _leaning(last, route[-2])]
    xs = [x + aside for x in xs]
    path = ""
    for (left, upper), (right, lower) in pairwise(zip(xs, route, strict=True)):
        top, bottom = upper.y + _HEIGHT / 2, lower.y - _HEIGHT / 2
        middle = (top + bottom) / 2
        path += f"{'L' if path else 'M'}{left:.1f},{top:.1f}C{left:.1f},{middle:.1f} "
        path += f"{right:.1f},{middle:.1f} {right:.1f},{bottom - 5:.1f}v5"
    x, y, back = (xs[0], first.y + _HEIGHT / 2, 7) if is_upward else (xs[-1], bottom, -7)
    times = f'<text x="{x + 9:.1f}" y="{y + back + 2:.1f}">{count}</text>' if count > 1 else ""
    return f'<path d="{path}"/><polygon points="{x:.1f},{y:.1f} {x - 4:.1f},{y + back:.1f} ' + (
        f'{x + 4:.1f},{y + back:.1f}"/>{times}'
    )


def _leaning(cell: Cell, other: Cell) -> float:
    reach = cell.width / 2 - 2 * _APART
    return cell.x + max(-reach, min(reach, (other.x - cell.x) / 4))


def _loop(cell: Cell, number: int) -> str:
    bulge = 16 + 6 * number
    return f'<path d="M{cell.x + cell.width / 2:.1f},{cell.y - 8:.1f}c{bulge},-8 {bulge},24 0,16"/>'
