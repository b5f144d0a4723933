"""Operators that pick or place elements by index, mask or rank."""

import math
from typing import Literal

import torch
from torch import Tensor

from cocolab.graph.calls.references.registry import along, reference, unsupported
from cocolab.graph.calls.torch_calls import require_positions

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, side: int | Tensor) -> Tensor:
    return torch.where(indices < 0, indices + side, indices).long()


@reference("Gather")
def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    require_positions(indices, -x.shape[axis], x.shape[axis])
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    axis %= x.dim()
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@reference("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@reference("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        along(torch.arange(x.shape[axis]), axis, indices.dim() - 1) for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.unbind(-1))]


@reference("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: Reduction = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean" and not x.is_floating_point():
        raise unsupported("Scatter", f"reduction='mean' on {x.dtype}")
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@reference("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, reduction: Reduction = "none"
) -> Tensor:
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = torch.arange(math.prod(indexed)).reshape(indexed)[indices.unbind(-1)]
    rows = rows.expand(indices.shape[:-1]).reshape(-1, 1)
    table = x.reshape(math.prod(indexed), math.prod(rest))
    updates = updates.reshape(len(rows), math.prod(rest))
    return scatter_elements(table, rows.expand_as(updates), updates, 0, reduction).reshape(x.shape)


@reference("TensorScatter")
def tensor_scatter(
    past_cache: Tensor,
    update: Tensor,
    axis: int,
    mode: Literal["linear", "circular"],
    write_indices: Tensor | None = None,
) -> Tensor:
    places = along(torch.arange(update.shape[axis]), axis, update.dim())
    if write_indices is not None:
        places = places + along(write_indices, 0, update.dim())
    if mode == "circular":
        places = places % past_cache.shape[axis]
    return past_cache.scatter(axis, places.expand_as(update), update)


@reference("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@reference("Compress")
def compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    kept = condition.nonzero().reshape(-1)
    return x.reshape(-1)[kept] if axis is None else x.index_select(axis, kept)


@reference("Trilu")
def trilu(x: Tensor, upper: int, k: Tensor | int = 0) -> Tensor:
    return x.triu(int(k)) if upper else x.tril(int(k))


@reference("TopK", ignores=("sorted",))
def top_k(x: Tensor, k: Tensor | int, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    # Of equal values the first must win, which `torch.topk` does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, int(k)), indices.narrow(axis, 0, int(k))


@reference("Unique")
def unique(x: Tensor, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    _, groups, counts = x.unique(dim=axis, return_inverse=True, return_counts=True)
    places = torch.arange(len(groups))
    firsts = torch.zeros_like(counts).scatter_reduce(0, groups, places, "amin", include_self=False)
    if not sorted:
        firsts, order = firsts.sort()
        groups, counts = order.argsort()[groups], counts[order]
    return x.index_select(axis, firsts), firsts, groups, counts


@reference("ReverseSequence")
def reverse_sequence(x: Tensor, sequence_lens: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    times = along(torch.arange(x.shape[time_axis]), time_axis, x.dim())
    lengths = along(sequence_lens.long(), batch_axis, x.dim())
    return x.gather(
        time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand_as(x)
    )
