"""A search's figures."""

from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cocolab.explore.wootz.sequitur import START, Grammar, Name
from cocolab.explore.wootz.space import Choice, Piece
from cocolab.explore.wootz.trials import TrialLog
from cocolab.pruning import Recipe
from cocolab.support.plotting import BLUE, GREY, INK, ORANGE, name_axes, new_figure

MOST_ROWS, MOST_NAMES = 24, 8
_LEGEND: dict[str, Any] = {"ncols": 4, "frameon": False, "fontsize": 8.5, "labelcolor": INK}
_TEXT: dict[str, Any] = {"color": INK, "fontsize": 8, "parse_math": False}


def trials_figure(
    search: TrialLog, baseline: TrialLog | None, dense: float, *, is_top_1: bool
) -> Figure:
    figure, panels = new_figure(9, 3.8, 2, sharex=True)
    column, scale, heading = ("size", 100, "Weights kept (%)")
    if search.is_timed:
        column, scale, heading = ("latency_ms", 1, "Latency at batch 1 (ms)")
    percent = 100 if is_top_1 else 1
    for axes, score in zip(panels, ("first_accuracy", "accuracy"), strict=True):
        for each in filter(None, (baseline, search)):
            colour, label = (BLUE, "From blocks") if each.blocks else (ORANGE, "Baseline")
            x = [scale * getattr(trial, column) for trial in each.trials]
            y = [percent * getattr(trial, score) for trial in each.trials]
            axes.plot(x, y, "o" if each.blocks else "s", color=colour, markersize=3.5, label=label)
        axes.axhline(percent * dense, color=INK, linewidth=0.8, label="Dense")
    for number, threshold in enumerate(search.thresholds):
        style = {"linewidth": 0.8, "linestyle": "--", "label": None if number else "Wanted"}
        panels[1].axhline(percent * threshold, color=GREY, **style)
    metric = f"Your metric ({'higher' if search.direction > 0 else 'lower'} is better)"
    name_axes(panels[0], heading, "Top-1 accuracy (%)" if is_top_1 else metric, "As assembled")
    name_axes(panels[1], heading, title="After fine-tuning, where it helps")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside lower center", **_LEGEND)
    return figure


def blocks_figure(search: TrialLog, modules: list[str], grammar: Grammar) -> Figure:
    figure, (left, right) = new_figure(9, 5.5, 2, width_ratios=(3, 2))
    choices = dict.fromkeys(choice for each in search.configurations for choice in each)
    shares = sorted(choice for choice in choices if not isinstance(choice, Recipe))
    recipes = [choice for choice in choices if isinstance(choice, Recipe)]
    words: dict[Choice, str] = {share: f"{100 * share:g}%" for share in shares}
    words |= {recipe: f"recipe {number}" for number, recipe in enumerate(recipes, 1)}
    _draw_rules(left, search, modules, grammar, words)
    _draw_reuse(right, search, words)
    return figure


def _draw_rules(
    axes: Axes, search: TrialLog, names: list[str], grammar: Grammar, words: dict[Choice, str]
) -> None:
    """Draw a row for each rule, with a cell for each of its pieces."""
    counts, blocks = grammar.frequencies(), set(search.blocks)
    rules = sorted(grammar.rules.keys() - {START}, key=lambda name: (-counts[name], name.number))
    labels = []
    for row, name in enumerate(rules[:MOST_ROWS]):
        pieces = grammar.expansion(name)
        for module, choice in pieces:
            colour = colormaps["tab10"](list(words).index(choice) % 10)
            axes.barh(row, 0.96, 0.84, module - 0.48, color=colour, alpha=0.35)
            axes.text(module, row, words[choice], ha="center", va="center", **_TEXT)
        if pieces in blocks:
            axes.barh(row, len(pieces), 0.9, pieces[0].module - 0.5, fill=False, edgecolor=INK)
        body = " ".join(_symbol(part, words) for part in grammar.rules[name])
        labels.append(f"{name} → {body}  ({counts[name]}x)")
    axes.set_yticks(range(len(labels)), labels, **_TEXT)
    modules = [f"{number}\n{name}" for number, name in enumerate(names, 1)]
    if len(modules) > MOST_NAMES:
        modules = [label.partition("\n")[0] for label in modules]
    axes.set_xticks(range(len(modules)), modules, **_TEXT)
    axes.set(xlim=(-0.6, len(modules) - 0.4), ylim=(max(len(labels), 8) - 0.4, -0.6))
    title = f"{_how_many(len(rules))} rules; a framed one is a block"
    name_axes(axes, "Module", title=title)


def _draw_reuse(axes: Axes, search: TrialLog, words: dict[Choice, str]) -> None:
    uses = search.block_uses()
    shown = sorted(uses, key=uses.__getitem__, reverse=True)[:MOST_ROWS]
    axes.barh(range(len(shown)), [uses[block] for block in shown], 0.7, color=BLUE)
    labels = [" ".join(_symbol(piece, words) for piece in block) for block in shown]
    axes.set_yticks(range(len(shown)), labels, **_TEXT)
    axes.locator_params(axis="x", integer=True)
    axes.set_ylim(max(len(shown), 8) - 0.4, -0.6)
    title = f"{_how_many(len(uses))} blocks"
    name_axes(axes, f"Configurations that use it, of {len(search.configurations)}", title=title)


def _how_many(count: int) -> str:
    return f"The commonest {MOST_ROWS} of {count}" if count > MOST_ROWS else f"All {count}"


def _symbol(symbol: Name | Piece, words: dict[Choice, str]) -> str:
    return (
        str(symbol) if isinstance(symbol, Name) else f"{symbol.module + 1}:{words[symbol.choice]}"
    )
