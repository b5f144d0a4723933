"""Whether two forms of a network give the same answers, apart from rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cocolab.graph.node import TensorType
from cocolab.graph.signature import Arguments
from cocolab.support.outputs import leaves_of_output
from cocolab.support.torch_private import pytree

TOLERANCE = 1e-4

Answer = list[Tensor] | None  # None if the network fails


def answer(network: Callable[..., Any], arguments: Arguments) -> Answer:
    """The tensors and numbers that a call returns. It leaves the random generator as it was."""
    args, kwargs = fresh(arguments)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            leaves = leaves_of_output(network(*args, **kwargs))
    except Exception:  # a user's module may raise anything
        return None
    return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]


def agree(expected: Answer, found: Answer, least_size: float = 0) -> bool:
    """Whether two answers are the same but for rounding, or both are failures."""
    if expected is None or found is None:
        return expected is found
    return list(map(TensorType.of, expected)) == list(map(TensorType.of, found)) and all(
        torch.equal(old.isfinite(), new.isfinite()) and not far_apart(old, new, least_size).any()
        for old, new in zip(expected, found, strict=True)
    )


def far_apart(old: Tensor, new: Tensor, least_size: float = 0) -> Tensor:
    """A sum may cancel, so an element is measured against the typical size as well as its own."""
    if not (old.is_floating_point() or old.is_complex()):
        return old != new
    sizes = old[old.isfinite() & (old != 0)].abs()
    typical = max(float(sizes.median()) if len(sizes) else TOLERANCE, least_size)
    tolerance = max(TOLERANCE, 16 * torch.finfo(old.dtype).eps)
    return old.isfinite() & ~((old - new).abs() <= tolerance * (old.abs() + typical))


def fresh(arguments: Arguments) -> Arguments:
    """Contiguous copies of the tensors, which a network may write into."""
    return pytree.tree_map_only(
        Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), arguments
    )


def with_noise(arguments: Arguments) -> Arguments:
    """The arguments, with seeded noise for floats that are all alike: zeros hide a factor."""
    generator = torch.Generator().manual_seed(0)

    def telling(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or (tensor != tensor.flatten()[:1]).any():
            return tensor
        return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)

    return pytree.tree_map_only(Tensor, telling, arguments)
