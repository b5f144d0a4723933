"""The ways in which a search may prune each layer, and quick stand-ins for timing them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from cocolab.compiler import Compiled
from cocolab.compiler.drafts import draft
from cocolab.compiler.explain import Row
from cocolab.compiler.flags import Flags
from cocolab.explore.budget.choice import Choice
from cocolab.graph import Graph, capture
from cocolab.pruning import Recipe
from cocolab.pruning.allocation.ladders import Ladders
from cocolab.pruning.allocation.levels import Level
from cocolab.pruning.jobs import WINOGRAD, check_names, plan, scheme_of
from cocolab.pruning.layers import Kind, PrunableLayer
from cocolab.pruning.planner import Planner
from cocolab.support.caching import cached

NO_ZEROS = "dense"

Entry = dict[str, Any] | None  # of `Recipe.layers`


@dataclass(frozen=True, eq=False)
class Family:
    """One shape of zeros: a scheme, and the fields of a recipe that it needs."""

    name: str
    scheme: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    kinds: Collection[Kind] = tuple(Kind)
    in_floats: bool = True
    in_integers: bool = True


_ANY_RATE = {"patterns": None}  # or a 3x3 layer could keep only whole numbers of its nine taps
_PLACES = (Kind.PLACES,)
FAMILIES = (
    Family("channels", "channel", _ANY_RATE),
    Family("blocks of 4x4", "block", _ANY_RATE | {"block": (4, 4)}, in_floats=False),
    Family("blocks of 4x1", "block", _ANY_RATE | {"block": 4}),
    Family("unstructured", "unstructured", _ANY_RATE),
    Family("patterns", "pattern", kinds=(Kind.KERNELS,)),
    Family("winograd", WINOGRAD, {"block": 1}, _PLACES, in_integers=False),
    # A word of int16 holds two channels, so finer zeros would save nothing.
    Family("winograd, pairs", WINOGRAD, {"block": (1, 2)}, _PLACES, in_floats=False),
    Family("winograd, blocks of 4x2", WINOGRAD, {"block": (4, 2)}, _PLACES),
)


@dataclass(frozen=True)
class Space:
    """Each family's levels, for each layer that `recipe` does not name.

    `scheme` is the one that recipes will be pruned under. A layer of another family names its own.
    """

    model: nn.Module
    example: Tensor
    recipe: Recipe
    scheme: str
    families: Sequence[Family]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the copies of the network, which a worker makes for itself."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def layers(self) -> dict[PrunableLayer, int]:
        """The layers that run, in that order, with their multiply-adds."""
        return {layer: work for layer, work in self._plain.flow.work.items() if work}

    def rows_in(self, network: Compiled) -> dict[str, list[Row]]:
        """Each layer's rows in `explain()`. A tied weight has several, and one folded away none."""
        rows = [row for row in network.build.rows if row.bytes]
        is_bare = len(self.layers) == 1  # a network that is one layer has no name for it
        return {
            layer.name: [row for row in rows if is_bare or _runs_in(layer, row.name)]
            for layer in self.layers
        }

    def ladders(self, family: Family) -> Ladders:
        planner = self._converted if family.scheme == WINOGRAD else self._plain
        return planner.ladders(replace(self._free_only, **family.fields), family.scheme, {})

    @cached_property
    def levels(self) -> dict[str, dict[str, list[Level]]]:
        """By family and layer, the levels that prune. Their changes are whole entries."""
        return {family.name: self._levels_in(family) for family in self.families}

    def recipe_with(self, entries: Mapping[str, Entry]) -> Recipe:
        """The recipe that gives these layers these entries, and leaves other free ones dense."""
        layers = {**self.recipe.layers, **self._all_dense, **entries}
        return replace(self.recipe, allocation="uniform", layers=layers)

    def prunes(self, recipe: Recipe) -> bool:
        planner = self._plain
        check_names(recipe, planner.layers)
        return bool(plan(planner.layers, recipe, planner.flow, self.scheme, {}, advise=False))

    def release(self) -> None:
        """Free the copies of the network that only timing and probing need."""
        vars(self).pop("_converted", None)
        self._traces.clear()

    def family_of(self, recipe: Recipe, layer: PrunableLayer) -> str:
        """What to call the zeros that a recipe gives a layer."""
        scheme, entry = scheme_of(recipe, layer, self.scheme), recipe.layers.get(layer.name) or {}
        if scheme is None or not any(map(layer.matches, recipe.layers)):
            return NO_ZEROS
        for family in self.families:
            if family.scheme == scheme and family.fields.items() <= entry.items():
                return family.name
        return str(scheme)

    def draft(self, choice: Choice, flags: Flags) -> Compiled:
        """A network that takes as long as the choice will, though its answers are worthless.

        Pruning by magnitude stands in for any method, as it leaves as many weights.
        """
        recipe = choice.recipe

        def traced() -> tuple[Planner, Graph]:
            planner = self._plain
            if converted:
                planner = Planner(self.model, recipe, self.scheme, self.example)
            return planner, capture(planner.model, self.example)

        converted = tuple(k for k in self.layers if scheme_of(recipe, k, self.scheme) == WINOGRAD)
        planner, graph = cached(self._traces, converted, traced, size=2)
        zeroed: dict[str, Tensor] = {}
        for job in plan(planner.layers, recipe, planner.flow, self.scheme, {}, advise=False):
            weight = job.layer.weight.detach() * job.mask_by_magnitude()
            zeroed |= dict.fromkeys(job.layer.keys, weight)
        flags = replace(flags, precision=choice.precision, tune=0)
        return draft(graph.with_weights(zeroed), self.example, flags, choice.float32)

    def _levels_in(self, family: Family) -> dict[str, list[Level]]:
        own = {} if family.scheme == self.scheme else {"scheme": family.scheme}

        def as_entries(levels: Iterable[Level]) -> list[Level]:
            return [Level(share, {**own, **family.fields, **(its or {})}) for share, its in levels]

        ladders = self.ladders(family).levels.items()
        return {k.name: as_entries(levels[1:]) for k, levels in ladders if k.kind in family.kinds}

    @cached_property
    def _all_dense(self) -> dict[str, Entry]:
        plain = self.ladders(Family("", "pattern" if self.scheme == WINOGRAD else self.scheme))
        return dict.fromkeys(layer.name for layer in plain.free)

    @property
    def _free_only(self) -> Recipe:
        """The recipe's shapes. A rate just above 1 serves only to bring layers into the search."""
        rates: dict[str, Any] = {"connectivity": 1.01, "pointwise": 1.01, "allocation": "global"}
        return replace(self.recipe, **rates, layers=dict.fromkeys(self.recipe.layers))

    @cached_property
    def _converted(self) -> Planner:
        return Planner(self.model, self._free_only, WINOGRAD, self.example)

    @cached_property
    def _plain(self) -> Planner:
        """A copy of the network, with no layer converted."""
        return Planner(self.model, self._free_only, None, self.example)

    @cached_property
    def _traces(self) -> dict[object, tuple[Planner, Graph]]:
        return {}


def _runs_in(layer: PrunableLayer, module: str) -> bool:
    """Whether the module's time includes the layer's. Attention runs its own projection."""
    is_projection = layer.kind is Kind.INNER and layer.is_called(f"{module}.out_proj")
    return is_projection or layer.is_called(module)
