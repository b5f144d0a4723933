"""Runs a graph once in torch, on copies, to see what it does besides giving values.

Kernels only give values, in fresh and contiguous memory. The Python after a graph break may count
on more: that an input was changed, or that results have certain strides or are views of each other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cocolab.compiler.dynamo.snapshot import has_same_bytes
from cocolab.support.copying import storage_of
from cocolab.support.torch_private import pytree, version_of


class NeedsTorch(Exception):
    """The graph does something that kernels would not."""


class Layout(NamedTuple):
    """Where a result lies in memory."""

    storage: int  # results with the same number share their memory
    storage_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def rehearse(module: fx.GraphModule, args: Sequence[Any]) -> list[Layout | None]:
    """Give each result's layout, or None where fresh and contiguous memory will do."""
    with torch.inference_mode(False):  # a tensor that is made in that mode counts no writes
        copies = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), args)
    pairs = [(x, copy) for x, copy in zip(args, copies, strict=True) if isinstance(x, Tensor)]
    had_gradients, generator = torch.is_grad_enabled(), torch.get_rng_state()
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(had_gradients):
        results = module.forward(*copies)
        if not torch.equal(generator, torch.get_rng_state()):
            raise NeedsTorch("It draws random numbers. Is the model in eval mode?")
        if torch.is_grad_enabled() != had_gradients:
            raise NeedsTorch("It turns gradients on or off for the code after it.")
    # BatchNorm changes its statistics without counting a write.
    if any(version_of(copy) or not has_same_bytes(x, copy) for x, copy in pairs):
        raise NeedsTorch("It changes an input or a buffer. Is the model in eval mode?")
    storages = [storage_of(result) if isinstance(result, Tensor) else None for result in results]
    if not {storage_of(copy) for _, copy in pairs}.isdisjoint(filter(None, storages)):
        raise NeedsTorch("It returns a view of an input or a weight.")
    return [
        None
        if storage is None or (storages.count(storage) == 1 and result.is_contiguous())
        else _layout_of(result, storage)
        for result, storage in zip(results, storages, strict=True)
    ]


def _layout_of(result: Tensor, storage: int) -> Layout:
    size, offset = result.untyped_storage().nbytes(), int(result.storage_offset())
    return Layout(storage, size, offset, result.shape, result.stride())


def laid_out(results: Sequence[Any], layouts: Sequence[Layout | None]) -> tuple[Any, ...]:
    """Copy the kernels' results to where torch's would lie."""
    sizes = {layout.storage: layout.storage_bytes for layout in layouts if layout}
    storages = {number: torch.UntypedStorage(size) for number, size in sizes.items()}

    def placed(result: Any, layout: Layout | None) -> Any:
        if layout is None or layout.shape != result.shape:  # a shape may depend on the data
            return result
        view = result.new_empty(0).set_(storages[layout.storage], *layout[2:])
        once = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
        view[once] = result[once]  # an expanded axis has only one element to write
        return view

    return tuple(map(placed, results, layouts))
