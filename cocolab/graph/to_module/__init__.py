"""The way from a graph back to a torch module, which can be pruned and trained."""

from cocolab.graph.to_module.building import as_module
from cocolab.graph.to_module.module import GraphModule

__all__ = ["GraphModule", "as_module"]
