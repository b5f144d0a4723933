"""The module that a graph becomes, and the way from it to a graph again."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.graph.graph import Graph
from cocolab.graph.metadata import metadata_of
from cocolab.graph.node import Node
from cocolab.graph.signature import Arguments, as_tensor, match
from cocolab.graph.to_module.batching import repeated, samples_to_run_apart, takes_one_sample
from cocolab.graph.to_module.named_inputs import WithNamedInputs
from cocolab.graph.to_module.program import Program
from cocolab.graph.winograd import MARK, WinogradConv2d
from cocolab.support.torch_private import (
    has_forward_hooks,
    has_global_forward_hooks,
    own_tensors,
    pytree,
)


class GraphModule(nn.Module):
    """Its layers are submodules. `program` calls them, and computes all that lies between."""

    program: Program

    @WithNamedInputs
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs((args, kwargs))
        if not (count := samples_to_run_apart(self.program.batched, inputs)):
            return self.program.run(self, inputs)
        samples = ({name: x[n : n + 1] for name, x in inputs.items()} for n in range(count))
        results = [self.program.run(self, sample) for sample in samples]
        return pytree.tree_map(lambda *parts: torch.cat(parts), *results)

    @property
    def runs_samples_apart(self) -> bool:
        return takes_one_sample(self.program.batched)

    def _inputs(self, arguments: Arguments) -> Mapping[str, Tensor]:
        given = match(self.program.graph.signature, arguments)
        return {name: x if isinstance(x, Tensor) else as_tensor(x) for name, x in given.items()}


def is_as_built(module: nn.Module) -> bool:
    """Whether the module came from a graph, and only the values of its weights have changed.

    A convolution may also have become a Winograd layer.
    """
    if type(module) is not GraphModule or has_global_forward_hooks():
        return False
    now, built = build_of(module), module.program.build
    return now.keys() == built.keys() and all(
        now[path] == built[path] or _is_converted(now[path], built[path]) for path in now
    )


def _is_converted(now: Any, built: Any) -> bool:
    """Whether a part, as `build_of` describes it, is the Winograd form of what was built."""
    (kind, is_hooked, _, tensors), (old_kind, _, _, old_tensors) = now, built
    if (kind, old_kind) != (WinogradConv2d, nn.Conv2d) or is_hooked:
        return False
    shape, dtype = tensors["weight"]
    as_taps = tensors | {"weight": ((*shape[:2], 3, 3), dtype)}
    return {name: kind for name, kind in as_taps.items() if name != MARK} == old_tensors


def graph_of(module: Any, arguments: Arguments | None = None) -> Graph:
    """The graph of a module that `is_as_built`, which shares its weights under their keys.

    Without arguments it takes the shapes that its source did. With them it takes their batch.
    """
    graph = module.program.graph if arguments is None else module.program.batched
    tensors = {key: attrgetter(key)(module) for key in module.program.keys}
    first: dict[int, str] = {}
    tied = {key: first.setdefault(id(tensor), key) for key, tensor in tensors.items()}
    weights = {key: tensors[key].detach() for key in first.values()}
    renamed = {key: other for key, other in tied.items() if key != other}
    graph = replace(graph, metadata=metadata_of(module))
    graph = graph.rebuilt([_as_it_runs(module, node) for node in graph.nodes], weights, renamed)
    count = arguments and samples_to_run_apart(graph, module._inputs(arguments))
    return repeated(graph, count) if count else graph


def _as_it_runs(module: Any, node: Node) -> Node:
    """Return the node, or a Winograd one if that is what its layer has become."""
    path, call = module.program.calls.get(node.name, ("", None))
    if call is None or not isinstance(layer := attrgetter(path)(module), WinogradConv2d):
        return node
    weights = [f"{path}.{role}" for role in ("weight", "bias") if getattr(layer, role) is not None]
    attrs = {"padding": layer.padding}
    return Node(node.name, "winograd2d", (*call.inputs, *weights), attrs, node.layer)


def build_of(module: nn.Module) -> dict[str, Any]:
    """All that decides what a module computes, other than its mode and the values of tensors."""

    def of_part(part: nn.Module) -> Any:
        settings = {*getattr(part, "__constants__", ()), "node"} - {"momentum"}
        return (
            type(part),
            has_forward_hooks(part) or "forward" in vars(part),
            {name: vars(part).get(name) for name in sorted(settings)},
            {name: (t.shape, t.dtype) for name, t in own_tensors(part) if t is not None},
        )

    return {path: of_part(part) for path, part in module.named_modules(remove_duplicate=False)}
