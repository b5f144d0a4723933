"""Estimates the damage that rounding each layer alone does to a network's answers.

The network runs in float32, and a random direction goes backwards through it, as in
`pruning/calibration/directions.py`. So the figures add up with those of pruning.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cocolab.compiler.calibration import watching
from cocolab.compiler.calibration.comparison import on_levels
from cocolab.compiler.calibration.running import converted, types_of
from cocolab.compiler.calibration.samples import Inputs
from cocolab.compiler.calibration.twins import Twins
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import ranges_by_node
from cocolab.compiler.variants import Types, Variants
from cocolab.graph import Node, run_node
from cocolab.graph.interpreter import outputs_of
from cocolab.graph.metadata import named_classes
from cocolab.graph.operators import epilogue_of, weighted_inputs
from cocolab.pruning.calibration.directions import random_direction, random_direction_of_logits
from cocolab.storage.integers import Levels
from cocolab.support.progress import track


def damages(variants: Variants, flags: Flags, given: Sequence[Inputs]) -> dict[str, float]:
    """Give the damage of each int8 layer by its name, or nothing if torch has no gradient."""
    probe_for = lru_cache(maxsize=1)(lambda types: _Probe(variants, flags, types))
    generator, totals = torch.Generator().manual_seed(0), defaultdict[str, float](float)
    for inputs in track(given, "Weighing the rounding"):
        for layer, damage in probe_for(types_of(inputs)).damages(inputs, generator):
            totals[layer] += damage / len(given)
    are_sound = all(0 <= damage < torch.inf for damage in totals.values())
    return dict(totals) if are_sound and any(totals.values()) else {}


class _Probe:
    """The network at one shape, with what rounding changes in each of its int8 layers.

    Each change is added times a factor of zero, whose gradient is then the change's effect on the
    answers. Errors in different channels hardly correlate, so each channel has its own factor,
    which makes one direction worth many.
    """

    def __init__(self, variants: Variants, flags: Flags, types: Types) -> None:
        bound, build = variants.bind(types), variants.variant(types).build
        self._twins = Twins(bound, flags, variants.ranges.weights)
        self._classes, self._residual_levels = named_classes(bound), build.residual_levels
        ranges = ranges_by_node(self._twins.graph, variants.ranges)
        rows = zip(build.graph.nodes, build.rows, strict=True)
        layers = [node for node, row in rows if row.precision == "int8" and node.name in ranges]
        self._ranges = {node.name: ranges[node.name] for node in layers}
        self._weight_errors = {node.name: self._weight_error(node) for node in layers}
        # A sum takes codes only while a layer reads them, so that layer is to blame.
        self._first_reader = {node.inputs[0]: node.label for node in reversed(layers)}
        self._factors: list[tuple[str, Tensor]] = []

    def damages(self, inputs: Inputs, generator: torch.Generator) -> Iterator[tuple[str, float]]:
        """Yield a layer's name with the damage of each of its changes, as a mean over the batch."""
        graph, self._factors = self._twins.graph, []
        with torch.inference_mode(False), torch.enable_grad():
            outputs = outputs_of(graph, converted(graph, inputs), self._run).values()
            answers = [torch.atleast_1d(x) for x in outputs if getattr(x, "requires_grad", False)]
        if not answers:
            return
        directions = [self._direction(answer.detach(), generator) for answer in answers]
        layers, factors = zip(*self._factors, strict=True)
        try:
            effects = torch.autograd.grad(answers, factors, directions, materialize_grads=True)
        except RuntimeError:  # an operator has no derivative
            return
        for layer, effect in zip(layers, effects, strict=True):
            yield layer, float(effect.square().sum()) / 2 / len(answers[0])

    def _direction(self, answer: Tensor, generator: torch.Generator) -> Tensor:
        are_logits = self._classes > 1 and answer.shape[1:] == (self._classes,)
        return (random_direction_of_logits if are_logits else random_direction)(answer, generator)

    def _weight_error(self, node: Node) -> list[Tensor]:
        """Give the weight and the bias of a layer whose outputs are this one's errors."""
        (weight, bias), exact = self._twins.rounded(node), self._twins.exact(node)
        shape = self._twins.graph.types[node.inputs[1]].shape
        shifts = torch.tensor(self._ranges[node.name].shifts)
        return [(weight - exact.weight).reshape(shape), bias + shifts - exact.bias]

    def _run(self, node: Node, operands: list[Any]) -> Any:
        if levels := self._residual_levels.get(node.name):
            layer = self._first_reader[node.inputs[-1]]
            operands = [*operands[:-1], self._as_if_rounded(layer, node, operands[-1], levels)]
        if node.name not in self._ranges:
            return run_node(node, operands)
        x, weight, bias, residual = weighted_inputs(node, operands)
        bare = replace(
            node, attrs={k: node.attrs[k] for k in node.attrs.keys() - epilogue_of(node)}
        )
        errors = run_node(bare, [x.detach(), *self._weight_errors[node.name]])
        errors = self._times_zero(node.label, node, errors)
        x = self._as_if_rounded(node.label, node, x, self._ranges[node.name].levels)
        # The errors go in as a residual, so as to come before the clamp and the pool.
        summing = replace(node, attrs={"residual": True, **node.attrs})
        return run_node(
            summing, [x, weight, bias, errors if residual is None else errors + residual]
        )

    def _as_if_rounded(self, layer: str, node: Node, x: Tensor, levels: Levels) -> Tensor:
        pictures = watching.as_pictures(node, x.detach())
        errors = (on_levels(pictures, levels) - pictures).reshape(x.shape)
        return x + self._times_zero(layer, node, errors)

    def _times_zero(self, layer: str, node: Node, errors: Tensor) -> Tensor:
        shape = errors.shape[-1:] if node.op == "linear" else (*errors.shape[:2], 1, 1)
        self._factors.append((layer, factor := torch.zeros(shape, requires_grad=True)))
        return factor * errors
