"""Draws where a frame's time goes."""

import io
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cocolab.apps.media.report import Report, Span
from cocolab.support.files import write_whole
from cocolab.support.plotting import BLUE, GREEN, INK, ORANGE, name_axes, new_figure

_COLOURS = {"decode": GREEN, "process": BLUE, "encode": ORANGE}
_FRAMES_SHOWN = 4


def time_chart(report: Report, parts: Mapping[str, float], *, title: str = "") -> Figure:
    """Draws the stages' threads as they really ran, beside the cost of each stage and part."""
    costs = [
        ("decode", report.decode, GREEN),
        *((name, seconds, BLUE) for name, seconds in parts.items()),
        ("encode", report.encode, ORANGE),
    ]
    has_timeline = bool(report._spans.get("process"))
    height = max(2.3, 1 + 0.19 * len(costs))
    figure, _ = new_figure(10 if has_timeline else 6, height, 1 + has_timeline)
    figure.set_layout_engine("constrained", wspace=0.06)
    _draw_costs(figure.axes[-1], costs)
    if has_timeline:
        _draw_timeline(figure.axes[0], report._spans)
        pace = f"{report.fps:.1f} frames a second, or one every {1e3 / report.fps:.1f} ms"
        name_axes(figure.axes[0], "ms", title=f"{title}: {pace}" if title else pace)
    return figure


def save_chart(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=150)
    write_whole(path, content.getvalue())


def _draw_costs(axes: Axes, costs: list[tuple[str, float, str]]) -> None:
    names, seconds, colours = zip(*costs, strict=True)
    bars = axes.barh(range(len(costs)), [1e3 * each for each in seconds], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3, color=INK, fontsize=8.5)
    axes.set_yticks(range(len(costs)), names, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    name_axes(axes, "ms a frame", title="Blue: the parts of the compiled graph, timed on their own")


def _draw_timeline(axes: Axes, spans: Mapping[str, list[Span]]) -> None:
    """Draws a stretch of typical length, from while all three threads had work."""
    processing = spans["process"]
    working = [span for span in processing if span[0] < spans["decode"][-1][0]] or processing
    count = min(_FRAMES_SHOWN, len(working))
    stretches = [
        (first[0], last[1]) for first, last in zip(working, working[count - 1 :], strict=False)
    ]
    start, end = sorted(stretches, key=lambda span: span[1] - span[0])[len(stretches) // 2]
    for lane, (stage, colour) in enumerate(_COLOURS.items()):
        bars = [(1e3 * (began - start), 1e3 * (ended - began)) for began, ended in spans[stage]]
        axes.broken_barh(bars, (lane - 0.35, 0.7), facecolors=[(colour, 1), (colour, 0.65)])
    axes.set_xlim(0, 1e3 * (end - start))
    axes.set_yticks(range(len(_COLOURS)), [f"{stage} thread" for stage in _COLOURS])
    axes.invert_yaxis()
