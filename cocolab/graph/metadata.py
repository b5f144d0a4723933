"""Text that goes with a network from a module to a graph to an ONNX file, and back."""

from collections.abc import Mapping
from typing import TypeVar

from cocolab.graph.graph import Graph

# A plain attribute follows a module through `copy.deepcopy`, and stays out of its `state_dict`.
_ATTRIBUTE = "cocolab_metadata"

Network = TypeVar("Network")


def metadata_of(network: object) -> Mapping[str, str]:
    """The entries of a graph, or those that a module was annotated with."""
    return network.metadata if isinstance(network, Graph) else getattr(network, _ATTRIBUTE, {})


def annotate(module: Network, entries: Mapping[str, str]) -> Network:
    """Add entries to a module, in place of any that have the same keys."""
    setattr(module, _ATTRIBUTE, {**metadata_of(module), **entries})
    return module
