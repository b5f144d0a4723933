"""The controls, which edit the values of one `Settings`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets
import numpy as np

from cocolab.explore.study.settings import ACCELERATE, FLAGS, SETTINGS, USUAL_SCHEME
from cocolab.kernels.targets import TARGET_NAMES, target_named
from cocolab.lab.page import Showing, explained, text
from cocolab.lab.workbench.pattern_editor import MOST_SHOWN, PatternEditor
from cocolab.pruning.jobs import WINOGRAD
from cocolab.pruning.layer_recipe import DEFAULT_ENTRIES
from cocolab.pruning.methods import METHODS
from cocolab.pruning.patterns import PCONV
from cocolab.storage.patterns import PatternSet
from cocolab.support.cores import usable_cores
from cocolab.support.options import Setting

# Training takes too long to follow a slider, and has a tab of its own.
QUICK_METHODS = tuple(name for name in METHODS if name != "admm")
LEADING = (
    "connectivity",
    "scheme",
    "method",
    "precision",
)  # each goes before the other controls of its kind
# The settings that only one scheme reads.
ONLY_UNDER = {"patterns": USUAL_SCHEME, "square": WINOGRAD}
_OVERALL = SETTINGS.keys() - {"layers", "float32", *FLAGS}
NO_3X3 = "This network has no 3x3 kernels, so patterns and connectivity do not apply."
RATIOS = ("entries", "connectivity", "pointwise")
FREQUENT, NAMED, WHOLE, DRAWN = "most frequent", "PCONV's four", "whole kernels", "drawn"
AS_OVERALL, OWN, DENSE = "as overall", "its own ratios", "left dense"


def _on_offer() -> list[Setting]:
    """Return the settings, with some ranges narrowed to what can be tried here at once."""
    narrower: dict[str, dict[str, Any]] = {
        "patterns": {"slider": (1, MOST_SHOWN)},
        "method": {"choices": QUICK_METHODS},
        "threads": {"slider": (1, max(2, usable_cores()))},
        "precision": {"choices": ("float32", "int8")},
        "target": {"choices": tuple(n for n in TARGET_NAMES if target_named(n).runs_here)},
        "eviction": {"choices": ("llvm", "learned")},
    }
    return [replace(each, **narrower.get(name, {})) for name, each in SETTINGS.items()]


def _control(setting: Setting) -> widgets.Widget | None:
    """Make the widget for a setting, if it has choices or a range or is a switch."""
    if setting.type is bool:
        return widgets.Checkbox(description=setting.name, indent=False)
    if setting.choices:
        return widgets.Dropdown(options=setting.choices, description=setting.name)
    if (ends := setting.slider or setting.within) is None:
        return None
    shared = {"description": setting.name, "min": ends[0], "max": ends[1]}
    if setting.type is float:
        return widgets.FloatSlider(
            step=0.1, readout_format=".1f", continuous_update=False, **shared
        )
    return widgets.IntSlider(continuous_update=False, **shared)


def _place(setting: Setting) -> tuple[bool, ...]:
    """Order the controls of a page: sliders, then lists, then switches."""
    return setting.type is bool, bool(setting.choices), setting.name not in LEADING


class Controls:
    """The widgets that show and edit `values`, which may hold more than they can."""

    def __init__(self, values: Mapping[str, Any], changed: Callable[[], None]) -> None:
        self.values, self._changed = dict(values), changed
        self._showing = Showing()
        made = {each.name: _control(each) for each in sorted(_on_offer(), key=_place)}
        self.by_name = {name: widget for name, widget in made.items() if widget is not None}
        self.pattern_set = widgets.Dropdown(
            options=(FREQUENT, NAMED, WHOLE, DRAWN), description="set"
        )
        self.editor = PatternEditor(lambda masks: self._choose_patterns(masks))
        self.layer = widgets.Dropdown(description="layer")
        self.rule = widgets.Dropdown(options=(AS_OVERALL, OWN, DENSE), description="rule")
        self.of_layer: dict[str, widgets.Widget] = {
            name: _control(SETTINGS[name]) for name in RATIOS
        }
        self._rules, self._in_use = widgets.HTML(), PCONV
        self._only_with_3x3: list[widgets.Widget] = []
        self._only_without: list[widgets.Widget] = []
        self._has_3x3, self._under_one_scheme = True, dict[str, widgets.Widget]()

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
            made = {name: explained(controls[name], SETTINGS[name].help) for name in names}
            self._only_with_3x3 += [made[name] for name in names if SETTINGS[name].for_3x3]
            self._under_one_scheme |= {name: made[name] for name in names if name in ONLY_UNDER}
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
        recipe = rows(self.by_name, *(name for name in self.by_name if name not in FLAGS))
        compiler = rows(self.by_name, *(name for name in self.by_name if name in FLAGS))
        self._suit_the_scheme()
        return {
            "Prune": widgets.VBox([*recipe, instead()]).add_class("coco-snug"),
            "Patterns": widgets.VBox([kind, drawing, instead()]),
            "Layer": widgets.VBox(one_layer),
            "Compile": widgets.VBox(compiler).add_class("coco-tight"),
        }

    def update(self, values: Mapping[str, Any]) -> None:
        self.values = {**self.values, **values}
        self.show()
        self._changed()

    def with_changes(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The values after these changes.

        A choice has a rule for every layer, so a change to the overall recipe puts it aside.
        """
        if self.values["method"] == ACCELERATE and changes.keys() & _OVERALL:
            changes = {"layers": {}, "float32": [], "method": "calibrate", **changes}
        return {**self.values, **changes}

    def suit(self, *, has_3x3: bool) -> None:
        """Hide what would do nothing to this network."""
        for group, shown in ((self._only_with_3x3, has_3x3), (self._only_without, not has_3x3)):
            for widget in group:
                widget.layout.display = None if shown else "none"
        self._has_3x3 = has_3x3
        self._suit_the_scheme()

    def _suit_the_scheme(self) -> None:
        for name, row in self._under_one_scheme.items():
            is_read = self._has_3x3 and self.values["scheme"] == ONLY_UNDER[name]
            row.layout.display = None if is_read else "none"

    def offer_layers(self, names: Sequence[str]) -> None:
        with self._showing:
            self.layer.options = names
            self.layer.index = len(names) // 2 if names else None
        self.show()

    def show_patterns_in_use(self, patterns: PatternSet) -> None:
        """Show the most frequent patterns, which are known only once the network is pruned."""
        self._in_use = patterns
        if isinstance(self.values["patterns"], int):
            self.editor.show(patterns)

    def show(self) -> None:
        with self._showing:
            for name in ("eviction", "scheme"):
                if self.values[name] not in (menu := self.by_name[name]).options:
                    menu.options = (*menu.options, self.values[name])  # the user's own
            only_now = (ACCELERATE,) * (self.values["method"] == ACCELERATE)
            self.by_name["method"].options = QUICK_METHODS + only_now
            for name, widget in self.by_name.items():
                _set(widget, self.values[name])
            self._show_patterns(self.values["patterns"])
            self._show_layer(self.values["layers"])
            self._suit_the_scheme()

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
        self.update(self.with_changes({name: _tidy(value)}))

    def _choose_set(self, kind: str) -> None:
        masks = [[int(tap in pattern) for tap in range(9)] for pattern in self._in_use]
        count = self.by_name["patterns"].value
        self._choose_patterns({FREQUENT: count, NAMED: "pconv", WHOLE: None, DRAWN: masks}[kind])

    def _choose_patterns(self, patterns: Any) -> None:
        values = self.with_changes({"patterns": patterns})
        if isinstance(patterns, int):
            self.update(values)
            return
        # Given patterns bring their own number of entries.
        rules = {
            layer: rule and {name: value for name, value in rule.items() if name != "entries"}
            for layer, rule in values["layers"].items()
        }
        self.update(values | {"entries": DEFAULT_ENTRIES, "layers": rules})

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
    """Round a slider's value, since 3.6 may arrive as 3.6000000000000005."""
    return round(value, 6) if isinstance(value, float) else value


def _set(widget: widgets.Widget, value: Any) -> None:
    """Show the value, if the widget is of the kind that can."""
    if isinstance(widget, widgets.Dropdown):
        widget.value = value if value in widget.options else None
    elif isinstance(value, int | float):
        if hasattr(widget, "max"):
            widget.max = max(widget.max, value)
        widget.value = value
