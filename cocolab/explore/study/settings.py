"""One point in the space of experiments: how to prune, and how to compile."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from cocolab.compiler.flags import Flags
from cocolab.pruning import Recipe
from cocolab.pruning.layers import Kind, find_layers
from cocolab.pruning.methods import METHODS
from cocolab.pruning.recipe import FIELDS
from cocolab.support.options import refuse_unknown

FLAGS = tuple(flag.name for flag in dataclasses.fields(Flags))
NAMES = (*FIELDS, "method", *FLAGS)
NEED_DATA = ("calibrate", "admm")


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: Recipe = field(default_factory=Recipe)
    method: str = "magnitude"
    flags: Flags = field(default_factory=Flags)

    def __post_init__(self) -> None:
        refuse_unknown([self.method], METHODS, "method")

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Settings":
        """A setting that the row lacks has its default, and a policy's file need not exist."""
        values = cls().values() | dict(row)
        return cls(
            recipe=Recipe(**{name: values[name] for name in FIELDS}),
            method=values["method"],
            flags=Flags(**{name: values[name] for name in FLAGS}).as_written,
        )

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """With other values for some of the recipe's fields, the method or the flags."""
        refuse_unknown(values, NAMES, "setting")
        everything = {**self.values(), **self.flags.by_name, **values}
        return Settings(
            recipe=Recipe(**{name: everything[name] for name in FIELDS}),
            method=everything["method"],
            flags=Flags.of({name: everything[name] for name in FLAGS}),
        )

    def values(self) -> dict[str, Any]:
        """Every setting by name, in plain values that JSON can hold."""
        recipe = json.loads(self.recipe.to_json())
        pruning = {name: recipe[name] for name in FIELDS}
        return {**pruning, "method": self.method, **self.flags.as_written.by_name}

    def unusual(self) -> dict[str, Any]:
        """The recipe's fields and the flags that differ from their defaults."""
        usual = Settings(method=self.method).values()
        return {name: value for name, value in self.values().items() if value != usual[name]}

    @property
    def reads_data(self) -> bool:
        """Whether pruning or compiling has a use for calibration data."""
        measures = self.recipe.allocation == "global" and self.method != "data-free"
        return measures or self.method in NEED_DATA or self.flags.precision == "int8"

    @property
    def as_written(self) -> "Settings":
        """What `of_row` gives for its row."""
        return dataclasses.replace(self, flags=self.flags.as_written)

    @property
    def as_scored(self) -> "Settings":
        """Without the flags that change only the last bits of an answer.

        In int8 that is few of them, since the others decide which layers are rounded.
        """
        flags = Flags()
        if self.flags.precision == "int8":
            flags = dataclasses.replace(self.flags, threads=flags.threads, tune=0, eviction="llvm")
        return dataclasses.replace(self, flags=flags)

    def __str__(self) -> str:
        return self.describe()

    def describe(self, *, has_3x3: bool = True) -> str:
        flags = [f"{name}={value}" for name, value in self.unusual().items() if name in FLAGS]
        return ", ".join([describe_recipe(self.recipe, has_3x3=has_3x3), self.method, *flags])


def has_3x3(model: nn.Module) -> bool:
    """Without such kernels, `patterns`, `entries` and `connectivity` do nothing."""
    return any(layer.kind is Kind.KERNELS for layer in find_layers(model))


def describe_recipe(recipe: Recipe, *, has_3x3: bool = True) -> str:
    """Its patterns, or else its `pointwise`, and whatever else is not the default."""
    patterns = recipe.patterns
    drawn = isinstance(patterns, tuple) and f"{len(patterns)} drawn patterns"
    parts = [drawn or f"patterns={patterns}"]
    names = ["entries", "connectivity", "pointwise", "block", "allocation"]
    if not has_3x3:
        parts, names = [f"pointwise={recipe.pointwise:g}"], ["block", "allocation"]
    for name in names:
        if (value := getattr(recipe, name)) != getattr(Recipe(), name):
            parts.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    if recipe.layers:
        parts.append(f"own rule for {', '.join(recipe.layers)}")
    return ", ".join(parts)
