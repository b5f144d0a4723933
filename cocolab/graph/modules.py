"""Getting a user's module into a state that is safe to trace or change."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from cocolab.errors import InputError


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")


def require_eval(module: nn.Module) -> None:
    """Refuse a network whose answers depend on its being in training mode."""
    require_module(module)
    depends_on_mode = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd, nn.RReLU)
    for name, part in module.named_modules():
        # The user's own classes and torch's recurrent and attention layers may read the flag too.
        unknown = not type(part).__module__.startswith("torch.nn.") or hasattr(part, "dropout")
        if part.training and (unknown or isinstance(part, depends_on_mode)):
            where = f"Layer {name!r}" if name else "The network"
            raise InputError(f"{where} is in training mode. Call model.eval() first.")


def plain_copy(module: nn.Module) -> nn.Module:
    """A deep copy in which masks and parametrisations have become ordinary parameters."""
    # A tensor that autograd computed, such as a masked weight, refuses to be deep-copied.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in itertools.chain(vars(part).values(), part._buffers.values())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        twin = copy.deepcopy(module, computed)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The network cannot be copied: {error}") from error
    for part in list(twin.modules()):
        _apply_masks(part)
        if parametrize.is_parametrized(part):
            _apply_parametrisations(part)
    return twin


def _apply_masks(part: nn.Module) -> None:
    for hook in list(part._forward_pre_hooks.values()):
        if isinstance(hook, prune.BasePruningMethod):
            # Removing a mask writes into the parameter, which another layer may share.
            name = f"{hook._tensor_name}_orig"
            setattr(part, name, nn.Parameter(getattr(part, name).detach().clone()))
            prune.remove(part, hook._tensor_name)


def _apply_parametrisations(part: nn.Module) -> None:
    # torch's own removal edits a class that the copy shares with the original.
    with torch.no_grad():
        values = {
            name: getattr(part, name).clone()
            for name in part.get_submodule("parametrizations")._modules
        }
    part.__class__ = parametrize.type_before_parametrizations(part)
    del part.parametrizations
    for name, value in values.items():
        part.register_parameter(name, nn.Parameter(value))
