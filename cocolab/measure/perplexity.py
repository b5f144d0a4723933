"""A language model's own metric: among how many tokens it is, in effect, guessing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from cocolab.batches import Batch
from cocolab.errors import InputError
from cocolab.zoo import ModelCard

IGNORED = -100  # the label that torch and transformers skip
MOST_TOKENS = 512  # in one call: GPT-2's logits for them take 100 MB
MOST_FEATURES = 256  # of each token, held to measure a distance
_ROUNDING = 0.005  # how far from 1 probabilities may add up in bfloat16


@dataclass(frozen=True)
class Perplexity:
    loss: float  # the negative log-likelihood, summed over the tokens
    tokens: int
    samples: int

    @classmethod
    def of(cls, losses: Iterable[Tensor]) -> "Perplexity":
        """The perplexity over batches of what `token_losses` gives."""
        loss, tokens, samples = 0.0, 0, 0
        for batch in losses:
            loss += float(batch.double().nansum())
            tokens += int((~batch.isnan()).sum())
            samples += len(batch)
        if not tokens:
            raise InputError(f"Every label is {IGNORED}, so there is no token to score.")
        return cls(loss, tokens, samples)

    @property
    def value(self) -> float:
        return float(torch.tensor(self.loss / self.tokens, dtype=torch.float64).exp())


def are_tokens(inputs: Tensor) -> bool:
    return inputs.ndim == 2 and inputs.dtype in (torch.int32, torch.int64) and inputs.shape[1] > 1


def windows_at_once(inputs: Tensor) -> int:
    return max(1, MOST_TOKENS // inputs.shape[1]) if are_tokens(inputs) else len(inputs)


def few_features(outputs: Tensor) -> Tensor:
    """Enough of each token's outputs to measure a distance. All of them may be too many to hold."""
    if outputs.ndim != 3:
        return outputs
    return outputs[..., :: math.ceil(outputs.shape[-1] / MOST_FEATURES)].clone()


def is_text(batch: Batch) -> bool:
    """Whether the labels are the inputs moved on by one token."""
    inputs, labels = batch
    if labels is None or not are_tokens(inputs) or labels.shape != inputs.shape:
        return False
    return _agree(labels[:, :-1], inputs[:, 1:])


def next_tokens(batch: Batch, card: ModelCard) -> Tensor | None:
    """What the network should predict at each place, or None if that is not its task."""
    inputs, labels = batch
    if card.causal is False or not are_tokens(inputs):
        return None
    # transformers' way: the labels are the inputs themselves, and the network shifts them.
    own = inputs if labels is None else labels
    # Labels for the last place alone fit either way, and show no shift.
    is_shifted = is_text(batch) and (own[:, :-1] != IGNORED).any()
    if card.causal and not is_shifted and own.shape == inputs.shape and _agree(own, inputs):
        return torch.nn.functional.pad(own[:, 1:], (0, 1), value=IGNORED)
    return labels if is_text(batch) else None


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each token's negative log-likelihood, and NaN for those that are not scored."""
    targets = targets.cpu().long()
    scored = targets != IGNORED
    fits = logits.ndim == 3 and logits.shape[:2] == targets.shape
    if not fits or ((targets < 0) | (targets >= logits.shape[2]))[scored].any():
        raise InputError(
            f"Perplexity needs logits shaped (window, token, vocabulary), but they are "
            f"{tuple(logits.shape)} for windows {tuple(targets.shape)} with ids up to "
            f"{int(targets.max())}. Use the network's own tokenizer, or give a metric=."
        )
    losses = torch.nn.functional.cross_entropy(
        as_logits(logits.flatten(0, 1).float()), targets.flatten(), reduction="none"
    ).view_as(targets)
    return losses.masked_fill(losses.isnan(), torch.inf).masked_fill(~scored, torch.nan)


def as_logits(rows: Tensor) -> Tensor:
    """The rows, or their logs if the network ends in a softmax. A second would flatten them."""
    return rows.log() if are_chances(rows) else rows


def are_chances(rows: Tensor) -> bool:
    return bool(rows.min() >= 0 and (rows.sum(dim=1) - 1).abs().max() < _ROUNDING)


def _agree(labels: Tensor, tokens: Tensor) -> bool:
    return bool(((labels == tokens) | (labels == IGNORED)).all())
