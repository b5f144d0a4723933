"""Text that goes with a network from a module to a graph to an ONNX file, and back."""

import json
from collections.abc import Mapping
from typing import TypeVar

from cocolab.graph.graph import Graph

# A plain attribute follows a module through `copy.deepcopy`, and stays out of its `state_dict`.
_ATTRIBUTE = "cocolab_metadata"
METADATA_KEY = "cocolab.card"  # the network's `ModelCard`, as JSON

Network = TypeVar("Network")


def metadata_of(network: object) -> Mapping[str, str]:
    """The entries of a graph, or those that a module was annotated with."""
    return network.metadata if isinstance(network, Graph) else getattr(network, _ATTRIBUTE, {})


def annotate(module: Network, entries: Mapping[str, str]) -> Network:
    """Add entries to a module, in place of any that have the same keys."""
    setattr(module, _ATTRIBUTE, {**metadata_of(module), **entries})
    return module


def named_classes(network: object) -> int:
    """How many classes its card names. Outputs of that width are known to be logits."""
    return len(json.loads(metadata_of(network).get(METADATA_KEY, "{}")).get("class_names", ()))
