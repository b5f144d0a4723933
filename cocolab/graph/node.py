"""The pieces that a graph is made of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from cocolab.support.torch_private import pytree

Shape = tuple[Any, ...]  # whole numbers, or a `Size` where the graph is not static


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorType":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(side, int) for side in self.shape)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def is_static(kind: Any) -> bool:
    """Whether a `TensorType`, or each in a list, has only numbers. None is an unknown type."""
    if isinstance(kind, list | tuple):
        return all(map(is_static, kind))
    return kind is not None and kind.is_static


@dataclass(frozen=True)
class Ref:
    """Stands for a named value inside nested arguments or results."""

    name: str


def refs_in(tree: Any) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Ref))


def fill(tree: Any, value_of: Callable[[str], Any]) -> Any:
    """The same nesting, with each `Ref` replaced by its value."""
    if isinstance(tree, Ref):  # the usual result of a network, and quicker than a tree walk
        return value_of(tree.name)
    return pytree.tree_map_only(Ref, lambda ref: value_of(ref.name), tree)


def map_attrs(attrs: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each leaf. Attributes nest only in plain containers, so this can beat pytree."""
    kind = type(attrs)
    if kind is dict:
        return {key: map_attrs(item, change) for key, item in attrs.items()}
    if kind is list or kind is tuple:
        return kind([map_attrs(item, change) for item in attrs])
    return change(attrs)


def leaves_of(attrs: Any, kind: type) -> list[Any]:
    leaves: list[Any] = []
    map_attrs(attrs, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


@dataclass(frozen=True)
class Node:
    """One operator. Its result is the value called `name`; `layer` is its module's path."""

    name: str
    op: str
    inputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    layer: str = ""

    @classmethod
    def call(cls, name: str, op: str, arguments: Mapping[str, Any], layer: str = "") -> "Node":
        """A call of a torch or ONNX operator, whose inputs are the `Ref`s among its arguments."""
        attrs = dict(arguments)
        return cls(name, op, tuple(ref.name for ref in leaves_of(attrs, Ref)), attrs, layer)

    @property
    def label(self) -> str:
        """What to call the node in a table or a message."""
        return self.layer or self.name.lstrip("%")

    def reading(self, renamed: Mapping[str, str]) -> "Node":
        """This node, with some of its inputs swapped for others."""
        if not any(name in renamed for name in self.inputs):
            return self
        inputs = tuple(renamed.get(name, name) for name in self.inputs)
        attrs = fill(dict(self.attrs), lambda name: Ref(renamed.get(name, name)))
        return replace(self, inputs=inputs, attrs=attrs)


@dataclass(frozen=True, eq=False)
class Body:
    """The branch of an `If`, or the inside of a loop.

    It sees only its `inputs` and what its node lists in `attrs["captured"]`, which maps a name
    in here to a `Ref` out there. So a pass can rename values without looking inside.
    """

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
