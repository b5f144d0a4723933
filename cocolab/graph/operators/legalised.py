"""The operators that the compiler makes of calls, so that a back end can give them kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import Operator, require


class GroupNorm(Operator):
    """Normalises each of `groups` runs of planes. Inputs are a picture, a scale and a shift."""

    epilogue = ("residual", "clamp")

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, scale, shift, *residual = shapes
        require(len(x) == 4 and scale == shift == x[1:2], "its weights have another size")
        require(x[1] % node.attrs["groups"] == 0, "its groups differ in size")
        require(all(shape == x for shape in residual), "its residual has another shape")
        return x

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, scale, shift, *residual = values
        normal = torch.group_norm(x, node.attrs["groups"], scale, shift, node.attrs["eps"])
        result = sum(residual, normal)
        return result.clamp(*node.attrs["clamp"]) if "clamp" in node.attrs else result


class PixelShuffle(Operator):
    """Spreads each `factor` x `factor` channels over a square of that many pixels."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (samples, channels, height, width), factor = shapes[0], node.attrs["factor"]
        require(channels % factor**2 == 0, f"its channels do not fill squares of side {factor}")
        return samples, channels // factor**2, height * factor, width * factor

    def run(self, node: Node, *values: Tensor) -> Tensor:
        return functional.pixel_shuffle(values[0], node.attrs["factor"])


class Wrapper(Operator):
    """Holds a `call`, with attributes that describe it to a back end in cocolab's terms.

    The call gives it its type and is its reference, so in torch it has the call's very bits.
    """


LEGALISED: dict[str, Operator] = {
    "group_norm": GroupNorm(),
    "pixel_shuffle": PixelShuffle(),
    "resample": Wrapper(),  # a resize or a pad, which reads `reach` pixels around the nearest
    "gather": Wrapper(),  # picks elements by computed indices, as its `lookup` says
    "scan": Wrapper(),  # a `kind` of walk along the middle one of three `sides`
    "function": Wrapper(),  # a loop's `function` of its `arguments`, which are values and numbers
}


def wrapped(call: Node, op: str, **attrs: Any) -> Node:
    return replace(call, op=op, attrs={**attrs, "spelled": call.op, "call": call})


def is_wrapper(node: Node) -> bool:
    return isinstance(LEGALISED.get(node.op), Wrapper)


def unwrapped(node: Node) -> Node:
    """Return a wrapper's call, which takes the same values in the same order, or else the node."""
    return node.attrs["call"] if is_wrapper(node) else node
