"""Restores the guards on sizes that a trace relied on, and that are not among its nodes.

`torch.export` drops any that has a float, as `int(height * 0.5) > 1` has, and says nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

from cocolab.errors import InputError
from cocolab.graph.calls.torch_calls import GUARD
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Node, Ref

# By the names of sympy's and torch's classes.
_FUNCTIONS = {
    "Equality": "operator.eq",
    "Unequality": "operator.ne",
    "StrictLessThan": "operator.lt",
    "LessThan": "operator.le",
    "StrictGreaterThan": "operator.gt",
    "GreaterThan": "operator.ge",
    "And": "operator.and_",
    "Or": "operator.or_",
    "Add": "operator.add",
    "Mul": "operator.mul",
    "Pow": "operator.pow",
    "FloorDiv": "operator.floordiv",
    "Mod": "operator.mod",
    "PythonMod": "operator.mod",
    "IntTrueDiv": "operator.truediv",
    "FloatTrueDiv": "operator.truediv",
    "Min": "torch.sym_min",
    "Max": "torch.sym_max",
    "ToFloat": "torch.sym_float",
    "TruncToInt": "math.trunc",
    "FloorToInt": "math.floor",
    "CeilToInt": "math.ceil",
    "RoundToInt": "builtins.round",
}
UNSTATED = "The trace holds only under conditions that are not in its graph."


def dropped_guards(program: Any, inputs: Sequence[Input]) -> list[Node]:
    """Nodes that work out each such condition from the inputs' sizes, and assert it."""
    nodes: list[Node] = []

    def call(op: str, **arguments: Any) -> Ref:
        nodes.append(Node.call(f"%condition.{len(nodes)}", op, arguments))
        return Ref(nodes[-1].name)

    def value_of(expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            return call("aten.sym_size.int", **_side_named(str(expression), inputs))
        if (op := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise InputError(UNSTATED)
        first, *others = map(value_of, expression.args)
        if not others:
            return call(op, args=[first])
        return functools.reduce(lambda a, b: call(op, args=[a, b]), others, first)

    for condition in _dropped(program):
        message = f"Runtime assertion failed for expression {condition} on node 'condition'"
        call(GUARD, self=value_of(condition), assert_msg=message)
    return nodes


def _dropped(program: Any) -> list[Any]:
    if all(symbol.is_number for symbol in program.range_constraints):
        return []
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    shapes = next(each for each in examples if hasattr(each, "fake_mode")).fake_mode.shape_env
    checks = [node.args[1] for node in program.graph.nodes if str(node.target) == GUARD]
    conditions = (each.expr for each in shapes.deferred_runtime_asserts.get(None, ()))
    return [each for each in conditions if not any(f" {each} " in check for check in checks)]


def _side_named(symbol: str, inputs: Sequence[Input]) -> dict[str, Any]:
    for source in inputs:
        for axis, side in enumerate(source.shape or ()):
            if isinstance(side, Free) and side.symbol == symbol:
                return {"self": Ref(source.name), "dim": axis}
    raise InputError(UNSTATED)
