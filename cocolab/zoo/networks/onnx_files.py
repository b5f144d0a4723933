"""An ONNX file as a torch module, with its layers and weights as the file has them."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.rewriting.roundings import with_roundings
from cocolab.graph.rewriting.rules import RULES
from cocolab.graph.simplifier import Simplifier, bound
from cocolab.graph.to_module import as_module
from cocolab.zoo.cards import ModelCard, attach, card_in_metadata
from cocolab.zoo.preprocessing import Preprocessing

# Enough to see the layers. Folding BatchNorm or merging equal weights would change how it trains.
_TO_SEE_LAYERS = ("fold_constants", "same_shape", "product_to_linear")


def load(path: Path) -> nn.Module:
    graph = Simplifier([RULES[name] for name in _TO_SEE_LAYERS])(with_roundings(bound(path)))
    graph = _with_biases(replace(graph, traced=None))
    model = as_module(graph)
    for weight in model.parameters():  # safetensors takes no transposed matrix
        weight.data = weight.data.contiguous()
    return attach(model, _card(path.name, graph, model.runs_samples_apart))


def _with_biases(graph: Graph) -> Graph:
    """Joins each linear layer with the Add of its bias. ONNX spells most as MatMul and then Add."""
    readers, biases, sums = graph.readers(), {}, {}

    def with_bias(node: Node) -> Node:
        after = readers[node.name]
        if node.op != "linear" or len(node.inputs) > 2 or node.name in graph.output_names:
            return node
        if len(after) != 1 or after[0].op != "add":
            return node
        (name,) = set(after[0].inputs) - {node.name}
        bias, shape = graph.constants.get(name), graph.types[node.name].shape
        if bias is None or bias.ndim > len(shape) or bias.shape[-1:] != shape[-1:]:
            return node
        if bias.numel() != shape[-1]:
            return node
        name = name if bias.ndim == 1 else f"{name}:flat"
        biases[name], sums[after[0].name] = bias.flatten(), node.name
        return replace(node, inputs=(*node.inputs, name))

    return graph.rebuilt(list(map(with_bias, graph.nodes)), biases, renamed=sums)


def _card(name: str, graph: Graph, one_at_a_time: bool) -> ModelCard:
    def of_one_sample(names: list[str]) -> tuple[int, ...] | None:
        kind = graph.types[names[0]] if len(names) == 1 else None
        is_stated = isinstance(kind, TensorType) and TensorType(kind.shape[1:]).is_static
        return kind.shape[1:] if kind and is_stated and len(kind.shape) > 1 else None

    given = of_one_sample([source.name for source in graph.inputs])
    scores = of_one_sample(list(graph.output_names)) or ()
    classes = scores[0] if len(scores) == 1 and scores[0] > 1 else None
    written = card_in_metadata(graph) or ModelCard(name)
    preprocessing = written.preprocessing
    if preprocessing and given and given != preprocessing.shape:  # exported for another input
        is_other_size = len(given) == 3 and given[0] == preprocessing.shape[0]
        preprocessing = (
            Preprocessing.from_options(preprocessing, size=given[1:]) if is_other_size else None
        )
    return replace(
        written,
        name=name,
        trained=written.trained is not False,
        input_shape=given or written.input_shape,
        preprocessing=preprocessing,
        classes=classes,
        one_at_a_time=one_at_a_time,
    )
