"""The graph IR: its operators, its importers and exporters, and the rules that rewrite it."""

import os

from cocolab.graph.graph import EXPORTERS, Graph
from cocolab.graph.inputs import Input
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.operators import node_flops, run_node
from cocolab.graph.pytorch.tracing import capture
from cocolab.graph.to_module import as_module

__all__ = ["Graph", "Input", "Node", "Ref", "TensorType", "capture", "node_flops", "run_node"]


def _write_onnx(graph: Graph, path: str | os.PathLike[str]) -> None:
    from cocolab.graph.to_onnx.export import export  # `onnx` is slow to import

    export(graph, path)


EXPORTERS.update(module=as_module, onnx=_write_onnx)
