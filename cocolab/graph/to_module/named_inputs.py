"""Shows a graph's inputs as the parameters of `forward`, where torch.export looks for them."""

import functools
import inspect
import keyword
from collections.abc import Callable
from types import MethodType
from typing import Any

from cocolab.graph.node import Ref
from cocolab.graph.signature import Arguments


class WithNamedInputs:
    """Decorates a method that takes `*args` and `**kwargs`. Each module has its own signature."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self._method

        @functools.wraps(self._method)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self._method(*args, **kwargs)

        method.__signature__ = module.program.signature  # type: ignore[attr-defined]
        return MethodType(method, module)


def signature_of(arguments: Arguments) -> inspect.Signature:
    """Make the signature of `forward`. Inputs are numbered if Python cannot spell a name."""
    places, keywords = arguments
    names = [place.name.lstrip("%") if isinstance(place, Ref) else "" for place in places]
    if not _can_be_parameters([*names, *keywords]):
        names = [f"input_{number}" for number in range(len(places))]
    parameter = inspect.Parameter
    parameters = [parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    if _can_be_parameters([*names, *keywords]):
        parameters += [parameter(name, parameter.KEYWORD_ONLY) for name in keywords]
    else:
        parameters.append(parameter("keywords", parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def _can_be_parameters(names: list[str]) -> bool:
    distinct = len({"self", *names}) == len(names) + 1
    return distinct and all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
