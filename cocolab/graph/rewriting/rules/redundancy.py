"""Work that need not be done as the network runs, or not twice. Dead code goes by itself."""

from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import operators
from cocolab.graph.dag import in_order
from cocolab.graph.folding import LARGEST_SCRATCH, can_fold, is_worth_keeping
from cocolab.graph.node import TensorType, is_static
from cocolab.graph.rewriting.queries import frozen, same_bits
from cocolab.graph.rewriting.rules.registry import ANY, exact
from cocolab.graph.value import Value

_DEEPEST_FOLD = 6
_RECENT = 8  # of the constants that look alike, how many to compare in full


@exact(ANY, lambda x: x * (torch.tensor(2.0) + 1), same_layout=True, knows_better=True)
def fold_constants(value: Value) -> Value | None:
    """What depends on no input is computed now, unless it would take far more room."""
    if isinstance(value.type, list | tuple) or not _is_fixed(value, _DEEPEST_FOLD):
        return None
    # A weight that several layers read through the same node stays one weight.
    key = "folded", value.op, frozen(value.attrs), *value.operands
    if key not in value.dag.memory:
        value.dag.memory[key] = _folded(value)
    return value.dag.memory[key]


def _folded(value: Value) -> Value | None:
    parts = list(in_order([value]))
    sources = [part for part in parts if part.is_constant]
    room = sum(source.type.size for source in sources)
    sizes = [p.type.size for p in parts if isinstance(p.type, TensorType) and p.type.is_static]
    if max(sizes, default=0) > max(room, LARGEST_SCRATCH):
        return None
    if is_static(value.type) and not is_worth_keeping(value.type.size, room):
        return None
    results: dict[Value, Any] = {source: source.tensor for source in sources}
    try:
        for part in (part for part in parts if not part.is_constant):
            results[part] = part.run([results[operand] for operand in part.operands])
    except InputError:  # it fails again when it runs, if it is ever needed
        return None
    result = results[value]
    if not isinstance(result, Tensor) or not is_worth_keeping(result.numel(), room):
        return None
    largest = max(sources, key=lambda source: source.type.size, default=None)
    return Value.constant(result, largest.name if largest else "")


def _is_fixed(value: Value, depth: int) -> bool:
    """It looks past nodes too large to keep, such as the broadcast of a mask."""
    if value.op in ("input", "constant") or not depth:
        return value.is_constant
    fixed = all(_is_fixed(operand, depth - 1) for operand in dict.fromkeys(value.operands))
    return fixed and can_fold(value.as_node())


@exact(ANY, lambda x: x.exp() + x.exp(), same_layout=True, knows_better=True)
def merge_duplicates(value: Value) -> Value | None:
    """Of two nodes that do the same to the same values, one is enough."""
    seen, key = value.dag.memory, _key(value)
    twin = seen.get(key)
    if twin is None or twin is value or not twin.users or _key(twin) != key:
        seen[key] = value
        return None
    return None if operators.is_random(value.as_node()) else twin


def _key(value: Value) -> tuple[Any, ...]:
    operands = [id(_first_like(each) if each.is_constant else each) for each in value.operands]
    if value.op in operators.ELEMENTWISE and operators.ELEMENTWISE[value.op].commutes:
        operands.sort()
    return value.op, frozen(value.attrs), *operands


def _first_like(constant: Value) -> Value:
    """Constants are told apart by a few elements first, and then by every bit."""
    memory = constant.dag.memory
    if constant not in memory:
        tensor = constant.tensor
        few = tensor[tuple(slice(None, None, side // 3 + 1) for side in tensor.shape)]
        alike = memory.setdefault((constant.type, tensor.stride(), repr(few.tolist())), [])
        whole = few.shape == tensor.shape
        twins = (other for other in alike[-_RECENT:] if whole or same_bits(other.tensor, tensor))
        memory[constant] = next(twins, constant)
        alike += [constant] * (memory[constant] is constant)
    return memory[constant]
