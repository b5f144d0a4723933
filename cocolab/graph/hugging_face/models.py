"""Recognises and rebuilds the outputs, caches and arguments of `transformers`' models.

That package is optional and slow to import. It is imported here only to open a file that needs it.
"""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.support.torch_private import pytree

CACHE_AS_INPUT = (
    "A cache (past_key_values) cannot be an input. Give the whole sequence, or to continue a text, "
    "call `generate` on the compiled network."
)


class Origin(NamedTuple):
    """The class of a model's output."""

    module: str
    name: str
    fields: tuple[str, ...]


class PlainOutput(dict[str, Any]):
    """Stands for an output whose class is not at hand, and is read in the same ways."""

    def __init__(self, origin: Origin, items: Iterable[tuple[str, Any]]) -> None:
        super().__init__(items)
        self.origin = origin

    def __getattr__(self, name: str) -> Any:
        if name == "origin" or name not in (*self, *self.origin.fields):
            raise AttributeError(f"The output has no {name!r}, only {list(self)}.")
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


pytree.register_pytree_node(
    PlainOutput,
    lambda output: (list(output.values()), (output.origin, list(output))),
    lambda values, context: PlainOutput(context[0], zip(context[1], values, strict=True)),
    flatten_with_keys_fn=lambda output: (
        [(pytree.MappingKey(key), value) for key, value in output.items()],
        (output.origin, list(output)),
    ),
)


def _is_a(value: object, module: str, name: str) -> bool:
    """Whether the value is of a class of `transformers`, without importing that."""
    return isinstance(value, getattr(sys.modules.get(f"transformers.{module}"), name, ()))


def is_cache(value: object) -> bool:
    return _is_a(value, "cache_utils", "Cache")


def is_causal_model(module: Any) -> bool:
    is_model = _is_a(module, "modeling_utils", "PreTrainedModel")
    return is_model and module.can_generate() and not module.config.is_encoder_decoder


def origin_of(value: Any) -> Origin | None:
    """Name the class of a model's output, or return None if the value is no such output."""
    if not _is_a(value, "utils.generic", "ModelOutput"):
        return value.origin if isinstance(value, PlainOutput) else None
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return Origin(type(value).__module__, type(value).__name__, tuple(f.name for f in fields))


def output_of(origin: Origin, items: Mapping[str, Any]) -> Any:
    """Rebuild a model's output.

    Of its own class if that is a common one or already imported. `origin` imports nothing.
    """
    with contextlib.suppress(ImportError):
        from transformers.modeling_outputs import ModelOutput

        for kind in _descendants(ModelOutput):
            if (kind.__module__, kind.__name__) == origin[:2]:
                with contextlib.suppress(TypeError):  # another version has other fields
                    return kind(**items)
    return PlainOutput(origin, items.items())


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def cache_of(parts: list[Any]) -> Any:
    """Build a cache from what `parts_of` gave. Without `transformers`, return the parts."""
    try:
        from cocolab.graph.hugging_face.key_value_caches import from_parts
    except ImportError:
        return parts
    return from_parts(parts)


@contextlib.contextmanager
def with_open_caches(module: nn.Module) -> Iterator[None]:
    """Have the module return caches whose tensors an export can find."""

    def opened(cache: Any) -> Any:
        from cocolab.graph.hugging_face.key_value_caches import from_parts, parts_of

        return from_parts(parts_of(cache))

    def hook(module: nn.Module, arguments: Any, result: Any) -> Any:
        has_cache = any(map(is_cache, pytree.tree_leaves(result)))
        return pytree.tree_map_only(is_cache, opened, result) if has_cache else result

    with module.register_forward_hook(hook):
        yield


def leading_by_position(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same call with `input_ids` and such by position, so later calls may do either."""
    if not _is_a(module, "modeling_utils", "PreTrainedModel"):
        return args, kwargs
    rest = dict(kwargs)
    for name, parameter in list(inspect.signature(module.forward).parameters.items())[len(args) :]:
        if parameter.kind != parameter.POSITIONAL_OR_KEYWORD or not name.islower():
            break
        if not isinstance(rest.get(name), Tensor):
            break
        args = (*args, rest.pop(name))
    return args, rest


def refuse_caches(arguments: Any) -> None:
    if any(map(is_cache, pytree.tree_leaves(arguments, is_leaf=is_cache))):
        raise InputError(CACHE_AS_INPUT)
