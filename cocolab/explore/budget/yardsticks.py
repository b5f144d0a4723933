"""For each kind of budget, how a loss is read from a network's outputs and the dense ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from cocolab.batches import Batch
from cocolab.errors import Error, InputError
from cocolab.explore.budget.budget import Budget, Loss
from cocolab.measure import quality
from cocolab.measure.expected_drop import expected_drops
from cocolab.measure.metrics import Importance, Metric, direction_of
from cocolab.measure.perplexity import (
    are_chances,
    are_tokens,
    as_logits,
    few_features,
    next_tokens,
    token_losses,
)
from cocolab.pruning.calibration.directions import TEMPERATURE
from cocolab.zoo import ModelCard

Outputs = Iterable[Tensor]  # a batch at a time, since a language model's are too many to hold


class Yardstick(ABC):
    """It is made from the held-out samples, the network's card and the dense outputs."""

    power = 1.0

    @abstractmethod
    def loss(self, outputs: Outputs) -> Loss: ...

    @abstractmethod
    def damage_for(self, value: float) -> float: ...

    def warning(self, allowed: float) -> str | None:
        """Why this budget may not be what its user meant."""
        return None


def yardstick_for(
    budget: Budget, samples: Batch, card: ModelCard
) -> Callable[[Batch, ModelCard, Outputs], Yardstick]:
    if budget.metric is not None:
        return partial(OwnMetric, budget.metric, budget.importance)
    if budget.kind == "drop" and next_tokens(samples, card) is not None:
        raise InputError(
            "drop= counts points of top-1, but this is a language model. Give perplexity=5 to let "
            "its perplexity rise by 5%."
        )
    return {"drop": TopOne, "distance": Distance, "perplexity": Perplexity}[budget.kind]


class WholeOutputs(Yardstick):
    """A yardstick that compares all of the outputs at once."""

    def __init__(self, samples: Batch, card: ModelCard, dense: Outputs) -> None:
        self._labels, self._dense = samples.labels, self._held(dense)
        if self._dense.isposinf().any():
            raise InputError("The dense network's outputs are infinite. Check the data's scale.")
        classes = len(card.class_names or ())
        self._by_divergence = classes > 1 and self._dense.shape[1:] == (classes,)

    @abstractmethod
    def _measured(self, outputs: Tensor) -> tuple[float, float, bool]:
        """The loss, its margin, and whether it is only an estimate."""

    def _value(self, outputs: Tensor) -> float:
        """The loss alone."""
        return self._measured(outputs)[0]

    def loss(self, outputs: Outputs) -> Loss:
        held = self._held(outputs)
        agreement = quality.closeness_of([(held, self._dense)]).agreement
        value, margin, estimated = self._measured(held)
        agreement = math.nan if agreement is None else agreement
        return Loss(value, margin, self._damage(held), agreement, len(held), estimated)

    def damage_for(self, value: float) -> float:
        """The damage of noise on the outputs that loses this much."""
        noise = torch.randn(self._dense.shape, generator=torch.Generator().manual_seed(0))
        low, high = -16.0, 2.0  # its size, as a power of 2
        for _ in range(8):
            outputs = self._noisy(noise * 2 ** (middle := (low + high) / 2))
            try:
                is_within = self._value(outputs) <= value
            except InputError:  # a metric may refuse outputs that left their range
                is_within = False
            low, high = (middle, high) if is_within else (low, middle)
        return self._damage(self._noisy(noise * 2**low))

    def _noisy(self, noise: Tensor) -> Tensor:
        if (logits := quality.class_logits(self._dense)) is None:
            return self._dense + noise * self._dense.double().square().mean().sqrt().float()
        noisy = logits + noise.flatten(1) * logits.std()
        return (noisy.softmax(1) if are_chances(self._dense) else noisy).view_as(self._dense)

    def _held(self, outputs: Outputs) -> Tensor:
        return torch.cat(list(outputs))

    def _damage(self, outputs: Tensor) -> float:
        if not self._by_divergence:
            return quality.closeness_of([(outputs, self._dense)]).distance ** 2 / 2
        wanted, found = ((x.double() / TEMPERATURE).log_softmax(1) for x in (self._dense, outputs))
        return float((wanted.exp() * (wanted - found)).nansum(1).mean().clamp(min=0))


class TopOne(WholeOutputs):
    """Points of top-1: an estimate from the outputs, which labels correct as far as they can."""

    ESTIMATE_ERROR = 0.3  # as a share of it, however many the samples

    def __init__(self, samples: Batch, card: ModelCard, dense: Outputs) -> None:
        super().__init__(samples, card, dense)
        if (logits := quality.class_logits(self._dense)) is None:
            raise InputError(
                "drop= counts points of top-1, which needs logits or probabilities that add up to "
                f"1 for two or more classes. A sample's output, of shape "
                f"{tuple(self._dense.shape[1:])}, is neither. Give distance=0.05 to keep the "
                "outputs within 5%, or a metric=."
            )
        self._logits, self._are_chances = logits, are_chances(self._dense)
        if self._labels is not None:
            self._labels = quality.class_indices(self._labels, logits.shape[1])
            # Labels of other classes would count no loss, whatever was lost.
            if quality.accuracy_of([(logits, self._labels)]).is_near_chance:
                self._labels = None

    def _measured(self, outputs: Tensor) -> tuple[float, float, bool]:
        scores = outputs.flatten(1)
        if not scores.amax() < math.inf:
            return 100.0, 0.0, True
        logits = quality.floored(scores.clamp(min=0).log() if self._are_chances else scores)
        lost, changed = expected_drops(logits, self._logits)
        estimate, margin = mean_and_error(100 * lost)
        if self._labels is None or not changed.any():
            return estimate, margin, True
        # Each has weight by its precision. One point is 2 or 3 of 250 labels, and more than that
        # change by chance, so it takes thousands to outweigh the estimate.
        was_right, is_right = (x.argmax(1) == self._labels for x in (self._logits, logits))
        counted = 100 * float(was_right.sum() - is_right.sum()) / len(logits)
        noise = 100**2 * float(changed.mean()) / len(logits)
        doubt = margin**2 + (self.ESTIMATE_ERROR * estimate) ** 2
        weight = doubt / (doubt + noise)
        margin = math.hypot((1 - weight) * margin, weight * math.sqrt(noise))
        return estimate + weight * (counted - estimate), margin, weight < 0.5


class OwnMetric(WholeOutputs):
    """Points of the user's metric. Without labels, its targets are the dense outputs."""

    GROUPS = 16  # that the jackknife leaves out in turn

    def __init__(
        self,
        metric: Metric,
        importance: Importance | None,
        samples: Batch,
        card: ModelCard,
        dense: Outputs,
    ) -> None:
        super().__init__(samples, card, dense)
        self._metric = metric
        self._factors = _factors(importance, self._dense) if importance else None
        self._targets = self._dense if self._labels is None else self._labels
        self._dense_score = score = self._score(self._dense)
        if not math.isfinite(score):
            raise InputError(
                f"The metric gives {score} for the dense network, so no drop can be counted from "
                "it. Give data that it can score, perhaps with targets, or distance= in its place."
            )
        is_share = direction_of(metric) > 0 and 0 <= score <= 1 + 1e-6
        self._points = direction_of(metric) * (100 if is_share else 1)
        # A score that counts right answers moves in steps, and is blind to any smaller loss.
        self._step = 0.0
        if direction_of(metric) > 0 and self._ignores_small_changes(score):
            self._step = (100 if is_share else abs(score)) / len(self._dense)

    def _ignores_small_changes(self, score: float) -> bool:
        generator = torch.Generator().manual_seed(0)
        noises = (torch.randn(self._dense.shape, generator=generator) / 500 for _ in range(3))
        with suppress(InputError):  # a metric may refuse outputs that left their range
            return any(self._score(self._noisy(noise)) == score for noise in noises)
        return False

    def _value(self, outputs: Tensor) -> float:
        value = self._points * (self._dense_score - self._score(outputs))
        if not math.isfinite(value):
            raise InputError(f"The metric gave no finite number, but a drop of {value}.")
        return value

    def _measured(self, outputs: Tensor) -> tuple[float, float, bool]:
        value = self._value(outputs)
        if len(outputs) == 1:
            return value, abs(value), self._labels is None
        drops = self._points * (self._dense_jackknife - self._jackknife(outputs))
        margin = mean_and_error(drops[drops.isfinite()])[1] * (len(drops) - 1)
        least = 0.0 if torch.equal(outputs, self._dense) else self._step
        return value, max(margin, least), self._labels is None

    def _jackknife(self, outputs: Tensor) -> Tensor:
        """The scores with each group of samples left out."""
        group = torch.arange(len(outputs)) % self.GROUPS
        scores = [self._score(outputs, group != left_out) for left_out in group.unique()]
        return torch.tensor(scores, dtype=torch.float64)

    @cached_property
    def _dense_jackknife(self) -> Tensor:
        return self._jackknife(self._dense)

    def _damage(self, outputs: Tensor) -> float:
        if self._factors is not None and not self._by_divergence:
            errors = (self._factors * (outputs - self._dense)).nan_to_num()
            return float(errors.norm() / self._dense.norm()) ** 2 / 2
        return super()._damage(outputs)

    def warning(self, allowed: float) -> str | None:
        if 0 < allowed < 2 * self._step:
            samples = len(self._dense)
            return (
                f"The data is too little to tell whether the loss is within drop={allowed:g}: each "
                f"of {samples} held-out samples counts for {self._step:.2g}. It takes at least "
                f"{round(2 * self._step * samples / allowed):,}."
            )
        swapped = self._score(self._dense.roll(len(self._dense) // 2, 0))
        worst = self._points * (self._dense_score - swapped)
        if len(self._dense) == 1 or not allowed >= worst / 2:
            return None
        return (
            f"drop={allowed:g} protects little: the answers to other samples would lose only "
            f"{worst:.2g}. A point is 0.01 of a score from 0 to 1, and 1 of any other metric."
        )

    def _score(self, outputs: Tensor, rows: Tensor | None = None) -> float:
        # Copies, as a metric may work in place.
        pair = (x.clone() if rows is None else x[rows] for x in (outputs, self._targets))
        try:
            return quality.apply_metric(self._metric, *pair)
        except Error:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            targets = "the labels" if self._labels is not None else "the dense outputs"
            raise InputError(f"The metric failed, with {targets} as targets: {error}") from error


class Distance(WholeOutputs):
    """The length of the outputs' error, as a share of their own."""

    power = 0.5

    def __init__(self, samples: Batch, card: ModelCard, dense: Outputs) -> None:
        self._of_tokens = are_tokens(samples.inputs)
        super().__init__(samples, card, dense)
        if not 0 < self._dense.double().norm() < math.inf:
            raise InputError("The dense outputs are all zero, or infinite. Check the data.")

    def _held(self, outputs: Outputs) -> Tensor:
        return torch.cat([few_features(x) if self._of_tokens else x for x in outputs]).float()

    def _measured(self, outputs: Tensor) -> tuple[float, float, bool]:
        errors, sizes = (
            x.reshape(len(x), -1).norm(dim=1).double().square()
            for x in (outputs - self._dense, self._dense)
        )
        squared = float(errors.sum() / sizes.sum())
        if not 0 < squared < math.inf:
            return squared, 0.0, False
        error = mean_and_error(squared + (errors - squared * sizes) / sizes.mean())[1]
        return math.sqrt(squared), error / 2 / math.sqrt(squared), False

    def damage_for(self, value: float) -> float:
        return super().damage_for(value) if self._by_divergence else value**2 / 2


class Perplexity(Yardstick):
    """The percentage by which perplexity rises. Of the logits, it holds a few for each token."""

    DRAWS = 32

    def __init__(self, samples: Batch, card: ModelCard, dense: Outputs) -> None:
        if (targets := next_tokens(samples, card)) is None:
            raise InputError(
                "perplexity= needs a network that predicts the next token, and windows of text. "
                "Give drop= for classes, or distance= for other outputs."
            )
        self._targets = targets
        generator = torch.Generator().manual_seed(0)
        held = []
        for logits, wanted in zip(_windows(dense), targets, strict=True):
            losses, rows = token_losses(logits[None], wanted[None])[0], as_logits(logits.float())
            chances = (rows / TEMPERATURE).softmax(1)
            drawn = torch.multinomial(chances, self.DRAWS, replacement=True, generator=generator)
            held.append((losses, drawn, rows.gather(1, drawn), rows.argmax(1)))
        self._losses, self._drawn, self._logits, self._answers = map(
            torch.stack, zip(*held, strict=True)
        )
        if not math.isfinite(quality.Perplexity.of([self._losses]).value):
            raise InputError("The dense network's perplexity is infinite. Check the tokenizer.")

    def loss(self, outputs: Outputs) -> Loss:
        held = []
        for logits, wanted, drawn in zip(
            _windows(outputs), self._targets, self._drawn, strict=True
        ):
            losses, rows = token_losses(logits[None], wanted[None])[0], as_logits(logits.float())
            held.append((losses, rows.gather(1, drawn), rows.argmax(1)))
        losses, logits, answers = map(torch.stack, zip(*held, strict=True))
        rises, is_scored = (losses - self._losses).double(), ~self._losses.isnan()
        mean, tokens = float(rises[is_scored].mean()), is_scored.sum(1)
        # Tokens of one window err together, so windows are the samples, if there are several.
        spread = (rises - mean).nansum(1) / tokens.double().mean()
        error = mean_and_error(spread if len(spread) > 1 else rises[is_scored])[1]
        ratio = math.exp(min(mean, 100))
        # For small changes, a divergence is half the variance of the logits' change.
        damage = float(((logits - self._logits) / TEMPERATURE).var(2).sum(1).mean()) / 2
        agreement = float((answers == self._answers)[is_scored].double().mean())
        return Loss(100 * (ratio - 1), 100 * ratio * error, damage, agreement, len(losses), False)

    def damage_for(self, value: float) -> float:
        return self._targets.shape[1] * math.log1p(value / 100) / TEMPERATURE**2


def _factors(importance: Importance, dense: Tensor) -> Tensor:
    """What a metric's `importance` gives for the dense outputs, if that can weigh their errors."""
    try:
        factors = importance(dense.clone()).expand_as(dense)
    except (AttributeError, RuntimeError, IndexError) as error:
        raise InputError(
            f"importance must give a tensor of factors for outputs of shape {tuple(dense.shape)}, "
            f"but: {error}"
        ) from error
    if not (factors.isfinite().all() and factors.any()):
        raise InputError("importance must give finite factors, and some that are not zero.")
    return factors


def _windows(outputs: Outputs) -> Iterable[Tensor]:
    return (window for batch in outputs for window in batch)


def mean_and_error(values: Tensor) -> tuple[float, float]:
    """The mean and its standard error. One value may be wrong by as much as it is large."""
    mean = float(values.double().mean())
    if len(values) < 2:
        return mean, abs(mean)
    return mean, float(values.double().std()) / math.sqrt(len(values))
