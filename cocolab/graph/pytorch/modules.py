"""Getting a user's module into a state that is safe to trace or change."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from cocolab.errors import InputError
from cocolab.graph.hugging_face.models import with_open_caches
from cocolab.support import torch_private
from cocolab.support.copying import true_copy
from cocolab.support.outputs import opened

# Where `load_model` leaves a network's card. A plain attribute follows a module into its copies,
# and stays out of its `state_dict`.
CARD = "cocolab_card"


def require_module(module: object) -> None:
    if isinstance(module, torch.export.ExportedProgram):
        raise InputError("Expected a torch.nn.Module. Give cocolab.simplify(program).to_module().")
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")


def require_eval(module: nn.Module) -> None:
    """Refuse a network whose answers depend on its being in training mode."""
    require_module(module)
    depends_on_mode = (torch_private.NormBase, torch_private.DropoutNd, nn.RReLU)
    for name, part in module.named_modules():
        # The user's own classes and torch's recurrent and attention layers may read the flag too.
        unknown = not type(part).__module__.startswith("torch.nn.") or hasattr(part, "dropout")
        if part.training and (unknown or isinstance(part, depends_on_mode)):
            where = f"Layer {name!r}" if name else "The network"
            raise InputError(f"{where} is in training mode. Call model.eval() first.")


def is_known_trained(module: nn.Module) -> bool:
    """Whether its card, or that of a network inside it, says that it is trained."""
    return any(getattr(getattr(part, CARD, None), "trained", False) for part in module.modules())


def plain_copy(module: nn.Module) -> nn.Module:
    """A deep copy in which masks and parametrisations have become ordinary parameters."""
    twin = true_copy(module)
    for part in list(twin.modules()):
        _apply_hooks(part)
        if parametrize.is_parametrized(part):
            _apply_parametrisations(part)
    return twin


@contextlib.contextmanager
def with_open_outputs(module: nn.Module) -> Iterator[None]:
    """Have the module return dataclasses and caches whose tensors an export can find."""
    hook = module.register_forward_hook(lambda module, arguments, result: opened(result))
    with hook, with_open_caches(module):
        yield


@contextlib.contextmanager
def declaring(module: nn.Module, keywords: Collection[str]) -> Iterator[None]:
    """Have `forward` name these keywords: export frees no size of one in `**kwargs`."""
    forward, signature = module.forward, inspect.signature(module.forward)
    named = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    extra = [name for name in keywords if name not in named and name.isidentifier()]
    if not extra or len(named) == len(signature.parameters):
        yield
        return

    def declared(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
    vars(declared)["__signature__"] = signature.replace(parameters=[*named.values(), *added])
    own = vars(module).get("forward")
    vars(module)["forward"] = declared
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _apply_hooks(part: nn.Module) -> None:
    """Replace the hooks that compute a weight before each call by their results."""
    for hook in torch_private.forward_pre_hooks(part):
        if isinstance(hook, prune.BasePruningMethod):
            # Removing a mask writes into the parameter, which another layer may share.
            name = torch_private.masked_name(hook)
            unmasked = getattr(part, f"{name}_orig")
            setattr(part, f"{name}_orig", nn.Parameter(unmasked.detach().clone()))
            prune.remove(part, name)
        elif isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(part, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(part, hook.name)
            # torch leaves the hook behind that demands the old keys of a checkpoint.
            torch_private.remove_load_hooks(part, hook)


def _apply_parametrisations(part: nn.Module) -> None:
    # torch's own removal edits a class that the copy shares with the original.
    with torch.no_grad():
        values = {
            name: getattr(part, name).clone() for name in torch_private.parametrised_names(part)
        }
    part.__class__ = parametrize.type_before_parametrizations(part)
    del part.parametrizations
    for name, value in values.items():
        part.register_parameter(name, nn.Parameter(value))
