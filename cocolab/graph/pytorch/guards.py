"""Restores the guards on sizes that a trace relied on, and that are not among its nodes.

`torch.export` drops any that has a float, as `int(height * 0.5) > 1` has, and says nothing.
Unless it is asked otherwise, it keeps the others beside the graph, as Python source.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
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
# By the names of `ast`'s classes, and of the functions that the source calls.
_IN_SOURCE = {
    **{name: f"operator.{name.lower()}" for name in ("Add", "Sub", "FloorDiv", "Mod", "Pow")},
    **{name: f"operator.{name.lower()}" for name in ("Eq", "Lt", "Gt")},
    **{name: name for name in ("math.floor", "math.ceil", "math.trunc")},
    **{name: name for name in ("torch.sym_float", "torch.sym_min", "torch.sym_max")},
    "Mult": "operator.mul",
    "Div": "operator.truediv",
    "USub": "operator.neg",
    "NotEq": "operator.ne",
    "LtE": "operator.le",
    "GtE": "operator.ge",
    "And": "operator.and_",
    "Or": "operator.or_",
    "Not": "torch.sym_not",
    "min": "torch.sym_min",
    "max": "torch.sym_max",
    "round": "builtins.round",
}
UNSTATED = "The trace holds only under conditions that are not in its graph."


class _Conditions:
    """Collects nodes that work out conditions from the inputs' sizes, and assert them."""

    def __init__(self, stem: str) -> None:
        self._stem, self.nodes = stem, list[Node]()

    def call(self, op: str, /, **arguments: Any) -> Ref:
        self.nodes.append(Node.call(f"%{self._stem}.{len(self.nodes)}", op, arguments))
        return Ref(self.nodes[-1].name)

    def apply(self, op: str | None, first: Any, *others: Any) -> Ref:
        if op is None:
            raise InputError(UNSTATED)
        if not others:
            return self.call(op, args=[first])
        return functools.reduce(lambda a, b: self.call(op, args=[a, b]), others, first)

    def require(self, truth: Any, condition: object) -> None:
        message = f"Runtime assertion failed for expression {condition} on node 'condition'"
        self.call(GUARD, self=truth, assert_msg=message)


def dropped_guards(program: Any, inputs: Sequence[Input]) -> list[Node]:
    """Nodes for the conditions that have a float."""
    conditions = _Conditions("condition")

    def value_of(expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            return conditions.call("aten.sym_size.int", **_side_named(str(expression), inputs))
        if (op := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise InputError(UNSTATED)
        return conditions.apply(op, *map(value_of, expression.args))

    for condition in _dropped(program):
        conditions.require(value_of(condition), condition)
    return conditions.nodes


def written_guards(sources: Sequence[str], inputs: Mapping[str, Ref]) -> list[Node]:
    """Nodes for conditions such as `L['x'].size()[2] % 2 == 0`, which are read and never run."""
    conditions = _Conditions("guard")

    def value_of(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(number):
                return number
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(axis)):
                if (source := inputs.get(ast.unparse(tensor))) is not None:
                    return conditions.call("aten.sym_size.int", self=source, dim=axis)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return applied(type(op).__name__, left, right)
            case ast.UnaryOp(op, operand):
                return applied(type(op).__name__, operand)
            case ast.BoolOp(op, operands):
                return applied(type(op).__name__, *operands)
            case ast.Call(function, [_, *_] as operands):
                return applied(ast.unparse(function), *operands)
        raise InputError(UNSTATED)

    def applied(name: str, *operands: ast.expr) -> Ref:
        return conditions.apply(_IN_SOURCE.get(name), *map(value_of, operands))

    for source in sources:
        try:
            conditions.require(value_of(ast.parse(source, mode="eval").body), source)
        except InputError:
            raise InputError(
                f"The program holds only where {source}, which cocolab cannot check. "
                "Give the module itself, or export it with fewer dynamic dimensions."
            ) from None
    return conditions.nodes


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
