"""Attention, full and linear, and the rotary embedding that goes before it."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.dtypes import dtype_of
from cocolab.graph.calls.references.registry import reference
from cocolab.graph.calls.references.shapes import padded


def _by_head(x: Tensor, heads: int | None) -> Tensor:
    """As [batch, head, token, feature], which it may be already."""
    if x.dim() == 4:
        return x
    if not heads:
        raise ValueError("the number of heads must be given for inputs of three dimensions")
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


@reference("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: Literal[0, 1, 2, 3],
    outputs: int,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    shaped = _by_token if q.dim() == 3 else lambda y: y
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    past = 0
    if past_key is not None and past_value is not None:
        k, v, past = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2), past_key.shape[2]
    ahead = 0 if is_causal else right_window_size
    bias = _bias(q, k.shape[2], attn_mask, past, nonpad_kv_seqlen, left_window_size, ahead)
    if outputs < 4 and not softcap and softmax_precision is None and q.dtype.itemsize > 2:
        y = F.scaled_dot_product_attention(q, k, v.to(q), bias, scale=scale, enable_gqa=True)
        return shaped(y), k, v

    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    factor = q.shape[3] ** -0.5 if scale is None else scale
    root = torch.tensor(math.sqrt(abs(factor)), dtype=q.dtype)  # on each side, against overflow
    scores = (q * root.copysign(torch.tensor(factor))) @ (keys * root).mT
    capped = softcap * torch.tanh(scores / softcap) if softcap else scores
    biased = capped if bias is None else capped + bias
    blind = biased.isneginf().all(-1, keepdim=True)  # a query that may see no key gives zeros
    precision = dtype_of(softmax_precision, "softmax_precision") if softmax_precision else None
    weights = biased.masked_fill(blind, 0).softmax(-1, dtype=precision).masked_fill(blind, 0).to(q)
    y = weights @ values.to(q)
    return shaped(y), k, v, (scores, capped, biased, weights)[qk_matmul_output_mode]


def _bias(
    q: Tensor,
    keys: int,
    mask: Tensor | None,
    past: int,
    lengths: Tensor | None,
    behind: int,
    ahead: int,
) -> Tensor | None:
    """What is added to the scores. A query sees `behind` and `ahead` keys, or all if negative."""
    if mask is None and lengths is None and behind < 0 and ahead < 0:
        return None
    bias = q.new_zeros(q.shape[2], keys)
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        bias = bias + padded(mask.to(q), [(0, keys - mask.shape[-1])], -math.inf)
    key, query = torch.arange(keys), torch.arange(q.shape[2])[:, None] + past
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        query = query + lengths - q.shape[2]
        bias = torch.where(key < lengths, bias, -math.inf)
    if behind >= 0:
        bias = torch.where(key >= query - behind, bias, -math.inf)
    return torch.where(key <= query + ahead, bias, -math.inf) if ahead >= 0 else bias


@reference("LinearAttention", ignores=("chunk_size",))
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"],
    scale: float,
    outputs: int,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    v_num_heads: int = 0,
) -> tuple[Tensor, ...]:
    if (decay is not None, beta is not None) != ("gated" in update_rule, "delta" in update_rule):
        raise ValueError(f"decay and beta do not go with the update rule {update_rule!r}")
    heads = v_num_heads or kv_num_heads

    def by_state(x: Tensor, own_heads: int) -> Tensor:
        """As [batch, state, token, feature], with each head repeated for those that share it."""
        return _by_head(x.float(), own_heads).repeat_interleave(max(heads // own_heads, 1), 1)

    q, k, v = by_state(query, q_num_heads), by_state(key, kv_num_heads), by_state(value, heads)
    q = q.unflatten(1, (heads, -1)) * (scale or k.shape[3] ** -0.5)
    kept = None if decay is None else by_state(decay, heads).exp()
    state = k.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]) if past_state is None else past_state
    dtype, state = (query if past_state is None else past_state).dtype, state.float()
    ys = q.new_zeros(*q.shape[:4], v.shape[3])
    states = state.new_zeros(len(state), k.shape[2] if outputs > 2 else 0, *state.shape[1:])
    for time in range(k.shape[2]):
        address, update = k[:, :, time, :, None], v[:, :, time, None]
        if kept is not None:
            state = state * kept[:, :, time, :, None]
        if beta is not None:
            update = beta[:, time, :, None, None] * (update - address.mT @ state)
        state = state + address * update
        ys[:, :, :, time] = q[:, :, :, time] @ state
        if outputs > 2:
            states[:, time] = state
    return _by_token(ys.flatten(1, 2)).to(query.dtype), state.to(dtype), states.to(dtype)


@reference("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    interleaved: int,
    rotary_embedding_dim: int,
    position_ids: Tensor | None = None,
    num_heads: int | None = None,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = (
        (cache if position_ids is None else cache[position_ids])[:, None, :, : width // 2]
        for cache in (cos_cache, sin_cache)
    )
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    real, imaginary = heads[..., :width].unflatten(3, pairs).unbind(axis)
    turned = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], axis)
    result = torch.cat([turned.flatten(3), heads[..., width:]], 3)
    return _by_token(result) if x.dim() == 3 else result
