"""A deep copy of a module that also reaches the layers that its functions hold.

`copy.deepcopy` shares functions, so after it `lambda x: self.conv(x)` still calls the original's
layer. Here a function is copied if its closure or its defaults lead to a module, a parameter or
another of the network's tensors. Whatever else it holds, such as the list that a hook fills,
stays shared.
"""

import contextlib
import copy
import gc
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cocolab.errors import InputError

CONTAINERS = (nn.Module, FunctionType, MethodType, CellType, partial, dict, list, tuple, set, deque)
CONSTANTS = (type, ModuleType, str, bytes, int, float, type(None))
FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__")

ById = dict[int, Any]  # as the memo of `copy.deepcopy` is


def true_copy(module: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A copy that runs its own layers. The `shared` tensors are not copied."""
    values, children = _contents(module)
    copied = _to_copy(module, values, children) - set(map(id, shared))
    copies = {key: value for key, value in values.items() if key not in copied}
    waiting = [value for key, value in values.items() if key in copied]

    # Cells are filled last, since a closure may hold the network that holds the closure.
    cells = [value for value in waiting if isinstance(value, CellType)]
    functions = [value for value in waiting if isinstance(value, FunctionType)]
    copies |= {id(cell): CellType() for cell in cells}
    copies |= {id(function): _with_cells(function, copies) for function in functions}
    try:
        _copy_views([value for value in waiting if isinstance(value, Tensor)], copies)
        with _WithoutHistory():
            twin = copy.deepcopy(module, copies)
            for cell in cells:
                copies[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, copies)
            for function, name in itertools.product(functions, FUNCTION_STATE):
                setattr(copies[id(function)], name, copy.deepcopy(getattr(function, name), copies))
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The network cannot be copied: {error}") from error
    return twin


def with_the_same_tensors(module: nn.Module) -> nn.Module:
    """A copy that shares its tensors, and keeps to itself whatever a call leaves behind."""
    values, _ = _contents(module)
    return true_copy(module, shared=[x for x in values.values() if isinstance(x, Tensor)])


class _WithoutHistory(TorchFunctionMode):
    """Copies the values of a computed tensor, which torch refuses, wherever a network keeps it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), *args[1:])
        return func(*args, **(kwargs or {}))


def storage_of(tensor: Tensor) -> int | None:
    """An address that a tensor shares with its views, if it has values."""
    with contextlib.suppress(RuntimeError, ValueError):  # it is sparse, or lazy
        return tensor.untyped_storage().data_ptr() or None
    return None


def _contents(module: nn.Module) -> tuple[ById, dict[int, list[int]]]:
    """All that the module holds, and what each of those holds.

    The search passes through containers, functions and one object of any other class. Through
    more, a logger or a progress bar would lead it to everything in the process.
    """
    values: ById = {id(module): module}
    children = defaultdict(list)
    queue: deque[tuple[Any, bool]] = deque([(module, False)])
    while queue:
        value, in_object = queue.popleft()
        is_object = not isinstance(value, CONTAINERS)
        if isinstance(value, Tensor) or (is_object and in_object):
            continue
        in_object = is_object or (in_object and not isinstance(value, nn.Module))
        for child in _held_by(value):
            if not isinstance(child, CONSTANTS):
                children[id(value)].append(id(child))
                if id(child) not in values:
                    values[id(child)] = child
                    queue.append((child, in_object))
    return values, children


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):  # but for its globals
        return [*(value.__closure__ or ()), *(getattr(value, name) for name in FUNCTION_STATE)]
    return gc.get_referents(value)


def _to_copy(module: nn.Module, values: ById, children: Mapping[int, list[int]]) -> set[int]:
    """What the network holds other than through functions, and all that leads to its parts."""
    functions = {key for key, value in values.items() if isinstance(value, FunctionType)}
    plainly = {key: held for key, held in children.items() if key not in functions}
    own = _reachable([id(module)], plainly) - functions
    storages = {storage_of(values[key]) for key in own if isinstance(values[key], Tensor)} - {None}
    parts = [
        key
        for key, value in values.items()
        if isinstance(value, nn.Module | nn.Parameter)
        or (isinstance(value, Tensor) and storage_of(value) in storages)
        or (isinstance(value, dict | list) and key in own)
    ]
    parents = defaultdict(list)
    for parent, held in children.items():
        for child in held:
            parents[child].append(parent)
    modules = [key for key in parts if isinstance(values[key], nn.Module)]
    return (_reachable(modules, plainly) - functions) | _reachable(parts, parents)


def _reachable(starts: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found, newest = set[int](), set(starts)
    while newest:
        found |= newest
        newest = {end for start in newest for end in edges.get(start, ())} - found
    return found


def _with_cells(function: FunctionType, copies: ById) -> FunctionType:
    cells = tuple(copies[id(cell)] for cell in function.__closure__ or ())
    return FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)


def _copy_views(tensors: Sequence[Tensor], copies: ById) -> None:
    """Copy the parameters that have views, which torch would part from them."""
    viewed = {storage_of(each) for each in tensors if not isinstance(each, nn.Parameter)} - {None}
    for tensor in tensors:
        if type(tensor) is nn.Parameter and storage_of(tensor) in viewed:
            values = copy.deepcopy(tensor.detach(), copies)
            copies[id(tensor)] = nn.Parameter(values, tensor.requires_grad)
