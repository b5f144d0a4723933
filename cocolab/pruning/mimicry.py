"""The last stage of calibration: all fitted layers learn together to mimic the dense network.

Few samples suffice, because the target is the whole last feature map and not only the answer.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cocolab.graph import Graph, TensorType
from cocolab.progress import track
from cocolab.pruning.influence import forward
from cocolab.pruning.stream import arranged

RATE = 0.002  # Adam's, in units in which a step of 1 moves a filter's output by its own spread
WARM_UP = 0.1  # of the steps


def mimic(
    model: nn.Module,
    graph: Graph,
    inputs: Sequence[Tensor],
    units: Mapping[str, Tensor],
    epochs: int,
) -> None:
    """Improve the model's weights that have `units`, in place. A unit of zero holds one still.

    `graph` is the dense network.
    """
    state = model.state_dict(keep_vars=True)
    pruned = {
        k: state.get(k, dense).detach().to(dense.dtype) for k, dense in graph.constants.items()
    }
    inputs = [arranged(graph, batch) for batch in inputs]
    targets = _targets(graph)
    moves = {key: torch.zeros_like(pruned[key], requires_grad=True) for key in units}
    optimiser = torch.optim.Adam(moves.values(), RATE, betas=(0.9, 0.99), eps=1e-12, fused=True)
    generator, steps = torch.Generator().manual_seed(0), epochs * len(inputs)
    order = torch.cat([torch.randperm(len(inputs), generator=generator) for _ in range(epochs)])
    wanted: dict[int, list[Tensor]] = {}

    def moved() -> dict[str, Tensor]:
        return {key: pruned[key].addcmul(move, units[key]) for key, move in moves.items()}

    for step, number in enumerate(track(order.tolist(), "Mimicking")):
        if number not in wanted:
            dense = forward(graph, graph.constants, inputs[number])
            wanted[number] = [dense[name] for name in targets]
        with torch.enable_grad():
            values = forward(graph, pruned | moved(), inputs[number])
            pairs = zip(targets, wanted[number], strict=True)
            losses = [_relative_error(values[name], target) for name, target in pairs]
            optimiser.zero_grad()
            torch.autograd.backward([loss for loss in losses if loss.requires_grad])
        share = min((step + 1) / math.ceil(WARM_UP * steps), (1 - step / steps) / (1 - WARM_UP))
        optimiser.param_groups[0]["lr"] = RATE * share
        optimiser.step()
    for key, weight in moved().items():
        state[key].copy_(weight)


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found - wanted).square().mean() / (wanted.var(correction=0) + 1e-12)


def _targets(graph: Graph) -> list[str]:
    """The answers, and the last value that is still a picture."""
    floats = {
        node.name: kind
        for node in graph.nodes
        if isinstance(kind := graph.types[node.name], TensorType) and kind.dtype == torch.float32
    }
    pictures = [name for name, kind in floats.items() if math.prod(kind.shape[2:]) > 1]
    return [name for name in dict.fromkeys([*graph.output_names, *pictures[-1:]]) if name in floats]
