"""The least-squares problems of a sequence model's layers, in the order in which they run."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.batches import batches, pooled
from cocolab.errors import InputError
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.pruning.calibration.eager.intercept import Products, in_lockstep, watch
from cocolab.pruning.calibration.eager.products import Product
from cocolab.pruning.calibration.influence import Influence
from cocolab.pruning.calibration.least_squares import LeastSquares
from cocolab.pruning.calibration.moments import Moments, Window, rows_to_fit, sampled_moments
from cocolab.pruning.calibration.places import kernel_moments_of_places, moments_of_places
from cocolab.pruning.calibration.samples import BATCH_BYTES, LARGEST_BATCH, MOST_SAMPLES, NOT_FINITE
from cocolab.pruning.calibration.wide import MEMORY, KernelMoments, is_too_wide, kernel_moments
from cocolab.pruning.inputs import Inputs, each, real_tokens, run, tensors_in, unlabelled
from cocolab.pruning.jobs import Job
from cocolab.pruning.layers import Kind, PrunableLayer
from cocolab.support.progress import track

FEWEST_SAMPLES = 32  # each has many positions
MOST_BATCHES = 128  # each takes a thread
LIVE_PRODUCTS = 8  # two suspended networks hold about as much as so many of their largest products


def is_sequence_model(layers: Collection[PrunableLayer], example: Inputs) -> bool:
    """Whether a network works on sequences, to judge by its layers or by its inputs."""
    if any(x.kind is Kind.INNER or x.filters_last or x.weight.ndim == 3 for x in layers):
        return True
    if isinstance(example, dict):
        return True
    return not example.is_floating_point() and all(x.weight.ndim == 2 for x in layers)


def in_single_precision(inputs: Inputs) -> Inputs:
    return each(lambda x: (x.float() if x.is_floating_point() else x).detach().cpu(), inputs)


@dataclass(frozen=True)
class EagerFit:
    """One layer's least-squares problem: gathered once, and solved under any scheme."""

    layer: PrunableLayer
    weight: Tensor  # the dense one
    sums: Moments | KernelMoments
    bias: str | None  # the key of one that may change
    rectified: bool
    _solvers: dict[Tensor | None, LeastSquares] = field(default_factory=dict, init=False)

    def changes(self, job: Job, rounds: int, influence: Tensor | None) -> dict[str, Tensor]:
        """Solves it, and returns by key what to add to the weight and the bias.

        A pruned weight comes to exactly zero.
        """
        if influence not in self._solvers:
            worth = Influence(torch.ones(self.layer.shape[0]) if influence is None else influence)
            options = {"centred": self.bias is not None, "rectified": self.rectified}
            solver = LeastSquares(self.layer, self.sums, self.weight, worth, **options)
            self._solvers[influence] = solver
        weight, constant = self._solvers[influence].solve(job, rounds)
        found = {self.layer.keys[0]: weight - self.weight}
        return found if self.bias is None else found | {self.bias: constant}


class Teacher:
    """The dense network, in single precision, and what one sample shows of it."""

    def __init__(
        self, model: nn.Module, layers: Collection[PrunableLayer], example: Inputs
    ) -> None:
        self.model, self._example = plain_copy(model).float(), in_single_precision(example)
        by_weight = _by_weight(self.model, layers)
        uses, self._flops, self._largest = Counter[PrunableLayer](), 1, 1

        def see(products: Products) -> None:
            layer = by_weight[products[0].weight]
            uses[layer] += 1
            for part in products:
                self._flops += 2 * part.output.numel() * layer.shape[1:].numel() // layer.square**2
                self._largest = max(self._largest, part.source.nbytes + part.output.nbytes)

        watch(self.model, by_weight, self._example, see)
        self.fittable = [x for x, times in uses.items() if times == 1 and not x.is_embedding]

    def affordable(self, flops: float, memory: int) -> int:
        """How many samples one pass of so many FLOPs covers, if they fit."""
        samples = min(max(int(flops / self._flops), FEWEST_SAMPLES), MOST_SAMPLES)
        return max(1, min(samples, memory // (LIVE_PRODUCTS * self._largest)))

    def draw(self, data: Any, samples: int, parts: int = 1) -> list[Inputs]:
        """Reads samples into at least `parts` batches, each of samples that have one shape."""
        by_shape: dict[Any, list[Inputs]] = defaultdict(list)
        read = batches(pooled(data, samples), 1, limit=samples, named=True)
        for batch in track(read, "Reading samples", total=samples):
            sample = in_single_precision(unlabelled(batch.inputs))
            if not all(tensor.isfinite().all() for tensor in tensors_in(sample)):
                raise InputError(NOT_FINITE)
            if _shapes(sample).keys() != _shapes(self._example).keys():
                raise InputError("The samples differ in their keywords. Give each the same ones.")
            by_shape[frozenset(_shapes(sample).items())].append(sample)
        size = min(BATCH_BYTES // self._largest, sum(map(len, by_shape.values())) // parts)
        size = max(1, min(size, LARGEST_BATCH)) if self._takes_batches() else 1
        groups = [
            all_[i : i + size] for all_ in by_shape.values() for i in range(0, len(all_), size)
        ]
        return list(map(_joined, groups[:: math.ceil(len(groups) / MOST_BATCHES)]))

    def problems(
        self,
        layers: Collection[PrunableLayer],
        inputs: Sequence[Inputs],
        student: nn.Module | None = None,
        memory: int = MEMORY,
    ) -> Generator[EagerFit, None, None]:
        """Yields each layer's problem, with the teacher's targets and the student's inputs.

        The caller prunes the student as it takes them.

        The layers must be in the order of `fittable`.
        """
        reals = list(map(real_tokens, inputs))
        names = Counter(tensor for _, tensor in self.model.named_parameters(remove_duplicate=False))
        private: dict[Tensor | None, str] = {
            tensor: key for key, tensor in self.model.named_parameters() if names[tensor] == 1
        }
        with ExitStack() as stack:
            networks = [self.model] if student is None else [self.model, student]
            steps = [
                stack.enter_context(in_lockstep(x, _by_weight(x, layers), inputs)) for x in networks
            ]
            for layer in layers:
                try:
                    found = [step() for step in steps]
                except (IndexError, RuntimeError, TypeError, ValueError) as error:
                    raise InputError(f"The network cannot run on all the data: {error}") from error
                dense, pruned = (
                    _products_of(layer, networks[which], found[which]) for which in (0, -1)
                )
                thirds = zip(zip(*dense, strict=True), zip(*pruned, strict=True), strict=True)
                parts: list[Any] = [_moments(layer, *pair, reals, memory) for pair in thirds]
                sums = parts[0].of_groups(parts)
                first = dense[0][0]
                if first.bias is not None and layer.kind is not Kind.PLACES:
                    sums = sums.with_targets_less(first.bias)
                yield EagerFit(layer, first.weight, sums, private.get(first.bias), first.rectified)

    def _takes_batches(self) -> bool:
        try:
            run(self.model, _joined([self._example] * 2))
        except Exception:  # the user's code may refuse in any way
            return False
        return True


class DataDependentFlow(Exception):
    """Raised where the batches do not all meet the same layers, as in a mixture of experts."""

    def __str__(self) -> str:
        return "Which layers run, and on what, depends on the data."


def _by_weight(model: nn.Module, layers: Collection[PrunableLayer]) -> dict[Tensor, PrunableLayer]:
    return {model.get_parameter(layer.keys[0]): layer for layer in layers}


def _products_of(
    layer: PrunableLayer, model: nn.Module, found: Sequence[Products | None]
) -> list[Products]:
    weight = model.get_parameter(layer.keys[0])
    matching = [products for products in found if products and products[0].weight is weight]
    if len(matching) < len(found):
        raise DataDependentFlow
    return matching


def _moments(
    layer: PrunableLayer,
    dense: Sequence[Product],
    pruned: Sequence[Product],
    reals: Sequence[Any],
    memory: int,
) -> Moments | KernelMoments:
    sources, targets = [], []
    for theirs, ours, real in zip(dense, pruned, reals, strict=True):
        if theirs.source.shape != ours.source.shape:
            raise DataDependentFlow
        target = theirs.output
        if theirs.shortcut is not None and ours.shortcut is not None:
            target = target + (theirs.shortcut - ours.shortcut)
        sources.append(ours.as_pictures(ours.source, real))
        targets.append(theirs.as_pictures(target, real))
    window = dense[0].window or Window()
    if is_too_wide(layer.shape, memory, places=layer.kind is Kind.PLACES):
        if layer.kind is Kind.PLACES:
            return kernel_moments_of_places(sources, dense[0].weight, window.padding)
        return kernel_moments(sources, targets, window)
    if layer.kind is Kind.PLACES:
        errors = (y - ours.output for y, ours in zip(targets, pruned, strict=True))
        return moments_of_places(sources, errors, dense[0].weight, window.padding)
    rows = rows_to_fit(layer.reoriented(layer.weight))
    return sampled_moments(sources, targets, window, rows)


def _shapes(inputs: Inputs) -> dict[str, torch.Size]:
    named = inputs if isinstance(inputs, dict) else {"": inputs}
    return {name: tensor.shape for name, tensor in named.items()}


def _joined(samples: Sequence[Any]) -> Inputs:
    if isinstance(samples[0], dict):
        return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}
    return torch.cat(list(samples))
