"""Keeps a pruned network's zeros through training.

The masks live beside the weights, which stay ordinary parameters: so the network can still be
copied and saved under its own keys, and an LSTM's flattened weights stay valid.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from cocolab.errors import InputError
from cocolab.graph.pytorch.modules import require_module
from cocolab.pruning.layers import Kind, PrunableLayer, find_layers

# By Winograd weight, the hooks that even out its steps. A second set would shorten them twice.
_EVENING = WeakIdKeyDictionary()


def masks(model: nn.Module) -> dict[str, Tensor]:
    """Maps each prunable weight's `state_dict` key to a mask that is True where it is not zero."""
    return {key: layer.weight != 0 for layer in _plain_layers(model) for key in layer.keys}


def hold_zeros(
    model: nn.Module, optimiser: Optimizer, *, averages: nn.Module | Sequence[nn.Module] = ()
) -> ExitStack:
    """Keep the weights that are zero now exactly zero, whatever `optimiser` does.

    It also evens out the steps of a Winograd layer, whose places differ twentyfold in effect.

    Args:
        model: A pruned network.
        optimiser: The one that trains it.
        averages: Copies of the network, such as a moving average, which get the same zeros.

    Returns:
        The hold, which lasts until its `close()` or the end of a `with` block.
    """
    layers = _plain_layers(model)
    weights = [layer.weight for layer in layers]
    require_optimiser(optimiser, model)
    copies = list(averages) if isinstance(averages, list | tuple) else [averages]
    matching = zip(weights, *(_weights_of_copy(copy, weights) for copy in copies), strict=True)
    held = [(zeros, group) for group in matching if (zeros := group[0] == 0).any()]

    def restore(*unused: object) -> None:
        for zeros, group in held:
            for weight in group:
                weight.detach().masked_fill_(zeros.to(weight.device), 0)

    restore()
    hold = ExitStack()
    for layer in layers:
        if layer.kind is Kind.PLACES and layer.weight.requires_grad:
            hold.enter_context(_even_out_steps(layer, optimiser))
    # Stored momentum moves a weight that has no gradient, so masking gradients is not enough.
    hold.callback(optimiser.register_step_post_hook(restore).remove)
    # They are masked too, or clipping and optimisers that mix weights would count the pruned ones.
    for zeros, (weight, *_) in held:
        if weight.requires_grad:
            hold.callback(weight.register_hook(partial(_without, zeros)).remove)
    return hold


def require_optimiser(optimiser: object, model: nn.Module) -> None:
    if not isinstance(optimiser, Optimizer):
        raise InputError(f"Expected a torch.optim.Optimizer, not {type(optimiser).__name__}.")
    trained = {weight for group in optimiser.param_groups for weight in group["params"]}
    if trained.isdisjoint(model.parameters()):
        raise InputError(
            "The optimiser has none of this network's parameters. prune works on a copy, so "
            "make the optimiser from the copy's."
        )


def _even_out_steps(layer: PrunableLayer, optimiser: Optimizer) -> ExitStack:
    """Makes the optimiser act as if it trained each weight times its place's gain.

    Then one rate suits all places. It takes over from any earlier hold on the layer.
    """
    weight, before = layer.weight, list[Tensor]()

    def remember(*unused: object) -> None:
        before[:] = [weight.detach().clone()]

    def shorten(*unused: object) -> None:
        start = before.pop()
        weight.detach().copy_(start + layer.weighted(weight.detach() - start, power=-1))

    if earlier := _EVENING.get(weight):
        earlier.close()
    hooks = _EVENING[weight] = ExitStack()
    hooks.enter_context(weight.register_hook(partial(layer.weighted, power=-1)))
    hooks.enter_context(optimiser.register_step_pre_hook(remember))
    hooks.enter_context(optimiser.register_step_post_hook(shorten))
    return hooks


def _without(zeros: Tensor, gradient: Tensor) -> Tensor:
    return torch.where(zeros.to(gradient.device), 0, gradient)


def _plain_layers(model: nn.Module) -> list[PrunableLayer]:
    require_module(model)
    layers = find_layers(model)
    for layer in layers:
        if not isinstance(layer.weight, nn.Parameter) or nn.parameter.is_lazy(layer.weight):
            raise InputError(
                f"Layer {layer.name!r} has no stored weight to hold zeros in. Make it an ordinary "
                "parameter, as cocolab.prune does."
            )
    return layers


def _weights_of_copy(average: object, weights: Sequence[Tensor]) -> list[Tensor]:
    """The copy's weights, matched by order, as wrappers such as AveragedModel change the keys."""
    if not isinstance(average, nn.Module):
        raise InputError(f"averages must be a network or a list of them, not {average!r:.60}.")
    matching = [layer.weight for layer in _plain_layers(average)]
    if [own.shape for own in matching] != [weight.shape for weight in weights]:
        raise InputError("averages must be copies of the network, but one has other layers.")
    return matching
