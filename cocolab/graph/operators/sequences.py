"""The layers of sequence models, in the forms that have kernels. Only the compiler makes these.

All but the recurrence work on *pictures of tokens*, `[1, feature, sample, time]`, in which a
linear layer is a 1x1 convolution.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.dataflow import Dataflow
from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import Operator, nonzeros, require
from cocolab.graph.operators.cached_attention import CachedAttention


class Cell(NamedTuple):
    gates: int
    parts: int  # of its state, the first of which is its output


CELLS = {"gru": Cell(3, 1), "lstm": Cell(4, 2), "rnn_tanh": Cell(1, 1), "rnn_relu": Cell(1, 1)}


class Recurrence(Operator):
    """Runs one direction of one recurrent layer, and gives its whole state at each time.

    Inputs are the input's share of the gates, `[sample, time, gates x units]`, the recurrent weight
    and its bias, and the first state, `[sample, parts x units]`.
    """

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (samples, length, rows), weight, bias, first = shapes
        (gates, parts), units = CELLS[node.attrs["cell"]], weight[1]
        require(weight[0] == rows == gates * units and bias == (rows,), "its gates differ in size")
        require(first == (samples, parts * units), f"it cannot start from a state of {list(first)}")
        return samples, length, parts * units

    def run(self, node: Node, *values: Tensor) -> Tensor:
        projected, weight, bias, state = values
        cell, states = node.attrs["cell"], []
        order = slice(None, None, -1 if node.attrs["backwards"] else 1)
        for given in projected.unbind(1)[order]:
            remembered = functional.linear(state[:, : weight.shape[1]], weight, bias)
            state = self._new_state(cell, given, remembered, state)
            states.append(state)
        return torch.stack(states[order], 1)

    def flops(self, graph: Dataflow, node: Node) -> int:
        samples, length, _ = graph.types[node.name].shape
        return 2 * samples * length * nonzeros(graph, node.inputs[1])

    @staticmethod
    def _new_state(cell: str, given: Tensor, remembered: Tensor, last: Tensor) -> Tensor:
        both = (given + remembered).chunk(CELLS[cell].gates, 1)
        if cell == "gru":
            candidate = given.chunk(3, 1)[2] + both[0].sigmoid() * remembered.chunk(3, 1)[2]
            return candidate.tanh().lerp(last, both[1].sigmoid())
        if cell == "lstm":
            memory = both[1].sigmoid() * last.chunk(2, 1)[1] + both[0].sigmoid() * both[2].tanh()
            return torch.cat([both[3].sigmoid() * memory.tanh(), memory], 1)
        return both[0].tanh() if cell == "rnn_tanh" else both[0].relu()


class Attention(Operator):
    """Scaled dot-product attention.

    Inputs are queries, keys, values, and perhaps a mask to add, with a channel for each key.
    `heads` counts those of the queries and those of the keys. With `forgiving`, a query that may
    see no key gives zeros. With `fills`, the mask takes the place of a score where it is not zero.
    With `clears_nan`, weights that are NaN become zeros.
    """

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        (queries, keys, values), (heads, key_heads) = shapes[:3], node.attrs["heads"]
        fits = queries[1] * key_heads == keys[1] * heads and queries[2] == keys[2]
        require(fits and keys[2:] == values[2:], "its queries, keys and values do not match")
        for _, channels, samples, length in shapes[3:]:
            fits = channels in (keys[3], heads * keys[3]) and samples in (1, queries[2])
            require(fits and length == queries[3], "its mask has another shape")
        return 1, values[1] // key_heads * heads, *queries[2:]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        def by_head(picture: Tensor, count: int) -> Tensor:
            parts = picture[0].unflatten(0, (count, -1)).permute(2, 0, 3, 1)
            return parts.repeat_interleave(heads // count, 1)

        heads, key_heads = node.attrs["heads"]
        query, key, value = map(by_head, values, (heads, key_heads, key_heads))
        scores = query @ key.mT * node.attrs["scale"]
        for mask in values[3:]:
            own = by_head(mask, mask.shape[1] // key.shape[2])
            scores = scores.where(own == 0, own) if node.attrs.get("fills") else scores + own
        weights = scores.softmax(-1)
        if node.attrs.get("clears_nan"):
            weights = weights.nan_to_num(0)
        if node.attrs["forgiving"]:
            weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
        return (weights @ value).permute(1, 3, 0, 2).flatten(0, 1)[None]

    def flops(self, graph: Dataflow, node: Node) -> int:
        queries, keys, result = (graph.types[name] for name in (*node.inputs[:2], node.name))
        return 2 * keys.shape[3] * (queries.size + result.size)


class Normalise(Operator):
    """Normalises over the channels. The kinds "layer_norm" and "rms_norm" take scale and shift."""

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        require(all(s == shapes[0][1:2] for s in shapes[1:]), "its weights have another size")
        return shapes[0]

    def run(self, node: Node, *values: Tensor) -> Tensor:
        x, *affine = values
        if not affine:
            return getattr(x, node.attrs["kind"])(1)
        standardise = getattr(functional, node.attrs["kind"])
        rows = standardise(x.movedim(1, -1), x.shape[1:2], eps=node.attrs["eps"])
        return (rows * affine[0] + affine[1]).movedim(-1, 1)


SEQUENCES: dict[str, Operator] = {
    "recurrence": Recurrence(),
    "attention": Attention(),
    "cached_attention": CachedAttention(),
    "normalise": Normalise(),
}
