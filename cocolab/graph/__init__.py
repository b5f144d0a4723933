"""The graph IR: its operators, its capture from torch, and the passes that rewrite it."""

from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Input
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.operators import node_flops, run_node
from cocolab.graph.pytorch.tracing import capture

__all__ = ["Graph", "Input", "Node", "Ref", "TensorType", "capture", "node_flops", "run_node"]
