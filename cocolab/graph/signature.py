"""How a network is called: its tensors, found inside positional and keyword arguments."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph.hugging_face.models import refuse_caches
from cocolab.graph.node import Ref
from cocolab.support.torch_private import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_of(example: Any) -> Arguments:
    """An example as positional and keyword arguments, with its arrays turned into tensors."""
    if isinstance(example, Tensor | np.ndarray):
        example = (example,)
    if not isinstance(example, tuple | list | Mapping):
        raise InputError(
            "The example must be a tensor or array, a tuple of them, or a dict by input name, "
            f"not {type(example).__name__}."
        )
    arguments = ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})
    arguments = pytree.tree_map_only((Tensor, np.ndarray), as_tensor, arguments)
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(arguments)):
        raise InputError("The example holds no tensor or array.")
    return arguments


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, np.ndarray):
        try:
            # torch takes no negative strides, foreign byte order or read-only memory.
            return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
        except TypeError:
            raise InputError(f"An array of {value.dtype} cannot be an input.") from None
    if not value.is_cpu or value.layout != torch.strided:
        raise InputError(
            f"Inputs must be ordinary CPU tensors, not {value.layout}, {value.device}."
        )
    return value.detach() if value.requires_grad else value


def as_array(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError:
        raise InputError(
            f"An array cannot hold a result of {tensor.dtype}. Pass tensors."
        ) from None


def match(signature: Arguments, arguments: Arguments) -> dict[str, Any]:
    """The tensors or arrays of a call, by name. Plain inputs may be given by name too."""
    (places, keywords), (args, kwargs) = signature, arguments
    try:
        if kwargs and places and all(isinstance(place, Ref) for place in places[len(args) :]):
            names = [place.name.removeprefix("%") for place in places[len(args) :]]
            if {*names, *keywords} != set(kwargs):
                raise InputError(f"Expected the inputs {[*names, *keywords]}, not {list(kwargs)}.")
            args = (*args, *(kwargs[name] for name in names))
            kwargs = {name: kwargs[name] for name in keywords}
        return _match(signature, (args, kwargs))
    except InputError:
        refuse_caches(arguments)  # if that is the cause, it is better said
        raise


def _match(template: Any, given: Any) -> dict[str, Any]:
    """The tensors or arrays that stand in `given` where `template` has a `Ref`, by name."""
    if isinstance(template, Ref):
        if not isinstance(given, Tensor | np.ndarray):
            raise InputError(
                f"Input {template.name.lstrip('%')!r} must be a tensor or an array, "
                f"not {type(given).__name__}."
            )
        return {template.name: given}
    if isinstance(template, Mapping):
        if not isinstance(given, Mapping) or set(given) != set(template):
            found: Any = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise InputError(f"Expected the keywords {list(template)}, as in the example: {found}.")
        pairs: Any = ((template[key], given[key]) for key in template)
    elif isinstance(template, tuple | list):
        if not isinstance(given, tuple | list) or len(given) != len(template):
            found = len(given) if isinstance(given, tuple | list) else type(given).__name__
            raise InputError(f"Expected {len(template)} input(s), as in the example, not {found}.")
        pairs = zip(template, given, strict=True)
    elif type(given) is type(template) and given == template:
        return {}
    else:
        raise InputError(f"An argument was {template!r} in the example, and cannot change.")
    return dict(itertools.chain.from_iterable(_match(*pair).items() for pair in pairs))
