"""What training minimises: a loss against the labels, against the dense network, or both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.support.outputs import leaves_of_output

Loss = Callable[[Any, Any], Tensor]

TEMPERATURE = 2.0
IGNORED = -100  # the label that torch's cross-entropy skips
ROUNDING = 0.005  # how far from 1 probabilities may add up in bfloat16


def total_loss(outputs: Any, labels: Tensor | None, dense: Any, own: Loss | None) -> Tensor:
    """The loss against the labels, against the dense network's outputs `dense`, or their mean.

    Either may be None. `own` takes the place of the usual loss.
    """
    if labels is None:
        return _checked((own or _distance)(outputs, dense))
    loss = _checked((own or _usual_loss)(outputs, labels))
    if dense is None:
        return loss
    axis = _class_axis(outputs, labels)
    return (
        loss + (_distance(outputs, dense) if axis is None else _divergence(outputs, dense, axis))
    ) / 2


def networks_own_loss(outputs: Any, labels: Tensor) -> Tensor:
    """Takes the loss that a model of `transformers` returns when its inputs hold labels."""
    if (loss := getattr(outputs, "loss", None)) is None:
        raise InputError("The inputs hold labels, but the network returns no .loss. Give loss=.")
    return loss


def batch_accuracy(outputs: Any, labels: Tensor | None) -> float | None:
    if labels is None or (axis := _class_axis(outputs, labels)) is None:
        return None
    scores, classes = _scores(outputs, axis), labels.flatten().long()
    right = (scores.argmax(1) == classes)[classes != IGNORED]
    return float(right.float().mean()) if len(right) else None


def _usual_loss(outputs: Any, labels: Tensor) -> Tensor:
    if (axis := _class_axis(outputs, labels)) is not None:
        return _cross_entropy(_scores(outputs, axis), labels.flatten().long())
    first = _tensors(outputs)[0]
    if labels.is_floating_point() and labels.squeeze().shape == first.squeeze().shape:
        return functional.mse_loss(first, labels.reshape(first.shape).to(first.dtype))
    shapes = (
        f"outputs shaped {list(first.shape)} and {labels.dtype} labels shaped {list(labels.shape)}"
    )
    if _fitting_axes(first, labels):
        raise InputError(f"With {shapes}, two axes could hold the classes. Give loss=.")
    raise InputError(
        f"No usual loss fits {shapes}. Give loss=, or inputs alone to imitate the dense network."
    )


def _cross_entropy(scores: Tensor, classes: Tensor) -> Tensor:
    counted = classes[classes != IGNORED]
    outside = counted[(counted < 0) | (counted >= scores.shape[1])]
    if len(outside):
        raise InputError(
            f"The data has the label {int(outside[0])}, but the network's classes are 0 to "
            f"{scores.shape[1] - 1}."
        )
    # The mean over a batch that is all padding would be NaN.
    return functional.cross_entropy(scores, classes, reduction="mean" if len(counted) else "sum")


def _divergence(outputs: Any, dense: Any, axis: int) -> Tensor:
    """Hinton's distillation. The square keeps its gradient the size of cross-entropy's."""
    ours, theirs = ((_scores(each, axis) / TEMPERATURE).log_softmax(1) for each in (outputs, dense))
    gaps = torch.where(theirs.isneginf(), 0, theirs - ours)  # a class may be masked out
    return (theirs.exp() * gaps).sum(1).mean() * TEMPERATURE**2


def _distance(outputs: Any, dense: Any) -> Tensor:
    """The squared error relative to the dense outputs, which suits outputs of any meaning."""
    # A network may add auxiliary outputs while it trains.
    pairs = list(zip(_tensors(outputs), _tensors(dense), strict=False))
    error = torch.stack([(ours - theirs).square().sum() for ours, theirs in pairs]).sum()
    size = torch.stack([theirs.square().sum() for _, theirs in pairs]).sum()
    return error / size if size else error


def _class_axis(outputs: Any, labels: Tensor) -> int | None:
    """The axis of the classes, or None if the labels are no classes or the shapes are unclear."""
    axes = _fitting_axes(_tensors(outputs)[0], labels)
    return axes[0] if len(axes) == 1 else None


def _fitting_axes(scores: Tensor, labels: Tensor) -> list[int]:
    """The axes that could hold the classes: second in convolutions, and last in sequence models."""
    if labels.is_floating_point() or scores.ndim < 2:
        return []
    # Axes of length 1, which a convolution or a table leaves, do not count.
    return [
        axis
        for axis in sorted({1, scores.ndim - 1})
        if scores.shape[axis] > 1
        and scores.select(axis, 0).squeeze().shape == labels.squeeze().shape
    ]


def _scores(outputs: Any, axis: int) -> Tensor:
    """Logits, in a row for each label."""
    rows = _tensors(outputs)[0].movedim(axis, -1).flatten(0, -2)
    # A network may end in a softmax, and a second one would flatten its answers.
    if rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < ROUNDING:
        return rows.clamp(min=torch.finfo(rows.dtype).tiny).log()
    return rows


def _tensors(outputs: Any) -> list[Tensor]:
    """The real-valued outputs, in single precision at least."""
    leaves = leaves_of_output(getattr(outputs, "logits", outputs))
    found = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not found:
        raise InputError("The network gives no floating-point tensor, so it cannot be trained.")
    return [leaf.to(torch.promote_types(leaf.dtype, torch.float32)) for leaf in found]


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"one shaped {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise InputError(f"loss must give a tensor of one number, not {found:.60}.")
    return loss.reshape(())
