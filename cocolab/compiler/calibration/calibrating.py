"""Runs data through a network, and chooses how each layer is rounded to int8, if at all.

The weights are rounded first, in the trace. With them in place, each layer that the compiler's
passes leave gets a range for its input, unless that would spoil it.
"""

import random
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.calibration import watching
from cocolab.compiler.calibration.comparison import as_in_int8, is_spoilt, on_levels, spoils_a_sum
from cocolab.compiler.calibration.gains import best_range, filled, reaches_of
from cocolab.compiler.calibration.rounding import rounded_weights
from cocolab.compiler.calibration.samples import Inputs, input_ranges, inputs_from
from cocolab.compiler.calibration.spared import Spared
from cocolab.compiler.calibration.twins import Constants, Twins
from cocolab.compiler.calibration.watching import ROWS, products
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Range, Ranges, Site, calls_by_site
from cocolab.compiler.passes.quantise.weights import RoundedWeights
from cocolab.compiler.variants import Types, Variants
from cocolab.graph import Graph, Node
from cocolab.graph.operators import run_checked
from cocolab.kernels.kernel import ceil_div
from cocolab.storage.integers import Levels
from cocolab.support.progress import track

_MOST_FILTERS = 1024  # that a layer is compared on
_SQUARE = 8  # pixels on a side
_SAME_GAINS = 1e-5  # two readers find the same gains only to within float32's rounding


def calibrate(
    variants: Variants, example: Types, flags: Flags, data: Any, spared: Spared
) -> Ranges:
    spared.check(variants.traces[0])
    given = inputs_from(data, variants.traces[0], example)
    weights = rounded_weights(variants, flags, given, spared)
    layers = _layer_ranges(variants, flags, weights, given, spared)
    return Ranges(layers, tuple(input_ranges(given)), weights)


@dataclass(eq=False)
class _Input:
    """A tensor that layers read. It is rounded once for them all."""

    gains: Tensor  # NaN for a channel whose gain no weight has settled
    is_residual: bool
    ends: list[Tensor] = field(default_factory=list)

    def admits(self, gains: Tensor) -> bool:
        """Take in another reader's gains, if they agree with these."""
        if gains.shape != self.gains.shape or ((gains / self.gains - 1).abs() > _SAME_GAINS).any():
            return False
        self.gains = self.gains.where(~self.gains.isnan(), gains)
        return True

    @cached_property
    def span(self) -> tuple[float, float, tuple[float, ...]]:
        """The range of the rescaled tensor, and the gains."""
        ends, is_free = watching.with_headroom(self.ends), self.gains.isnan().all()
        gains = torch.ones_like(self.gains) if is_free else filled(self.gains, reaches_of(ends))
        return *best_range(ends * gains), () if (gains == 1).all() else tuple(gains.tolist())


@dataclass
class _Call:
    """One call of a layer, and some of what has gone into it."""

    node: Node
    rounded: Constants
    exact: Constants
    input: _Input
    windows: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor, rows: int, chance: random.Random) -> None:
        self.windows.append(watching.some_windows(self.node, x, self.rounded.weight, rows, chance))

    def range(self, site: Site) -> Range:
        low, high, gains = self.input.span
        levels, x = Levels.spanning(low, high, gains), torch.cat(self.windows)
        shifts = tuple(self._shifts(x).tolist())
        is_too_coarse = low < high and is_spoilt(*self._outputs(x, levels))
        serves_residuals = self.input.is_residual and not self._spoils_a_sum(x, levels)
        return Range(site, low, high, shifts, gains, is_too_coarse, serves_residuals)

    def _spoils_a_sum(self, x: Tensor, levels: Levels) -> bool:
        pixels, reaches = watching.middles(x), reaches_of(torch.cat(self.input.ends))
        return spoils_a_sum(on_levels(pixels, levels).flatten(1), pixels.flatten(1), reaches)

    def _shifts(self, x: Tensor) -> Tensor:
        """Work out the bias correction. Inputs seldom average zero, so nor do the errors."""
        lost = products(x.mean(dim=0, keepdim=True), self.exact.weight - self.rounded.weight)[0]
        return lost + (self.exact.bias - self.rounded.bias)

    def _outputs(self, x: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
        """Compute outputs as `[row, filter]`, in int8 and in float32."""
        weight, bias = self.rounded
        if weight.shape[1] == x.shape[1]:
            weight, bias = (each[:: ceil_div(len(weight), _MOST_FILTERS)] for each in self.rounded)
        return products(*as_in_int8(x, weight, levels)) + bias, products(x, weight) + bias


@dataclass
class _WinogradCall(_Call):
    """It has no windows to multiply, so it is tried on squares. Its weight keeps 16 bits."""

    squares: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor, rows: int, chance: random.Random) -> None:
        super().add(x, rows, chance)
        if sum(square[:, 0].numel() for square in self.squares) < ROWS:
            top, left = (chance.randint(0, max(side - _SQUARE, 0)) for side in x.shape[2:])
            self.squares.append(x[:ROWS, :, top : top + _SQUARE, left : left + _SQUARE].clone())

    def _shifts(self, x: Tensor) -> Tensor:
        return self.exact.bias - self.rounded.bias

    def _outputs(self, x: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
        bare = replace(self.node, attrs={"padding": self.node.attrs["padding"]})

        def rows(squares: list[Tensor]) -> Tensor:
            outputs = (run_checked(bare, [square, *self.rounded]) for square in squares)
            return torch.cat([each.movedim(1, -1).flatten(0, 2) for each in outputs])

        return rows([on_levels(square, levels) for square in self.squares]), rows(self.squares)


def _layer_ranges(
    variants: Variants, flags: Flags, weights: RoundedWeights, given: list[Inputs], spared: Spared
) -> tuple[Range, ...]:
    calls: dict[tuple[Site, int], _Call] = {}

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Graph, dict[str, _Call]]:
        twins, watched = Twins(variants.bind(types), flags, weights), {}
        graph, inputs = twins.graph, dict[tuple[str, bool], _Input]()
        source, residuals = watching.sources(graph), watching.residuals(graph)
        for site, nodes in calls_by_site(graph).items():
            for turn, node in enumerate(() if nodes[0] in spared else nodes):
                if (site, turn) not in calls:
                    x, gains = source[node.inputs[0]], twins.gains(node)
                    read = inputs.get(key := (x, node.op == "linear"))
                    if read is None or not read.admits(gains):
                        read = inputs[key] = _Input(gains, x in residuals)
                    kind = _WinogradCall if node.op == "winograd2d" else _Call
                    calls[site, turn] = kind(node, twins.rounded(node), twins.exact(node), read)
                watched[node.name] = calls[site, turn]
        return graph, watched

    chance, rows = random.Random(0), ceil_div(ROWS, len(given))
    for inputs in track(given, "Calibrating"):
        graph, watched = prepared(watching.types_of(inputs))
        counted = set()
        for node, operands, _ in watching.run(graph, inputs):
            if (call := watched.get(node.name)) and operands[0].numel():
                x = watching.as_pictures(node, operands[0])
                if (call.input, node.inputs[0]) not in counted:
                    counted.add((call.input, node.inputs[0]))
                    call.input.ends.append(watching.ends_of(node, x))
                call.add(x, rows, chance)
    return tuple(call.range(site) for (site, _), call in calls.items() if call.windows)
