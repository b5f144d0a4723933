"""The controls, which edit the values of one `Settings`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets
import numpy as np

from cocolab.compiler.flags import SWITCHES
from cocolab.kernels.targets import TARGET_NAMES, target_named
from cocolab.lab.page import Showing, explained, text
from cocolab.lab.workbench.pattern_editor import MOST_SHOWN, PatternEditor
from cocolab.pruning.layer_recipe import DEFAULT_ENTRIES
from cocolab.pruning.methods import METHODS
from cocolab.pruning.patterns import PCONV
from cocolab.storage.choice import FORMATS
from cocolab.storage.patterns import PatternSet
from cocolab.support.cores import usable_cores

HINTS = {
    "patterns": "How many of the commonest patterns to use.",
    "entries": "Weights that each 3x3 kernel keeps.",
    "connectivity": "One 3x3 kernel in this many is kept.",
    "pointwise": "Keep one in this many 1x1, linear or RNN weights.",
    "block": "Filters that share a mask in those layers.",
    "method": "Just cut, or refit on sample or made-up inputs.",
    "allocation": "Global spreads the rates by sensitivity, slowly.",
    "threads": "Cores to run on. Torch gets as many.",
    "precision": "int8 takes its ranges from the calibration data.",
    "storage": "The weight format, where it fits a layer.",
    "target": "The instruction set to generate code for.",
    "eviction": "Who picks the values that leave the registers.",
    "reorder": "Sort kernels by pattern, so that loops need no branch.",
    "reuse_loads": "Load each input once, for all the taps that need it.",
    "vectorize": "Generated SIMD code. Off: plain Numba loops.",
    "fuse": "Do sums, ReLU and pools inside the convolution.",
    "simplify": "Fold BatchNorm, and drop what changes nothing.",
    "fast_math": "Allow rewrites that change rounding.",
}
# Training takes too long to follow a slider, and has a tab of its own.
QUICK_METHODS = tuple(name for name in METHODS if name != "admm")
FOR_3X3 = ("connectivity", "patterns", "entries")
NO_3X3 = "This network has no 3x3 kernels, so patterns and connectivity do not apply."
RATIOS = ("entries", "connectivity", "pointwise")
FREQUENT, NAMED, WHOLE, DRAWN = "most frequent", "PCONV's four", "whole kernels", "drawn"
AS_OVERALL, OWN, DENSE = "as overall", "its own ratios", "left dense"


def _slider(name: str, most: int) -> widgets.Widget:
    options = {"description": name, "min": 1, "max": most, "continuous_update": False}
    if name in ("connectivity", "pointwise"):
        return widgets.FloatSlider(step=0.1, readout_format=".1f", **options)
    return widgets.IntSlider(**options)


class Controls:
    """`values` is the truth, and the widgets show it. It may hold more than they can."""

    def __init__(self, values: Mapping[str, Any], changed: Callable[[], None]) -> None:
        self.values, self._changed = dict(values), changed
        self._showing = Showing()
        limits = {"patterns": MOST_SHOWN, "entries": 9, "connectivity": 12, "pointwise": 12}
        targets = tuple(name for name in TARGET_NAMES if target_named(name).runs_here)
        choices = {"method": QUICK_METHODS, "allocation": ("uniform", "global")}
        choices |= {"storage": ("auto", *FORMATS), "target": targets}
        choices |= {"precision": ("float32", "int8"), "eviction": ("llvm", "learned")}
        sliders = limits | {"block": 16, "threads": max(2, usable_cores())}
        self.by_name: dict[str, widgets.Widget] = {
            **{name: _slider(name, most) for name, most in sliders.items()},
            **{name: widgets.Dropdown(options=o, description=name) for name, o in choices.items()},
            **{name: widgets.Checkbox(description=name, indent=False) for name in SWITCHES},
        }
        self.pattern_set = widgets.Dropdown(
            options=(FREQUENT, NAMED, WHOLE, DRAWN), description="set"
        )
        self.editor = PatternEditor(lambda masks: self._choose_patterns(masks))
        self.layer = widgets.Dropdown(description="layer")
        self.rule = widgets.Dropdown(options=(AS_OVERALL, OWN, DENSE), description="rule")
        self.of_layer = {name: _slider(name, limits[name]) for name in RATIOS}
        self._rules, self._in_use = widgets.HTML(), PCONV
        self._only_with_3x3: list[widgets.Widget] = []
        self._only_without: list[widgets.Widget] = []

        for name, widget in self.by_name.items():
            self._watch(widget, partial(self._edit, name))
        self._watch(self.pattern_set, self._choose_set)
        self._watch(self.rule, self._choose_rule)
        for name, widget in self.of_layer.items():
            self._watch(widget, partial(self._edit_layer, name))
        self._watch(self.layer, lambda _: self.show())
        self.show()

    def pages(self) -> dict[str, widgets.Widget]:
        def rows(controls: Mapping[str, widgets.Widget], *names: str) -> list[widgets.Widget]:
            made = {name: explained(controls[name], HINTS[name]) for name in names}
            self._only_with_3x3 += [made[name] for name in names if name in FOR_3X3]
            return list(made.values())

        def instead() -> widgets.Widget:
            self._only_without.append(
                widgets.HTML(text(NO_3X3, "coco-hint"), layout={"display": "none"})
            )
            return self._only_without[-1]

        kind = explained(self.pattern_set, "Where the patterns come from.")
        drawing = explained(self.editor, "Click a cell to keep or drop that weight.")
        one_layer = [
            explained(self.layer, "The layer to set here, and to look inside."),
            explained(self.rule, "Whether this layer departs from the overall recipe."),
            *rows(self.of_layer, *RATIOS),
            self._rules,
        ]
        self._only_with_3x3 += [kind, drawing]
        recipe = rows(self.by_name, *FOR_3X3, "pointwise", "block", "allocation", "method")
        choices = "precision", "storage", "target", "eviction"
        compiler = rows(self.by_name, "threads", *choices, *SWITCHES)
        return {
            "Prune": widgets.VBox([*recipe, instead()]),
            "Patterns": widgets.VBox([kind, drawing, instead()]),
            "Layer": widgets.VBox(one_layer),
            "Compile": widgets.VBox(compiler).add_class("coco-tight"),
        }

    def update(self, values: Mapping[str, Any]) -> None:
        self.values = {**self.values, **values}
        self.show()
        self._changed()

    def suit(self, *, has_3x3: bool) -> None:
        """Hide what would do nothing to this network."""
        for group, shown in ((self._only_with_3x3, has_3x3), (self._only_without, not has_3x3)):
            for widget in group:
                widget.layout.display = None if shown else "none"

    def offer_layers(self, names: Sequence[str]) -> None:
        with self._showing:
            self.layer.options = names
            self.layer.index = len(names) // 2 if names else None
        self.show()

    def show_patterns_in_use(self, patterns: PatternSet) -> None:
        """The most frequent ones are known only once the network is pruned."""
        self._in_use = patterns
        if isinstance(self.values["patterns"], int):
            self.editor.show(patterns)

    def show(self) -> None:
        with self._showing:
            if self.values["eviction"] not in (policies := self.by_name["eviction"]).options:
                policies.options = (*policies.options, self.values["eviction"])  # the user's own
            for name, widget in self.by_name.items():
                _set(widget, self.values[name])
            self._show_patterns(self.values["patterns"])
            self._show_layer(self.values["layers"])

    def _show_patterns(self, patterns: Any) -> None:
        counted = isinstance(patterns, int)
        named = {"pconv": NAMED, "None": WHOLE}.get(str(patterns), DRAWN)
        self.pattern_set.value = FREQUENT if counted else named
        self.by_name["patterns"].disabled = self.by_name["entries"].disabled = not counted
        if isinstance(patterns, list):
            self.editor.show(tuple(tuple(np.flatnonzero(mask).tolist()) for mask in patterns))
        elif not counted:
            self.editor.show(PCONV if patterns else (tuple(range(9)),))

    def _show_layer(self, rules: Mapping[str, Any]) -> None:
        own = rules.get(self.layer.value, AS_OVERALL)
        self.rule.value = AS_OVERALL if own == AS_OVERALL else DENSE if own is None else OWN
        for name, widget in self.of_layer.items():
            _set(widget, (own if isinstance(own, dict) else {}).get(name, self.values[name]))
        self.of_layer["entries"].disabled = self.by_name["entries"].disabled
        listed = ", ".join(rules) or "none"
        self._rules.value = text(f"Layers with a rule of their own: {listed}.", "coco-hint")

    def _watch(self, widget: widgets.Widget, action: Callable[[Any], None]) -> None:
        widget.observe(lambda change: None if self._showing.now else action(change.new), "value")

    def _edit(self, name: str, value: Any) -> None:
        self.update({name: _tidy(value)})

    def _choose_set(self, kind: str) -> None:
        masks = [[int(tap in pattern) for tap in range(9)] for pattern in self._in_use]
        count = self.by_name["patterns"].value
        self._choose_patterns({FREQUENT: count, NAMED: "pconv", WHOLE: None, DRAWN: masks}[kind])

    def _choose_patterns(self, patterns: Any) -> None:
        if isinstance(patterns, int):
            self.update({"patterns": patterns})
            return
        # Given patterns bring their own number of entries.
        rules = {
            layer: rule and {name: value for name, value in rule.items() if name != "entries"}
            for layer, rule in self.values["layers"].items()
        }
        self.update({"patterns": patterns, "entries": DEFAULT_ENTRIES, "layers": rules})

    def _choose_rule(self, rule: str) -> None:
        rules = {
            name: own for name, own in self.values["layers"].items() if name != self.layer.value
        }
        if rule != AS_OVERALL and self.layer.value is not None:
            rules[self.layer.value] = None if rule == DENSE else {}
        self.update({"layers": rules})

    def _edit_layer(self, name: str, value: float) -> None:
        if self.layer.value is not None:
            rules = dict(self.values["layers"])
            rules[self.layer.value] = {
                **(rules.pop(self.layer.value, None) or {}),
                name: _tidy(value),
            }
            self.update({"layers": rules})


def _tidy(value: Any) -> Any:
    """A slider's 3.6 may arrive as 3.6000000000000005."""
    return round(value, 6) if isinstance(value, float) else value


def _set(widget: widgets.Widget, value: Any) -> None:
    """Show the value, if the widget is of the kind that can."""
    if isinstance(widget, widgets.Dropdown):
        widget.value = value if value in widget.options else None
    elif isinstance(value, int | float):
        if hasattr(widget, "max"):
            widget.max = max(widget.max, value)
        widget.value = value
