"""`Graph.to_onnx`. torch's exporter translates the torch operators that have no form here."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto, version_converter
from torch import Tensor, nn

from cocolab.errors import CocolabWarning, InputError
from cocolab.graph.calls.onnx_protos import GETITEM
from cocolab.graph.calls.torch_calls import GUARD
from cocolab.graph.dag import unused_name
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input, declared_types, free_names, random_inputs, sized
from cocolab.graph.node import Ref, is_static
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.pytorch.tracing import EXCLUSIVE, quietly
from cocolab.graph.signature import Arguments
from cocolab.graph.simplifier import Simplifier
from cocolab.graph.sizes import Undecided
from cocolab.graph.to_module.module import is_as_built
from cocolab.graph.to_onnx.forms import has_form
from cocolab.graph.to_onnx.size_checks import conditions_of
from cocolab.graph.to_onnx.writing import USUAL_OPSET, model_of, save
from cocolab.support.torch_private import pytree


def export(graph: Graph, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of an ONNX file, not {type(path).__name__}.")
    save(as_model(graph), Path(path).expanduser())


def as_model(
    graph: Graph, finish: Callable[[Graph], Graph] | None = None, least_opset: int = 0
) -> ModelProto:
    """Build the ONNX model. `finish` may rewrite the graph once all its nodes have a form."""
    simplifier = getattr(graph, "simplifier", Simplifier())
    general = graph.general.bind()
    try:
        conditions = conditions_of(general)
    except Undecided:  # the file could not check it
        general, conditions = _for_the_example(general, graph.input_types), []
    general = general.rebuilt(node for node in general.nodes if node.op != GUARD)
    if is_static(general.input_types) and _should_be_free(graph):
        warnings.warn(
            "The network depends on the size of its batch, as through an int() or an if, so the "
            "ONNX file takes only the example's.",
            CocolabWarning,
            stacklevel=5,
        )
    outputs = general.outputs or _outputs(general)
    is_writable = all(_can_be_written(general, node) for node in general.nodes)
    if not is_writable or (general.opset or USUAL_OPSET) < least_opset:
        newer = _in_opset(general, outputs, least_opset) if is_writable else None
        translated = read_onnx(newer or _through_torch(general, outputs))
        translated = replace(translated, inputs=general.inputs, metadata=general.metadata)
        general = simplifier(translated.bind())
    return model_of(finish(general) if finish else general, outputs, conditions)


def _in_opset(graph: Graph, outputs: Sequence[Input], opset: int) -> ModelProto | None:
    """The model in a later opset, if ONNX's converter knows all its operators."""
    with contextlib.suppress(RuntimeError):
        return version_converter.convert_version(model_of(graph, outputs), opset)
    return None


def _for_the_example(general: Graph, types: list[Any]) -> Graph:
    if not is_static(types):
        raise InputError(
            "The network branches on its batch in a way that an ONNX file cannot check. Fix that "
            "size, as by simplify(..., shapes={'batch': 1})."
        )
    return general.fixed_at(types)


def _should_be_free(graph: Graph) -> bool:
    """Whether a free size is expected. A module's batch is, even if tracing has fixed it."""
    module = getattr(graph, "module", None)
    if module is None or is_as_built(module):
        return not is_static(declared_types(graph.inputs))
    return any(source.shape for source in graph.inputs)


def _can_be_written(graph: Graph, node: Any) -> bool:
    return node.op.startswith("onnx.") or node.op == GETITEM or has_form(graph, node)


def _outputs(graph: Graph) -> list[Input]:
    """Declare the graph's outputs. Results in a dict have its keys for names."""
    taken = {source.name.removeprefix("%"): 0 for source in graph.inputs}
    outputs = []
    for path, leaf in pytree.tree_leaves_with_path(graph.result):
        if isinstance(leaf, Ref):
            keys = [str(step.key) for step in path if isinstance(step, pytree.MappingKey)]
            name = unused_name(".".join(keys) or "output", taken).replace("~", "_")
            kind = graph.types[leaf.name]
            shape = kind and tuple(n if type(n) is int else Free(n.name or "?") for n in kind.shape)
            outputs.append(Input(name, shape, kind.dtype if kind else torch.float32))
    return outputs


class _Flat(nn.Module):
    """Takes and gives plain rows of tensors, as ONNX does."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        flat: Arguments = tuple(Ref(source.name) for source in graph.inputs), {}
        results = tuple(map(Ref, graph.output_names))
        self.network = replace(graph, signature=flat, result=results, traced=None).to_module()

    def forward(self, *tensors: Tensor) -> Any:
        return self.network(*tensors)


def _through_torch(graph: Graph, outputs: Any) -> ModelProto:
    sizes = {name: size for size, name in enumerate(free_names(graph.inputs), 2)}
    example = tuple(random_inputs(graph.inputs, sized(graph.inputs, sizes)).values())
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
