"""What the rewrite explorer shows of one step: the rule, four figures, and two drawings."""

from collections.abc import Mapping, Sequence
from functools import partial

import ipywidgets as widgets

from cocolab.explore.rewrites.replay import Change, Step
from cocolab.graph.drawing.svg import MOST_BOXES, svg_of
from cocolab.graph.graph import Rewrite
from cocolab.graph.rewriting.rule import Rule
from cocolab.lab.page import Panel, box, text
from cocolab.support.text import quantity

_MOST_BOXES_NEAR = 40
_MOVED_IN_MEMORY = "Here it moves a tensor in memory, so a later sum may round another way."


class StepView(widgets.VBox):
    def __init__(self) -> None:
        self.rule, self.drawings = Panel("coco-rule"), Panel("coco-drawings")
        self.cards = {
            name: Panel("coco-card").add_class(f"coco-{name}")
            for name in ("nodes", "flops", "change", "total")
        }
        cards = widgets.HBox(list(self.cards.values())).add_class("coco-cards")
        super().__init__([self.rule, cards, self.drawings])
        self.add_class("coco-right")

    def fade(self) -> None:
        for panel in (self.rule, self.drawings, *self.cards.values()):
            panel.fade()


def about_rewrite(rewrite: Rewrite, rules: Mapping[str, Rule]) -> str:
    rule, kind = rules[rewrite.rule], "exact" if rewrite.exact else "fast-math"
    caveat = f" {_MOVED_IN_MEMORY}" if rule.exact and not rewrite.exact else ""
    badge, family = (
        text(kind, f"coco-badge coco-{kind}", "span"),
        text(rule.family, "coco-hint", "span"),
    )
    return (
        box("coco-headline", text(rule.name, tag="b"), badge, family)
        + text(rule.description + caveat)
        + text(f"{rewrite.before}  →  {rewrite.after}", "coco-formula")
    )


def about_all(rewrites: Sequence[Rewrite], fast_math: bool) -> str:
    exact = sum(rewrite.exact for rewrite in rewrites)
    tally = f"{exact:,} exact and {len(rewrites) - exact:,} fast-math. Press Next to watch each."
    mode = (
        "Fast-math is on, so a rule may change how a result is rounded."
        if fast_math
        else "Fast-math is off, so every bit is kept. Turn it on to let more rules fire."
    )
    headline = "All steps at once" if rewrites else "No rule fits"
    return (
        box("coco-headline", text(headline, tag="b"))
        + text(tally if rewrites else "The graph stays as it is.")
        + text(mode, "coco-hint")
    )


def nodes_card(step: Step) -> str:
    counts = f"{len(step.before.nodes):,} → {len(step.after.nodes):,}"
    return _card("Nodes", counts, f"{len(step.removed):,} went, {len(step.added):,} came")


def flops_card(step: Step) -> str:
    before, after = (quantity(graph.flops, digits=3) for graph in (step.before, step.after))
    went, came = step.multiply_adds
    note = (
        f"multiply-adds in what changed: {went:,} → {came:,}"
        if went != came
        else "as many as before"
    )
    return _card("FLOPs", f"{before} → {after}", note)


def change_card(name: str, change: Change) -> str:
    among = f"of {change.elements:,} outputs"
    if change.same_bits:
        return _card(name, "none", "every bit is the same on these inputs")
    if change.non_finite:
        only = "" if change.moved or change.zero_signs else "only "
        note = f"{only}that changed, in {change.non_finite:,} {among}"
        others = f"; others by {change.largest:.1e}" if change.moved else ""
        return _card(name, "NaN or inf", note + others)
    if not change.largest and not change.moved:
        return _card(name, "0", f"only the sign of a zero, in {change.zero_signs:,} {among}")
    return _card(name, f"{change.largest:.1e}", f"where the largest output is {change.scale:.3g}")


def drawings(step: Step, reach: int | None) -> str:
    """The graphs before and after a step. For all steps at once, they are drawn from the top."""
    removed, added = step.removed, step.added
    around = [*removed, *added, *step.border] if step.rewrite else []
    most = _MOST_BOXES_NEAR if around and reach is not None else MOST_BOXES
    draw = partial(svg_of, around=around, reach=reach, most=most)
    return box(
        "coco-pair",
        _side("Before", "went", draw(step.before, removed=removed)),
        _side("After", "came", draw(step.after, added=added)),
    )


def _side(name: str, verb: str, svg: str) -> str:
    heading = box("coco-heading", name, text(f"what {verb}", f"coco-badge coco-{verb}", "span"))
    return box("", heading, box("coco-graph tex2jax_ignore mathjax_ignore", svg))


def _card(name: str, value: str, note: str) -> str:
    return text(name, "coco-name") + text(value, "coco-value") + text(note, "coco-hint")
