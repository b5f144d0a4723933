"""`nn.TransformerEncoderLayer` in parts that have kernels. Dynamo captures it as one operator."""

from typing import Any

from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # torch's `mask_type` for one of [sample, key]


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """It takes the arguments of that operator, in their order."""
    projection, output, (is_gelu, norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    norms, up, down, (mask, mask_type) = (
        (rest[7:9], rest[9:11]),
        rest[11:13],
        rest[13:15],
        rest[15:],
    )

    def attend(x: Tensor) -> Tensor:
        parts = functional.linear(x, *projection).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        seen = None if mask is None else mask == 0
        if seen is not None and mask_type == _PADDING_MASK:
            seen = seen[:, None, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, seen)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *output)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *up)
        return functional.linear(functional.gelu(hidden) if is_gelu else hidden.relu(), *down)

    for branch, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + branch(functional.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = functional.layer_norm(x + branch(x), (width,), scale, shift, eps)
    return x
