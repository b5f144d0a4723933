"""A recipe says which zeros a network should have. It is a value: compared, hashed and saved."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from cocolab.errors import InputError
from cocolab.pruning.layer_recipe import CHECKS, DEFAULT_ENTRIES, LayerRecipe, checked
from cocolab.support.files import decoded
from cocolab.support.options import refuse_unknown, shown

FORMAT_VERSION = 1


class Frozen(Mapping[str, Any]):
    """A dict that cannot change, and so can be hashed."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to prune, and how far.

    Attributes:
        patterns: How many of the network's most frequent patterns to use; or "pconv"; or a list
            of 3x3 masks; or None for whole kernels.
        entries: The weights that a frequent pattern keeps, 1 to 9.
        connectivity: One 3x3 kernel in this many is kept, except in first and depthwise layers.
        pointwise: One weight in this many is kept in 1x1, linear, attention and recurrent
            layers, except in an output head.
        block: The filters, or (filters, channels), that share one mask in those layers.
        allocation: "uniform" gives every layer the same rates. "global" keeps as many FLOPs in
            all, and spreads them over the layers by sensitivity.
        layers: A layer's name or a glob, to a dict of the fields above or to None for dense.
            The last match wins.
    """

    patterns: int | str | Sequence[Any] | None = 8
    entries: int = DEFAULT_ENTRIES
    connectivity: float = 1.0
    pointwise: float = 1.0
    block: int | tuple[int, int] = 4
    allocation: str = "uniform"
    layers: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    # Dicts are equal in any order, but here the order decides which match wins.
    _order: tuple[str, ...] = field(init=False, repr=False, default=())

    def __new__(cls, /, *unnamed: Any, **given: Any) -> "Recipe":
        if unnamed:
            raise InputError("A recipe's fields must be named, as in Recipe(patterns=8).")
        refuse_unknown(given, FIELDS, "recipe field")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in checked({name: getattr(self, name) for name in CHECKS}).items():
            object.__setattr__(self, name, value)
        self.rule({})
        refuse_unknown([self.allocation], ["uniform", "global"], "allocation")
        if not isinstance(self.layers, Mapping) or not all(isinstance(n, str) for n in self.layers):
            raise InputError(
                f"layers must be a dict by layer name or glob, not {shown(self.layers)}."
            )
        layers = {name: self._checked_layer(name, value) for name, value in self.layers.items()}
        object.__setattr__(self, "layers", Frozen(layers))
        object.__setattr__(self, "_order", tuple(layers))

    def rule(self, changes: Mapping[str, Any]) -> LayerRecipe:
        """The rule for a layer whose entry in `layers` is `changes`."""
        return LayerRecipe(**{name: changes.get(name, getattr(self, name)) for name in CHECKS})

    def to_json(self) -> str:
        values = {name: getattr(self, name) for name in FIELDS}
        return json.dumps({"version": FORMAT_VERSION, **values}, default=dict)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """Read what `to_json` wrote, or a hand-written object with some of the fields."""
        if not isinstance(text, str | bytes):
            raise InputError(f"from_json takes the text of a recipe, not {type(text).__name__}.")
        text = decoded(
            text.encode(errors="replace") if isinstance(text, str) else text, "The recipe"
        )
        try:
            values = json.loads(
                text, object_pairs_hook=_unrepeated, parse_float=_number, parse_int=_number
            )
        except json.JSONDecodeError as error:
            raise InputError(f"The recipe is not valid JSON: {error}.") from None
        except RecursionError:
            raise InputError(
                "The recipe is nested too deeply. No field goes past a list of masks."
            ) from None
        if not isinstance(values, dict):
            raise InputError('A recipe must be a JSON object, such as {"connectivity": 3.6}.')
        version = values.pop("version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise InputError(
                f"The recipe has format version {shown(version)}, but this cocolab reads version "
                f"{FORMAT_VERSION}. Upgrade cocolab."
            )
        return cls(**values)

    def _checked_layer(self, name: str, changes: Any) -> Frozen | None:
        if changes is None:
            return None
        if not isinstance(changes, Mapping):
            raise InputError(
                f"layers[{name!r}] must be a dict of fields or None, not {shown(changes)}."
            )
        try:
            changes = checked(changes)
            self.rule(changes)
        except InputError as error:
            raise InputError(f"In layers[{name!r}]: {error}") from None
        return Frozen(changes)


FIELDS = tuple(each.name for each in fields(Recipe) if each.init)


def require_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise InputError(f"recipe must be a cocolab.Recipe, not {type(recipe).__name__}.")


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise InputError(f"The recipe gives {key!r} {times} times. Keep one.")
    return dict(pairs)


def _number(text: str) -> int | float:
    """JSON has one kind of number, and some writers spell 8 as 8.0."""
    if not math.isfinite(value := float(text)):
        raise InputError(
            f"The recipe has a number that is too large, {shown(text)}. Give a smaller one."
        )
    return int(value) if value.is_integer() else value
