"""The key-value caches of `transformers`, as containers that a graph's result can hold.

These are subclasses, because telling torch how to open the originals would change them for all
other code too. Importing this module imports `transformers`.
"""

from typing import Any

import torch
from transformers import cache_utils

from cocolab.errors import InputError
from cocolab.support.torch_private import pytree

_FULL, _SLIDING = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class DynamicCache(cache_utils.DynamicCache):
    pass


class EncoderDecoderCache(cache_utils.EncoderDecoderCache):
    def __init__(self, own: Any, cross: Any) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = {n: layer.is_initialized for n, layer in enumerate(cross.layers)}


def parts_of(cache: Any) -> list[Any]:
    """Take a cache apart.

    A tuple for each layer, keys and values first. An encoder-decoder's has two such lists.
    """
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return [parts_of(cache.self_attention_cache), parts_of(cache.cross_attention_cache)]
    if type(cache) not in (DynamicCache, cache_utils.DynamicCache):
        raise _refusal(cache)
    return list(map(_layer_parts, cache.layers))


def from_parts(parts: list[Any]) -> Any:
    if parts and isinstance(parts[0], list):
        return EncoderDecoderCache(*map(from_parts, parts))
    cache = DynamicCache()
    cache.layers = [_layer(*layer) for layer in parts]
    return cache


def _layer_parts(layer: Any) -> tuple[Any, ...]:
    if type(layer) is _SLIDING:
        return layer.keys, layer.values, layer.sliding_window, layer.cumulative_length
    if type(layer) is not _FULL:
        raise _refusal(layer)
    return layer.keys, layer.values


def _layer(keys: Any, values: Any, window: int | None = None, tokens_seen: Any = None) -> Any:
    layer: Any = _FULL() if window is None else _SLIDING(sliding_window=window)
    layer.keys, layer.values, layer.is_initialized = keys, values, keys is not None
    layer.dtype, layer.device = getattr(keys, "dtype", None), torch.device("cpu")
    if window is not None:
        layer.cumulative_length = tokens_seen
    return layer


def _refusal(part: object) -> InputError:
    return InputError(
        f"A {type(part).__name__} cannot be returned. Put use_cache=False in the example."
    )


for _kind in (DynamicCache, EncoderDecoderCache):
    pytree.register_pytree_node(
        _kind,
        lambda cache: (parts_of(cache), None),
        lambda parts, _: from_parts(list(parts)),
        flatten_with_keys_fn=lambda cache: (
            [(pytree.MappingKey(n), part) for n, part in enumerate(parts_of(cache))],
            None,
        ),
    )
