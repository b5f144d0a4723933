"""`Graph.to_onnx`. torch's exporter translates the torch operators that have no form here."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cocolab.errors import CocolabWarning, InputError
from cocolab.graph.dag import unused_name
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input, declared_types
from cocolab.graph.node import Ref, TensorType, is_static
from cocolab.graph.onnx.forms import has_form
from cocolab.graph.onnx.protos import GETITEM
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.onnx.writing import USUAL_OPSET, model_of, save
from cocolab.graph.simplifier import Simplifier
from cocolab.graph.torch_calls import GUARD
from cocolab.graph.tracing import EXCLUSIVE, quietly

# An ONNX file cannot refuse a size, so a dimension stays free only if all of these would do.
_TRIAL_SIZES = (2, 1, 3, 7, 64, 1000, 2**16 + 1)


def export(graph: Graph, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of an ONNX file, not {type(path).__name__}.")
    save(as_model(graph), Path(path).expanduser())


def as_model(graph: Graph) -> ModelProto:
    simplifier = getattr(graph, "simplifier", Simplifier())
    general = graph.general.bind() if graph.opset else simplifier(_unguarded(graph))
    outputs = general.outputs or _outputs(general)
    if not all(_can_be_written(general, node) for node in general.nodes):
        translated = read_onnx(_through_torch(general, outputs))
        general = simplifier(replace(translated, metadata=general.metadata).bind())
    return model_of(general, outputs)


def _can_be_written(graph: Graph, node: Any) -> bool:
    return node.op.startswith("onnx.") or node.op == GETITEM or has_form(graph, node)


def _unguarded(graph: Graph) -> Graph:
    """A graph from torch, bound as freely as the conditions of its trace allow."""
    general = graph.general
    for inputs in _ever_less_free(graph):
        if all(_takes(general, inputs, size) for size in _TRIAL_SIZES):
            break
    if is_static(declared_types(inputs)) and not is_static(declared_types(general.inputs)):
        warnings.warn(
            "The network does not work in the same way for every size of batch, so the ONNX file "
            "takes only the example's.",
            CocolabWarning,
            stacklevel=5,
        )
    bound = replace(general.bind(declared_types(inputs)), inputs=inputs, traced=None)
    return bound.rebuilt(node for node in bound.nodes if node.op != GUARD)


def _ever_less_free(graph: Graph) -> Iterator[tuple[Input, ...]]:
    """Each free dimension on its own; then one batch for all; then the example's sizes."""
    sides = [side for source in graph.inputs for side in source.shape or ()]
    taken: dict[str, int] = {}
    own = {
        side: Free(unused_name("batch", taken).replace("~", "_"))
        for side in dict.fromkeys(sides)
        if isinstance(side, Free)
    }
    for names in (own, dict.fromkeys(own, Free("batch"))):
        yield tuple(
            replace(s, shape=tuple(names.get(n, n) for n in s.shape or ())) for s in graph.inputs
        )  # type: ignore[arg-type]
    if is_static(graph.input_types):
        pairs = zip(graph.inputs, graph.input_types, strict=True)
        yield tuple(replace(source, shape=kind.shape) for source, kind in pairs)


def _sized(inputs: tuple[Input, ...], size: int) -> list[TensorType]:
    """Dimensions that need not agree do not."""
    sizes: dict[Free, int] = {}

    def side(n: int | Free) -> int:
        return sizes.setdefault(n, size + len(sizes)) if isinstance(n, Free) else n

    return [TensorType(tuple(map(side, source.shape or ())), source.dtype) for source in inputs]


def _takes(graph: Graph, inputs: tuple[Input, ...], size: int) -> bool:
    try:
        graph.bind(_sized(inputs, size))
    except InputError:
        return False
    return True


def _outputs(graph: Graph) -> list[Input]:
    """Results in a dict have its keys for names."""
    taken = {source.name.removeprefix("%"): 0 for source in graph.inputs}
    outputs = []
    for path, leaf in pytree.tree_leaves_with_path(graph.result):
        if isinstance(leaf, Ref):
            keys = [step.key for step in path if isinstance(getattr(step, "key", None), str)]
            name = unused_name(".".join(keys) or "output", taken)
            kind = graph.types[leaf.name]
            outputs.append(Input(name, None, kind.dtype if kind else torch.float32))
    return outputs


class _Flat(nn.Module):
    """Takes and gives plain rows of tensors, as ONNX does."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        flat = tuple(Ref(source.name) for source in graph.inputs), {}
        results = tuple(map(Ref, graph.output_names))
        self.network = replace(graph, signature=flat, result=results, traced=None).to_module()

    def forward(self, *tensors: Tensor) -> Any:
        return self.network(*tensors)


def _through_torch(graph: Graph, outputs: Any) -> ModelProto:
    example = tuple(torch.ones(kind.shape, dtype=kind.dtype) for kind in _sized(graph.inputs, 2))
    free = tuple(
        {axis: side.symbol for axis, side in enumerate(source.shape or ()) if type(side) is Free}
        for source in graph.inputs
    )
    try:
        with EXCLUSIVE, quietly(), torch.inference_mode(False):
            program = torch.onnx.export(
                _Flat(graph).eval(),
                example,
                input_names=[source.name.removeprefix("%") for source in graph.inputs],
                output_names=[output.name for output in outputs],
                dynamic_shapes=(free,) if any(free) else None,
                opset_version=USUAL_OPSET,
                dynamo=True,
                optimize=False,  # its rules take small numbers for zero
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot translate the graph to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto
