"""A compiled network as one operator of torch's, so that `torch.compile` can call it."""

import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cocolab.compiler.variants import Types, Variants
from cocolab.errors import InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.node import fill, is_static
from cocolab.graph.pytorch.tracing import EXCLUSIVE
from cocolab.runtime.system import avoid_lost_threads
from cocolab.support.torch_private import break_graph, constant_while_tracing, pytree

# An operator takes only tensors and plain values, so it finds its network by a key.
_NETWORKS = WeakValueDictionary[str, Variants]()
_NO_OPERATOR = (
    "A compiled network joins a graph if it is given tensors of shapes that it has been traced "
    "for, and those decide its results' shapes. Call it once on such inputs before torch.compile."
)


class Operator:
    """Dynamo traces this class's methods, and is kept out of all that they call."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._key = uuid.uuid4().hex  # torch's caches outlast the process
        self._nesting = pytree.tree_structure(variants.traces[0].result)
        _NETWORKS[self._key] = variants

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self._variants,)

    def __call__(self, inputs: Sequence[Any], otherwise: Callable[..., Any], *args: Any) -> Any:
        """Put the network into torch's graph. If that cannot hold it, break it for `otherwise`."""
        if all(isinstance(x, Tensor) for x in inputs):
            # Asking for a free size's value has torch compile again for another.
            kinds = tuple((tuple(map(operator.index, x.shape)), x.dtype) for x in inputs)
            if (outline := _outline(self._key, kinds)) is not None:
                tensors = iter(_run(self._key, [x.detach() for x in inputs]))
                leaves = [next(tensors) if is_tensor else leaf for is_tensor, leaf in outline]
                return pytree.tree_unflatten(leaves, self._nesting)
        break_graph(_NO_OPERATOR)
        return torch.compiler.disable(otherwise)(*args)


@constant_while_tracing
def _outline(key: str, kinds: Sequence[Any]) -> tuple[tuple[bool, Any], ...] | None:
    """For each leaf of the result, whether it is a tensor, and otherwise its value.

    It is None if the inputs' shapes do not decide those of the tensors, or no trace takes them.
    """
    try:
        graph = _bound(key, tuple(TensorType(*kind) for kind in kinds))
    except InputError:  # a plain call will trace the module again, or else say what is wrong
        return None
    if not all(is_static(graph.types[name]) for name in graph.output_names):
        return None
    leaves, nesting = pytree.tree_flatten(fill(graph.result, graph.types.__getitem__))
    if nesting != pytree.tree_structure(_NETWORKS[key].traces[0].result):
        return None
    return tuple((True, None) if isinstance(x, TensorType) else (False, x) for x in leaves)


def _bound(key: str, types: Types) -> Graph:
    with EXCLUSIVE:
        return _NETWORKS[key].bind(types)


@torch.library.custom_op("cocolab::network", mutates_args=())
def _run(key: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    avoid_lost_threads()
    variants = _NETWORKS[key]
    names = (source.name for source in variants.traces[0].inputs)
    result = variants.runner(tuple(map(TensorType.of, inputs)))(
        dict(zip(names, inputs, strict=True))
    )
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


@_run.register_fake
def _empty_results(key: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    graph = _bound(key, tuple(TensorType(tuple(map(int, x.shape)), x.dtype) for x in inputs))
    kinds = pytree.tree_leaves([graph.types[name] for name in graph.output_names])
    return [inputs[0].new_empty(kind.shape, dtype=kind.dtype) for kind in kinds]
