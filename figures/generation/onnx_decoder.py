"""Builds a Llama or a GPT-2 for ONNX Runtime, from the fused operators that it has for them.

An export would copy the cache for each token, and spell out attention, rotary embeddings and norms.
Here each is one operator, the cache is written in place, and only the last token meets the head.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

FAMILIES = ("llama", "gpt2")
_CONTRIBUTED = "com.microsoft"
_LARGEST_BLOCK = 128  # of weights that share a scale


class Builder:
    """Collects nodes and weights. A tensor among a node's inputs becomes a weight."""

    def __init__(self, product: "Product") -> None:
        self.nodes: list[Any] = []
        self.weights: list[TensorProto] = []
        self.product, self.weight_bytes = product, 0

    def add(self, op: str, *inputs: Any, outputs: list[str] | None = None, **attrs: Any) -> str:
        outputs = outputs or [self.new_name()]
        self.nodes.append(helper.make_node(op, list(map(self._named, inputs)), outputs, **attrs))
        return outputs[0]

    def new_name(self) -> str:
        return f"value{len(self.nodes)}"

    def _named(self, value: str | Tensor | None) -> str:
        if not isinstance(value, Tensor):
            return value or ""
        self.weights.append(numpy_helper.from_array(value.numpy(), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def linear(self, x: str, *layers: Any) -> str:
        """One product for all these layers. GPT-2's `Conv1D` keeps its weight transposed."""
        weight = torch.cat([f.weight if isinstance(f, nn.Linear) else f.weight.T for f in layers])
        bias = None if layers[0].bias is None else torch.cat([f.bias for f in layers])
        first = len(self.weights)
        result = self.product(self, x, weight, bias)
        self.weight_bytes += sum(len(each.raw_data) for each in self.weights[first:])
        return result

    def norm(self, x: str, branch: str | None, layer: Any) -> tuple[str, str]:
        """Add a branch to the residual stream, and give the sum and its norm."""
        if isinstance(layer, nn.LayerNorm):
            op, affine, eps = "LayerNormalization", (layer.weight, layer.bias), layer.eps
        else:
            op, affine, eps = (
                "SimplifiedLayerNormalization",
                (layer.weight,),
                layer.variance_epsilon,
            )
        if branch is None:
            return x, self.add(op, x, *affine, epsilon=eps)
        outputs = [self.new_name(), "", "", f"{self.new_name()}sum"]
        self.add(f"Skip{op}", x, branch, *affine, outputs=outputs, epsilon=eps, domain=_CONTRIBUTED)
        return outputs[3], outputs[0]

    def attention(self, packed: str, depth: int, config: Any, *rotary: str) -> str:
        return self.add(
            "GroupQueryAttention",
            *(packed, None, None, f"keys{depth}", f"values{depth}", "last", "length", *rotary),
            outputs=[self.new_name(), f"new_keys{depth}", f"new_values{depth}"],
            num_heads=config.num_attention_heads,
            kv_num_heads=cache_heads(config)[0],
            do_rotary=bool(rotary),
            domain=_CONTRIBUTED,
        )


Product = Callable[[Builder, str, Tensor, Tensor | None], str]


def in_floats(b: Builder, x: str, weight: Tensor, bias: Tensor | None) -> str:
    product = b.add("MatMul", x, weight.T)
    return product if bias is None else b.add("Add", product, bias)


def by_filters(b: Builder, x: str, weight: Tensor, bias: Tensor | None) -> str:
    """Dynamic quantisation: a scale for each filter, and one for the input of each call."""
    codes, scales = _rounded(weight)
    return b.add(
        "DynamicQuantizeMatMul", x, codes.char().T, scales, None, bias, domain=_CONTRIBUTED
    )


def by_blocks(b: Builder, x: str, weight: Tensor, bias: Tensor | None) -> str:
    """A scale for each block of a filter, and for each block of each token's input."""
    filters, features = weight.shape
    size = math.gcd(features, _LARGEST_BLOCK)
    codes, scales = _rounded(weight.unflatten(1, (-1, size)))
    settings = {"N": filters, "K": features, "bits": 8, "block_size": size, "accuracy_level": 4}
    operands = (codes + 128).byte(), scales, None, None, bias
    return b.add("MatMulNBits", x, *operands, **settings, domain=_CONTRIBUTED)


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(-1).clamp(min=1e-12) / 127
    return (weight / scales[..., None]).round(), scales


def cache_heads(config: Any) -> tuple[int, int]:
    """How many heads of keys a layer has, and how many features each."""
    heads = config.num_attention_heads
    features = getattr(config, "head_dim", config.hidden_size // heads)
    return getattr(config, "num_key_value_heads", heads), features


def _llama(b: Builder, model: Any) -> str:
    body, config = model.model, model.config
    tables = body.rotary_emb(torch.zeros(1), torch.arange(config.max_position_embeddings)[None])
    rotary = [b.add("Identity", table[0].chunk(2, -1)[0]) for table in tables]
    x, branch = b.add("Gather", body.embed_tokens.weight, "ids"), None
    for depth, layer in enumerate(body.layers):
        own, mlp = layer.self_attn, layer.mlp
        x, normed = b.norm(x, branch, layer.input_layernorm)
        packed = b.linear(normed, own.q_proj, own.k_proj, own.v_proj)
        branch = b.linear(b.attention(packed, depth, config, *rotary), own.o_proj)
        x, normed = b.norm(x, branch, layer.post_attention_layernorm)
        gate = b.add("QuickGelu", b.linear(normed, mlp.gate_proj), alpha=1.0, domain=_CONTRIBUTED)
        branch = b.linear(b.add("Mul", gate, b.linear(normed, mlp.up_proj)), mlp.down_proj)
    return b.norm(x, branch, body.norm)[1]


def _gpt2(b: Builder, model: Any) -> str:
    body, branch = model.transformer, None
    x = b.add(
        "Add", b.add("Gather", body.wte.weight, "ids"), b.add("Gather", body.wpe.weight, "places")
    )
    for depth, layer in enumerate(body.h):
        x, normed = b.norm(x, branch, layer.ln_1)
        attended = b.attention(b.linear(normed, layer.attn.c_attn), depth, model.config)
        x, normed = b.norm(x, b.linear(attended, layer.attn.c_proj), layer.ln_2)
        wide = b.add("FastGelu", b.linear(normed, layer.mlp.c_fc), domain=_CONTRIBUTED)
        branch = b.linear(wide, layer.mlp.c_proj)
    return b.norm(x, branch, body.ln_f)[1]


@torch.no_grad()
def decoder_of(model: Any, product: Product) -> tuple[bytes, int]:
    """The ONNX file, and the bytes of the weights that each token reads."""
    b, config = Builder(product), model.config
    hidden = (_llama if config.model_type == "llama" else _gpt2)(b, model)
    last = b.add("Gather", hidden, torch.tensor([-1]), axis=1)
    b.add("Identity", b.linear(last, model.lm_head), outputs=["logits"])
    heads, features = cache_heads(config)
    caches = [f"{kind}{n}" for n in range(config.num_hidden_layers) for kind in ("keys", "values")]
    described, cache = helper.make_tensor_value_info, (1, heads, "room", features)
    inputs = [
        *(described(name, TensorProto.INT64, (1, "time")) for name in ("ids", "places")),
        *(described(name, TensorProto.INT32, (1,)) for name in ("last", "length")),
        *(described(name, TensorProto.FLOAT, cache) for name in caches),
    ]
    results = ["logits", *(f"new_{name}" for name in caches)]
    outputs = [described(name, TensorProto.FLOAT, None) for name in results]
    graph = helper.make_graph(b.nodes, "decoder", inputs, outputs, b.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIBUTED, 1)]
    file = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return file.SerializeToString(), b.weight_bytes
