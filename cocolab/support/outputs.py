"""Lets torch's tree functions see into the dataclasses and namespaces that a network returns.

Each is swapped for an instance of a subclass, because telling torch how to open the class itself
would change it for all other code too.
"""

import dataclasses
import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from cocolab.support.torch_private import pytree


def opened(output: Any) -> Any:
    """A network's output, with every structure in it open to `pytree`."""
    if not any(map(is_structure, pytree.tree_leaves(output))):
        return output

    def open_one(structure: Any) -> Any:
        fields = opened(fields_of(structure))
        kind: type = type(structure)
        return _filled(_open_subclass(kind), fields.items())

    return pytree.tree_map_only(is_structure, open_one, output)


def leaves_of_output(output: Any) -> list[Any]:
    return pytree.tree_leaves(opened(output))


def is_structure(value: object) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or isinstance(value, SimpleNamespace)


def fields_of(structure: Any) -> dict[str, Any]:
    """Its fields in order, and then whatever else was set on it."""
    declared = dataclasses.fields(structure) if dataclasses.is_dataclass(structure) else ()
    names = [*(field.name for field in declared), *getattr(structure, "__dict__", ())]
    return {name: getattr(structure, name) for name in names if hasattr(structure, name)}


def structure_of(name: str, fields: dict[str, Any]) -> Any:
    """Make a dataclass of this name and these fields, where the original is not at hand."""
    return _restored(name, tuple(fields), tuple(fields.values()))


def _restored(kind: type | str, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    kind = _dataclass(kind, names) if isinstance(kind, str) else kind
    return _filled(_open_subclass(kind), zip(names, values, strict=True))


@functools.cache
def _dataclass(name: str, fields: tuple[str, ...]) -> type:
    if not name.isidentifier() or any(field.startswith("__") for field in fields):
        raise ValueError(f"no dataclass can be called {name!r:.40} and have {fields!r:.80}")
    return dataclasses.make_dataclass(name, fields, namespace={"__made_by_name__": True})


def _filled(subclass: Any, fields: Iterable[tuple[str, Any]]) -> Any:
    """Make an open instance without `__post_init__`, which has done its work already."""
    base: Any = SimpleNamespace if issubclass(subclass, SimpleNamespace) else object
    structure = base.__new__(subclass)
    for name, value in fields:
        object.__setattr__(structure, name, value)  # it may be frozen
    return structure


@functools.cache
def _open_subclass(kind: type) -> type:
    def reduce(structure: Any) -> Any:
        fields, known_as = fields_of(structure), kind.__name__
        source = known_as if hasattr(kind, "__made_by_name__") else kind
        return _restored, (source, tuple(fields), tuple(fields.values()))

    def with_keys(structure: Any) -> Any:
        fields = fields_of(structure)
        return [(pytree.MappingKey(name), value) for name, value in fields.items()], list(fields)

    own = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce__": reduce}
    subclass = type(kind.__name__, (kind,), own)
    pytree.register_pytree_node(
        subclass,
        lambda structure: (list(fields_of(structure).values()), list(fields_of(structure))),
        lambda values, names: _filled(subclass, zip(names, values, strict=True)),
        flatten_with_keys_fn=with_keys,
    )
    return subclass
