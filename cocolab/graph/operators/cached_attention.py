"""Causal attention over a cache of keys and values, which it adds its own tokens to."""

import torch
from torch import Tensor
from torch.nn import functional

from cocolab.graph.node import Node, Shape
from cocolab.graph.operators.base import Operator, require

PAGE = 16  # tokens


def cache_shape(pages: int, layers: int, heads: int, features: int) -> Shape:
    """A cache grows by pages. For each head, one holds keys in columns and then values in rows."""
    return pages, layers, heads, 2, PAGE * features


class CachedAttention(Operator):
    """Inputs are queries, keys and values, a span, the cache, and perhaps a rotary cos and sin.

    The first three are `[1, head, time, feature]`. The span says how many tokens the cache holds,
    and how many of the times are new tokens. Those are the last; the rest are padding, and give
    zeros. The cache may have more pages than its type says, up to `positions` tokens.
    """

    arity, optional_inputs = 5, 2

    def shape(self, node: Node, *shapes: Shape) -> Shape:
        queries, keys, values, span, cache, *rotary = shapes
        require(len(queries) == len(keys) == 4 and len(cache) == 5, "it takes four axes")
        _, heads, times, features = keys
        are_alike = keys == values == (1, heads, *queries[2:]) and queries[0] == 1
        require(are_alike and queries[1] % heads == 0, "its keys do not suit its queries")
        has_room = cache == cache_shape(cache[0], cache[1], heads, features) and span == (2,)
        require(has_room and 0 <= node.attrs["depth"] < cache[1], "its layers differ in width")
        require(rotary in ([], [(1, 1, times, features)] * 2), "its rotary tables differ")
        return queries

    def dtype(self, node: Node, *dtypes: torch.dtype) -> torch.dtype:
        return dtypes[0]

    def run(self, node: Node, *operands: Tensor) -> Tensor:
        queries, keys, values, span, cache, *rotary = operands
        if rotary:
            queries, keys = _rotated(queries, *rotary), _rotated(keys, *rotary)
        (known, new), (times, features) = span.tolist(), keys.shape[2:]
        own, slots = cache[:, node.attrs["depth"]], torch.arange(known + new)
        by_slot = (
            own[:, :, 0].unflatten(2, (features, PAGE)).permute(1, 0, 3, 2),
            own[:, :, 1].unflatten(2, (PAGE, features)).permute(1, 0, 2, 3),
        )
        for pages, given in zip(by_slot, (keys, values), strict=True):
            pages[:, slots[known:] // PAGE, slots[known:] % PAGE] = given[0, :, -new:].float()
        keys, values = (x[None, :, slots // PAGE, slots % PAGE].to(keys.dtype) for x in by_slot)
        options = {"scale": node.attrs["scale"], "enable_gqa": True}
        result = functional.scaled_dot_product_attention(
            queries[:, :, -new:], keys, values, slots <= slots[known:, None], **options
        )
        return functional.pad(result, (0, 0, times - new, 0))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
