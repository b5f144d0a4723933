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
from cocolab.compiler.calibration.readings import Reading, Readings, Rescaled
from cocolab.compiler.calibration.rounding import rounded_weights
from cocolab.compiler.calibration.running import Runner, few_first, types_of
from cocolab.compiler.calibration.samples import Inputs, input_ranges, inputs_from
from cocolab.compiler.calibration.spared import Spared
from cocolab.compiler.calibration.twins import Constants, Twins
from cocolab.compiler.calibration.watching import ROWS, products
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Range, Ranges, Site, calls_by_site
from cocolab.compiler.passes.quantise.weights import RoundedWeights
from cocolab.compiler.variants import Types, Variants
from cocolab.graph import Node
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
    given, few = few_first(given, variants.bind(types_of(given[0])))
    weights, readings = rounded_weights(variants, flags, given, few, spared)
    if len(set(map(types_of, given))) > 1:  # a layer may be there for only some of the shapes
        readings = {}
    layers = _layer_ranges(variants, flags, weights, given, spared, few, readings)
    return Ranges(layers, tuple(input_ranges(given)), weights)


@dataclass(eq=False)
class _Input:
    """A tensor that layers read. It is rounded once for them all."""

    gains: Tensor  # NaN for a channel whose gain no weight has settled
    is_residual: bool
    calls: list["_Call"] = field(default_factory=list)

    @property
    def ends(self) -> Tensor:
        return torch.cat([call.reading.ends.rows for call in self.calls if call.reading.ends])

    @property
    def settled_gains(self) -> Tensor:
        """The gains as they stand, with zero for a channel that is yet to be fitted in."""
        return self.gains.nan_to_num(float(self.gains.isnan().all()))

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
        bounds = [call.bounds for call in self.calls if call.bounds is not None]
        if len(bounds) == len(self.calls):  # they have headroom, and from more batches
            ends = self.ends
        return *best_range(torch.cat([(ends * gains).flatten(), *bounds])), () if (
            gains == 1
        ).all() else tuple(gains.tolist())


@dataclass(eq=False)
class _Call:
    """One call of a layer, and some of what has gone into it."""

    node: Node
    rounded: Constants
    exact: Constants
    input: _Input
    reading: Reading = field(default_factory=Reading)
    bounds: Tensor | None = None  # of the rescaled input, on batches that `reading` lacks

    def add(self, x: Tensor, rows: int, chance: random.Random) -> None:
        self.reading.add(watching.ends_of(self.node, x), x.numel())
        self.reading.windows.add(
            watching.some_windows(self.node, x, self.rounded.weight, rows, chance)
        )

    def earlier(self, readings: Readings) -> Rescaled | None:
        """Find the call in the trace that began as this one has."""
        own = Rescaled(self.reading, self.input.settled_gains)
        known = readings.get(self.node.label, []) if self.reading.ends else []
        return next((whole for whole in known if whole.starts_with(own)), None)

    def go_on_with(self, whole: Rescaled) -> None:
        if len(whole.gains) == len(self.input.gains):
            self.reading.go_on_with(whole.reading)
        else:  # which channels were dropped is not known, but one range holds them all
            self.bounds = watching.with_headroom(whole.varying_ends()).flatten()

    def range(self, site: Site) -> Range:
        low, high, gains = self.input.span
        levels, x = Levels.spanning(low, high, gains), self.reading.windows.rows
        shifts = tuple(self._shifts(x).tolist())
        is_too_coarse = low < high and is_spoilt(*self._outputs(x, levels))
        serves_residuals = self.input.is_residual and not self._spoils_a_sum(x, levels)
        return Range(site, low, high, shifts, gains, is_too_coarse, serves_residuals)

    def _spoils_a_sum(self, x: Tensor, levels: Levels) -> bool:
        pixels, reaches = watching.middles(x), reaches_of(self.input.ends.flatten(0, 1))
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


@dataclass(eq=False)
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
    variants: Variants,
    flags: Flags,
    weights: RoundedWeights,
    given: list[Inputs],
    spared: Spared,
    few: int,
    readings: Readings,
) -> tuple[Range, ...]:
    """Run the first `few` batches, and the others too unless `readings` tell what they would do."""
    calls: dict[tuple[Site, int], _Call] = {}

    @lru_cache(maxsize=1)
    def prepared(types: Types) -> tuple[Runner, dict[str, _Call]]:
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
                    read.calls.append(calls[site, turn])
                watched[node.name] = calls[site, turn]
        return Runner(graph), watched

    def watch(batches: list[Inputs], rows: int) -> None:
        for inputs in track(batches, "Calibrating"):
            run, watched = prepared(types_of(inputs))
            for node, operands, _ in run(inputs):
                if (call := watched.get(node.name)) and operands[0].numel():
                    call.add(watching.as_pictures(node, operands[0]), rows, chance)

    chance = random.Random(0)
    watch(given[:few], ceil_div(ROWS, few))
    if few < len(given):
        found = {call: whole for call in calls.values() if (whole := call.earlier(readings))}
        if readings and len(found) == len(calls):
            for call, whole in found.items():
                call.go_on_with(whole)
        else:
            watch(given[few:], ceil_div(ROWS, len(given)))
    return tuple(call.range(site) for (site, _), call in calls.items() if call.reading.ends)
