"""Whether a rewrite may move the last bit of a later result, by moving a tensor in memory.

torch picks its routine for a sum or a product by the strides of the operands. So `x[:, ::2] * 1`
and `x[:, ::2]` hold the same bits, and yet their sums need not.
"""

import contextlib
from typing import Any

import torch

from cocolab.graph import operators, sizes
from cocolab.graph.binding import with_sizes
from cocolab.graph.calls.torch_calls import overload
from cocolab.graph.dag import in_order
from cocolab.graph.node import TensorType, leaves_of
from cocolab.graph.rewriting.queries import is_elementwise, is_single, is_steady, rounds
from cocolab.graph.value import Value
from cocolab.support.torch_private import schema_of

Strides = tuple[int, ...] | None  # None where they are not known
_VIEWS = ("reshape", "transpose", "slice", "expand")
_VIEWS_IN_ONNX = [f"onnx.{op}" for op in ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Expand")]
_ONLY_COPY_OR_MEASURE = ("end", "concat", "pad", "onnx.Shape", "onnx.Size", "aten.sym_size.int")
_NEARBY, _FARTHEST = 3, 64
_STAND_IN = 24  # for every free size


class Layouts:
    def __init__(self) -> None:
        self._strides: dict[Value, Strides] = {}

    def keeps_bits(self, old: Value, new: Value) -> bool:
        """Whether all that follows gives the same bits from `new`, which has those of `old`."""
        if not isinstance(old.type, TensorType) or not rounds(old):
            return True
        copies = old.attrs.get("contiguous") and not new.attrs.get("contiguous")
        if not copies and _surely_lie_alike(old, new):
            return True
        before, after = self.strides(old), self.strides(new)
        if before is None or after is None or copies:
            return not _reaches_a_sensitive_node(old, through_arithmetic=True)
        reordered = not _in_same_order(before, after)
        return before == after or not _reaches_a_sensitive_node(old, through_arithmetic=reordered)

    def strides(self, value: Value) -> Strides:
        """Work out a value's strides, for contiguous inputs. An axis of one has the stride 0."""
        for each in in_order([value], lambda each: each not in self._strides):
            self._strides[each] = None
            with contextlib.suppress(sizes.Undecided, *operators.RUN_ERRORS):
                self._strides[each] = self._work_out(each)
        return self._strides[value]

    def _work_out(self, value: Value) -> Strides:
        given = [self._strides[operand] for operand in value.operands]
        if value.is_constant:
            return _normal(value.shape, value.tensor.stride())
        shape = _concrete(value.shape)
        if value.op in ("input", "matmul", "linear") or value.attrs.get("contiguous"):
            return _dense(shape, range(len(shape)))
        if value.op == "operator.getitem" or None in given:
            return None
        if value.op in _VIEWS:
            source = _concrete(value.operands[0].shape)
            blank = torch.empty_strided(source, given[0] or (), device="meta")
            view = operators.OPERATORS[value.op].run(_with_stand_ins(value), blank)
            return _normal(shape, view.stride())
        order = list(range(len(shape)))
        padded = [(0,) * (len(shape) - len(strides)) + strides for strides in given if strides]
        if is_elementwise(value):
            whole = (s for s in padded if all(map(lambda a, n: a or n == 1, s, shape)))
            order = _axis_order(next(whole, _dense(shape, order)))
            dense = _dense(shape, order)
            return dense if all(_in_same_order(strides, dense) for strides in padded) else None
        plain = all(
            strides == _dense(_concrete(operand.shape), range(operand.rank))
            for operand, strides in zip(value.operands, given, strict=True)
        )
        # Some of torch's own operators are views.
        return _dense(shape, order) if plain and not _may_be_a_view(value) else None


def _surely_lie_alike(old: Value, new: Value) -> bool:
    """Whether two values lie alike in memory, though their strides are not known.

    A function of one tensor lies as that does, once its gaps are closed.
    """
    if old.op in _VIEWS and old.operands[0] is new:
        return True
    related = not set(_lying_alike(old)).isdisjoint(_lying_alike(new))
    return related and not (_may_be_a_view(old) or _may_be_a_view(new))


def _lying_alike(value: Value) -> list[Value]:
    chain = [value]
    while len(chain) <= _NEARBY and is_elementwise(chain[-1]):
        wide = {operand for operand in chain[-1].operands if not is_single(operand)}
        if len(wide) != 1:
            break
        chain += wide
    return chain


def _may_be_a_view(value: Value) -> bool:
    if not value.op.startswith("aten."):
        return value.op in (*_VIEWS, *_VIEWS_IN_ONNX, "operator.getitem", "constant")
    returns = schema_of(overload(value.op)).returns
    return any(result.alias_info is not None for result in returns)


def _reaches_a_sensitive_node(start: Value, *, through_arithmetic: bool) -> bool:
    """Whether the change of layout reaches a node whose bits depend on it.

    Arithmetic hands on the order of the axes, but closes gaps and fills in broadcasts.
    """
    affected = [start]
    for value in affected:
        for user in value.users:
            if user.op in (*_VIEWS, *_VIEWS_IN_ONNX) or (is_steady(user) and through_arithmetic):
                if not user.attrs.get("contiguous") and user not in affected:
                    affected.append(user)
            elif not (is_steady(user) or user.op in _ONLY_COPY_OR_MEASURE):
                return True
            if len(affected) > _FARTHEST:
                return True
    return False


def _concrete(tree: Any) -> Any:
    atoms = (atom for size in leaves_of(tree, sizes.Size) for atom in size.leaves())
    tree = with_sizes(tree, {atom.parts[0]: _STAND_IN for atom in atoms})
    if leaves_of(tree, sizes.Size):
        raise sizes.Undecided("it depends on the data")
    return tree


def _with_stand_ins(value: Value) -> Any:
    return Value(value.op, (), _concrete(dict(value.attrs)), None).as_node()


def _normal(shape: Any, strides: Any) -> tuple[int, ...]:
    return tuple(0 if side == 1 else stride for side, stride in zip(shape, strides, strict=True))


def _dense(shape: Any, order: Any) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return _normal(shape, strides)


def _axis_order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _in_same_order(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    shared = [pair for pair in zip(a, b, strict=True) if all(pair)]
    return sorted(shared) == sorted(shared, key=lambda pair: pair[1])
