"""Traces a causal model of `transformers` as it runs on a part of a prompt, and on one token."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.legalise.sequences.caches import CACHE, SPAN, with_cache
from cocolab.compiler.passes.widening import in_float32
from cocolab.errors import InputError
from cocolab.graph import Graph
from cocolab.graph.hugging_face.models import is_causal_model
from cocolab.graph.interpreter import outputs_of
from cocolab.graph.operators import run_checked
from cocolab.graph.operators.cached_attention import PAGE
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.graph.pytorch.tracing import Freedom, trace

PART = 32  # tokens of a prompt that run at once
MOST_POSITIONS = 2**20
_TOLERANCE = 1e-3  # of the largest logit, or one rounding of a half


class Traces(NamedTuple):
    """All that generating needs. Each graph takes ids and positions, and gives the last logits."""

    graphs: list[Graph]  # for a part of a prompt, and for a token
    positions: int
    vocabulary: int
    settings: dict[str, Any]  # the model's `generation_config`


def traces_of(module: nn.Module | None) -> Traces:
    if module is None:
        raise InputError(
            "Only a causal language model of transformers can generate, and this network holds no "
            "part for that. Compile the model itself: its `generate` then works, or says why not."
        )
    if not is_causal_model(module):
        raise InputError(
            "Only a causal language model of transformers can generate. Compile such a model as "
            "it is, and not inside another module."
        )
    try:
        return _traces_of(module)
    except Exception as error:  # the model's own code runs here, and `save` must outlive it
        raise InputError(f"This {type(module).__name__} cannot generate here: {error}") from error


def decoding_graph(trace: Graph, positions: int) -> Graph:
    """Give the trace a cache, and bind it. It is in float32 under any flags, as the cache is."""
    return in_float32(with_cache(trace, positions).bind(), Flags(fast_math=True))


def _traces_of(model: Any) -> Traces:
    config = model.config.get_text_config(decoder=True)
    positions, vocabulary = _positions_of(config), model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (1, PART + 1), generator=torch.Generator().manual_seed(0))
    places = torch.arange(PART + 1)[None].clamp(max=positions - 1)
    parts = [(ids[:, own], places[:, own]) for own in (slice(PART), slice(PART, None))]
    with _plain_attention(model):
        graphs = [trace(model, _arguments(*part), Freedom.NONE) for part in parts]
    _check(model, graphs, parts)
    return Traces(graphs, positions, vocabulary, model.generation_config.to_diff_dict())


def _positions_of(config: Any) -> int:
    """Past its window a token no longer sees the first, and the cache has no such rule."""
    from transformers import DynamicCache

    windows = (getattr(x, "sliding_window", None) for x in DynamicCache(config=config).layers)
    limits = getattr(config, "max_position_embeddings", None), *windows, MOST_POSITIONS
    return min(filter(None, limits))


def _arguments(ids: Tensor, places: Tensor) -> Any:
    settings = {"use_cache": False, "logits_to_keep": 1}
    return (ids.clone(),), {"position_ids": places.clone(), **settings}


@contextlib.contextmanager
def _plain_attention(model: Any) -> Iterator[None]:
    """Have each layer make one call of attention, with no mask and with its keys not repeated."""
    from transformers import AttentionInterface

    AttentionInterface.register("cocolab", _attention)
    before = model.config._attn_implementation
    model.set_attn_implementation("cocolab")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    if any(x is not None for x in (mask, options.get("softcap"), options.get("s_aux"))):
        raise InputError("its attention has a bias, a cap on its scores, or sinks.")
    settings: dict[str, Any] = {
        "is_causal": True,
        "enable_gqa": True,
        "scale": options.get("scaling"),
    }
    return functional.scaled_dot_product_attention(q, k, v, **settings).transpose(1, 2), None


def _check(model: Any, graphs: list[Graph], parts: list[tuple[Tensor, Tensor]]) -> None:
    """Refuse a model whose tokens meet anywhere but in plain causal attention."""
    cache, known = None, 0
    for graph, (ids, places) in zip(graphs, parts, strict=True):
        cached = decoding_graph(graph, PART + 1)
        if cache is None:
            cache = torch.zeros(PART // PAGE + 1, *cached.types[CACHE].shape[1:])
        inputs = {SPAN: torch.tensor([known, ids.shape[1]]), CACHE: cache}
        inputs |= {source.name: x for source, x in zip(graph.inputs, (ids, places), strict=True)}
        found, known = outputs_of(cached, inputs, run_checked)[cached.output_names[0]], PART
    ids, places = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    with torch.no_grad():
        wide = plain_copy(model).float()
        wanted = wide(ids, attention_mask=torch.ones_like(ids), position_ids=places)
    logits = wanted.logits[0, -1]
    allowed = max(_TOLERANCE, torch.finfo(model.dtype).eps) * logits.abs().max()
    if not (found[0, -1] - logits).abs().max() <= allowed:
        raise InputError("with a cache of keys and values alone, it gives other logits.")
