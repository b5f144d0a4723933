"""Instance normalisation, in the form that has a kernel. Only the compiler makes it."""

import torch
from torch import Tensor

from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import Operator, require


class InstanceNorm(Operator):
    """Inputs are a picture, a scale and a shift. A residual and a clamp fuse as into a layer."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        x, scale, shift, *residual = shapes
        require(len(x) == 4 and scale == shift == x[1:2], "its weights have another size")
        require(all(shape == x for shape in residual), "its residual has another shape")
        return x

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, scale, shift, *residual = values
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        factor = (variance + node.attrs["eps"]).rsqrt() * scale[:, None, None]
        result = sum(residual, (x - mean) * factor + shift[:, None, None])
        return result.clamp(*node.attrs["clamp"]) if "clamp" in node.attrs else result
