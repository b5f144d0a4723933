"""Gives a causal model's attention a cache, and lets it take over its rotary embedding."""

from dataclasses import replace

import torch

from cocolab.compiler.passes.editor import Editor
from cocolab.errors import InputError
from cocolab.graph import Graph, Node, Ref
from cocolab.graph.inputs import Input
from cocolab.graph.operators.cached_attention import cache_shape
from cocolab.graph.operators.movement import length_of

SPAN, CACHE = "%cache:span", "%cache:pages"
_ATTENTION = "aten.scaled_dot_product_attention.default"


def with_cache(trace: Graph, positions: int) -> Graph:
    """Make a trace of fixed sizes take a span and a cache too, and give only its logits."""
    types, calls = trace.bind().types, [node for node in trace.nodes if node.op == _ATTENTION]
    if not calls or not all(x.attrs["is_causal"] and not x.attrs["attn_mask"] for x in calls):
        raise InputError("its layers do not use transformers' interface for causal attention")
    _, heads, _, features = types[calls[0].attrs["key"].name].shape
    cached = {}
    for depth, call in enumerate(calls):
        inputs = *(call.attrs[name].name for name in ("query", "key", "value")), SPAN, CACHE
        scale = features**-0.5 if call.attrs["scale"] is None else call.attrs["scale"]
        attrs = {"depth": depth, "scale": scale, "positions": positions}
        cached[call.name] = Node(call.name, "cached_attention", inputs, attrs, call.layer)
    pages = Input(CACHE, cache_shape(1, len(calls), heads, features), torch.float32)
    inputs = *trace.inputs, Input(SPAN, (2,), torch.int64), pages
    return replace(
        trace,
        inputs=inputs,
        nodes=[cached.get(node.name, node) for node in trace.nodes],
        signature=(tuple(Ref(source.name) for source in inputs), {}),
        result=Ref(trace.output_names[0]),
    )


def with_rotary_attention(graph: Graph) -> Graph:
    if not any(node.op == "cached_attention" for node in graph.nodes):
        return graph
    editor = Editor(graph)
    for node in editor:
        if node.op == "cached_attention":
            queries, keys = (_unrotated(editor, name) for name in node.inputs[:2])
            if queries and keys and queries[1:] == keys[1:]:
                inputs = queries[0], keys[0], *node.inputs[2:], *keys[1:]
                editor.replaced(replace(node, inputs=inputs))
    return editor.finished()


def _unrotated(editor: Editor, name: str) -> tuple[str, str, str] | None:
    """Match `x * cos + cat(-x[..., half:], x[..., :half]) * sin`, and give x, cos and sin."""

    def operands(of: str, op: str) -> tuple[str, ...]:
        node = editor.made_by(of, op)
        return node.inputs if node else ()

    terms = [operands(term, "mul") for term in operands(name, "add")]
    if len(terms) != 2 or not all(terms):
        return None
    ((x, cos), (swapped, sin)), shape = terms, editor.shape(name)
    halves = operands(swapped, "concat")
    if len(halves) != 2 or editor.makers[swapped].attrs["axis"] != 3 or shape[3] % 2:
        return None
    half, table = shape[3] // 2, (1, 1, *shape[2:])

    def is_half(part: str, start: int) -> bool:
        if operands(part, "slice") != (x,) or editor.shape(part) != (*shape[:3], half):
            return False
        span = editor.makers[part].attrs["index"][3]
        return (span[0], span[2], length_of(span, shape[3])) == (start, 1, half)

    negated = operands(halves[0], "neg")
    is_rotary = negated and is_half(negated[0], half) and is_half(halves[1], 0)
    fits = editor.shape(x) == shape and editor.shape(cos) == editor.shape(sin) == table
    return (x, cos, sin) if is_rotary and fits else None
