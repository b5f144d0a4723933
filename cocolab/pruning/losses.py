"""What training minimises: a loss against the labels, against the dense network, or both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from cocolab.errors import InputError

Loss = Callable[[Any, Any], Tensor]

TEMPERATURE = 2.0
IGNORED = -100  # the label that torch's cross-entropy skips


def total_loss(outputs: Any, labels: Tensor | None, dense: Any, own: Loss | None) -> Tensor:
    """`dense` is the dense network's outputs, or None. Without labels they are the targets."""
    if labels is None:
        return _checked((own or _distance)(outputs, dense))
    loss = _checked((own or _usual_loss)(outputs, labels))
    if dense is None:
        return loss
    return (
        loss + (_divergence if _are_classes(outputs, labels) else _distance)(outputs, dense)
    ) / 2


def batch_accuracy(outputs: Any, labels: Tensor | None) -> float | None:
    if labels is None or not _are_classes(outputs, labels):
        return None
    scores, classes = _aligned(outputs, labels)
    return float((scores.argmax(1) == classes)[classes != IGNORED].float().mean())


def _usual_loss(outputs: Any, labels: Tensor) -> Tensor:
    if _are_classes(outputs, labels):
        scores, classes = _aligned(outputs, labels)
        outside = classes[(classes >= scores.shape[1]) | ((classes < 0) & (classes != IGNORED))]
        if len(outside):
            raise InputError(
                f"The data has the label {int(outside[0])}, but the network's classes are 0 to "
                f"{scores.shape[1] - 1}."
            )
        return functional.cross_entropy(scores, classes)
    first = _tensors(outputs)[0]
    if labels.is_floating_point() and labels.squeeze().shape == first.squeeze().shape:
        return functional.mse_loss(first, labels.reshape(first.shape).to(first.dtype))
    raise InputError(
        f"No usual loss fits outputs shaped {list(first.shape)} and {labels.dtype} labels shaped "
        f"{list(labels.shape)}. Give loss=, or inputs alone to imitate the dense network."
    )


def _divergence(outputs: Any, dense: Any) -> Tensor:
    """Hinton's distillation. The square keeps its gradient the size of cross-entropy's."""
    ours, theirs = ((_tensors(each)[0] / TEMPERATURE).log_softmax(1) for each in (outputs, dense))
    return (theirs.exp() * (theirs - ours)).sum(1).mean() * TEMPERATURE**2


def _distance(outputs: Any, dense: Any) -> Tensor:
    """The squared error relative to the dense outputs, which suits outputs of any meaning."""
    # A network may add auxiliary outputs while it trains.
    pairs = list(zip(_tensors(outputs), _tensors(dense), strict=False))
    error = torch.stack([(ours - theirs).square().sum() for ours, theirs in pairs]).sum()
    size = torch.stack([theirs.square().sum() for _, theirs in pairs]).sum()
    return error / size if size else error


def _are_classes(outputs: Any, labels: Tensor) -> bool:
    scores, classes = _aligned(outputs, labels)
    fits = scores.ndim > 1 and scores.shape[1] > 1 and classes.shape == scores[:, 0].shape
    return fits and not labels.is_floating_point()


def _aligned(outputs: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Scores and labels without the axes of length 1 that a convolution or a table leaves."""
    scores = _tensors(outputs)[0]
    scores = scores.squeeze(tuple(range(2, scores.ndim)))
    return scores, labels.squeeze(tuple(range(1, labels.ndim))).long()


def _tensors(outputs: Any) -> list[Tensor]:
    """The real-valued outputs, in single precision at least."""
    leaves = pytree.tree_leaves(getattr(outputs, "logits", outputs))
    found = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not found:
        raise InputError("The network gives no floating-point tensor, so it cannot be trained.")
    return [leaf.to(torch.promote_types(leaf.dtype, torch.float32)) for leaf in found]


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"one shaped {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise InputError(f"loss must give a tensor of one number, not {found:.60}.")
    return loss.reshape(())
