"""Decides on held-out samples whether a faster network keeps its budget."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cocolab.batches import Batch
from cocolab.errors import InputError
from cocolab.explore.budget.budget import Budget, Loss
from cocolab.explore.budget.yardsticks import yardstick_for
from cocolab.measure import quality
from cocolab.support.progress import checkpoint
from cocolab.zoo import ModelCard

__all__ = ["Budget", "Judge", "Loss"]

ALLOWANCE = 0.5  # standard errors by which a loss must stay under the budget
FEWEST_SAMPLES = 32  # with fewer, the margin is itself a guess
WIDEST_MARGIN = 1 / 3  # of the budget, for a verdict that needs no warning


class Judge:
    """Scores networks against the dense one, of which it holds only the outputs.

    `held_out` holds batches of inputs, each with its labels or `None`. Networks are called on
    exactly `batch` samples at a time, so that a compiled one needs no code for another shape.
    """

    def __init__(
        self,
        held_out: Sequence[tuple[Tensor, Tensor | None]],
        dense: quality.Network,
        budget: Budget,
        card: ModelCard,
        batch: int,
    ) -> None:
        if not sum(len(inputs) for inputs, _ in held_out):
            raise InputError("No sample is left to check the result on. Give more data.")
        reads_labels = budget.kind != "distance"  # others, such as boxes, may differ in shape
        if len(shapes := sorted({tuple(inputs.shape[1:]) for inputs, _ in held_out})) > 1:
            raise InputError(
                f"The samples differ in shape, {shapes[0]} and {shapes[-1]}. Give them one size."
            )
        labels = [labels for _, labels in held_out if reads_labels and labels is not None]
        if len({each.shape[1:] for each in labels}) > 1:
            if budget.metric is not None:
                raise InputError("The labels differ in shape, so no metric can take them together.")
            labels = []
        inputs = torch.cat([inputs for inputs, _ in held_out])
        samples = Batch(inputs, torch.cat(labels).cpu() if len(labels) == len(held_out) else None)
        self.budget, self._inputs, self._batch = budget, inputs, batch
        self._guesses = {0.0: 0.0}
        self._yardstick = yardstick_for(budget, samples, card)(samples, card, self._outputs(dense))

    @property
    def power(self) -> float:
        """A loss grows about as the damage to this power."""
        return self._yardstick.power

    def loss(self, network: quality.Network) -> Loss:
        return self._yardstick.loss(self._outputs(network))

    def no_loss(self) -> Loss:
        """The dense network's own."""
        agreement = 1.0 if self.budget.kind == "drop" and self.budget.metric is None else math.nan
        return Loss(0.0, 0.0, 0.0, agreement, len(self._inputs), estimated=False)

    def bound(self, loss: Loss) -> float:
        """The loss with an allowance for its margin, which is what must stay in the budget."""
        return loss.value + ALLOWANCE * loss.margin

    def holds(self, loss: Loss) -> bool:
        return self.bound(loss) <= self.budget.allowed

    def damage_for(self, value: float) -> float:
        """A first guess at the damage that loses this much."""
        if value not in self._guesses:
            self._guesses[value] = self._yardstick.damage_for(value)
        return self._guesses[value]

    def doubt(self, loss: Loss) -> str | None:
        """A sentence on why the verdict cannot be trusted, if it cannot."""
        if warning := self._yardstick.warning(self.budget.allowed):
            return warning
        is_dense = loss.damage == 0
        room = max(WIDEST_MARGIN * self.budget.allowed, abs(self.budget.allowed - loss.value) / 2)
        needed = loss.samples * (loss.margin / room) ** 2 if room else 0
        if is_dense or max(needed, FEWEST_SAMPLES) <= loss.samples:
            return None
        needed = max(float(f"{1.1 * needed:.2g}"), FEWEST_SAMPLES)
        return (
            f"The data is too little to tell whether the loss is within {self.budget}: "
            f"{loss.samples} held-out {'sample gives' if loss.samples == 1 else 'samples give'} "
            f"{loss.value:.2g} ± {loss.margin:.2g}. About {math.ceil(needed):,} would do."
        )

    def _outputs(self, network: quality.Network) -> Iterator[Tensor]:
        """The outputs, a batch at a time. The last batch is filled up with repeats."""
        for inputs in self._inputs.split(self._batch):
            checkpoint()
            whole = inputs[torch.arange(self._batch) % len(inputs)]
            outputs = quality.run(network, whole, join=self.budget.kind == "distance")
            yield outputs[: len(inputs)].clone()
