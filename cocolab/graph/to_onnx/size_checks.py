"""Has an ONNX file refuse the sizes for which its trace does not hold.

ONNX has no assertion, but an index out of range is an error. So each input is taken from a list of
one, at the position that counts the conditions which fail.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cocolab.graph import sizes
from cocolab.graph.calls import torch_calls
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import AGAIN, Free, Input, declared_types, free_sides
from cocolab.graph.node import Ref
from cocolab.graph.printing import expression
from cocolab.graph.sizes import Dim, Undecided
from cocolab.graph.to_onnx.size_nodes import SizeNodes
from cocolab.graph.to_onnx.writer import Writer


@dataclass(frozen=True)
class Condition:
    text: str
    truth: Dim  # a formula that is 1 where it holds, and 0 elsewhere


def _at_least(a: Dim, b: Dim) -> Dim:
    return sizes.larger(sizes.smaller(a - b + 1, 1), 0)


def _equal(a: Dim, b: Dim) -> Dim:
    return _at_least(a, b) * _at_least(b, a)


# The formula for each function that a guard may use.
_FORMULAS: dict[str, Callable[..., Dim]] = {
    "operator.ge": _at_least,
    "operator.le": lambda a, b: _at_least(b, a),
    "operator.gt": lambda a, b: 1 - _at_least(b, a),
    "operator.lt": lambda a, b: 1 - _at_least(a, b),
    "operator.eq": _equal,
    "operator.ne": lambda a, b: 1 - _equal(a, b),
    "operator.and_": sizes.smaller,
    "operator.or_": sizes.larger,
    "torch.sym_not": lambda a: 1 - a,
    "torch.sym_max": sizes.larger,
    "torch.sym_min": sizes.smaller,
    "operator.add": operator.add,
    "operator.sub": operator.sub,
    "operator.mul": operator.mul,
    "operator.floordiv": operator.floordiv,
    "operator.mod": operator.mod,
}


def conditions_of(graph: Graph) -> list[Condition]:
    """What a bound graph's guards ask of its inputs' sizes. One on the data chose no branch.

    It raises `Undecided` for a condition that is no formula in whole numbers.
    """
    nodes = {node.name: node for node in graph.nodes}

    def reads_data(name: str) -> bool:
        node = nodes.get(name)
        is_arithmetic = node is not None and node.op in torch_calls.PYTHON_FUNCTIONS
        return node is None or not is_arithmetic or any(map(reads_data, node.inputs))

    def formula(argument: Any) -> Dim:
        if not isinstance(argument, Ref):
            return argument
        if (node := nodes[argument.name]).op not in _FORMULAS:
            raise Undecided(f"{node.op} has no formula")
        return _FORMULAS[node.op](*map(formula, node.attrs["args"]))

    asked = [nodes[guard].attrs["self"] for guard in graph.guard_names]
    return [Condition(expression(x, nodes), formula(x)) for x in asked if not reads_data(x.name)]


def checked_inputs(
    writer: Writer, inputs: Sequence[Input], conditions: Sequence[Condition]
) -> dict[str, str]:
    """Write the check, if one is needed, and give the name under which to read each input."""
    names = {source.name: source.name.removeprefix("%") for source in inputs}
    apart, declared = _with_own_symbols(inputs)
    open_ones = list(dict.fromkeys([*declared, *_not_implied(conditions, inputs)]))
    if not open_ones:
        return names
    numbers = SizeNodes(writer)
    for source, kind in zip(apart, declared_types(apart), strict=True):
        numbers.note(names[source.name], kind.shape if kind else ())
    writer.stem = "failed_conditions"
    failed = numbers.vector([sum(1 - condition.truth for condition in open_ones)])
    position = writer.emit("Squeeze", str(failed), axes=[0])
    for source in inputs:
        if any(isinstance(side, Free) for side in source.shape or ()):
            writer.stem = f"{names[source.name]}_checked"
            alone = writer.emit("Unsqueeze", names[source.name], axes=[0])
            names[source.name] = writer.emit("Gather", alone, position, axis=0)
            # A runtime's error names the node.
            writer.nodes[-1].name = f"only for {' and '.join(c.text for c in open_ones)}"
    return names


def _with_own_symbols(inputs: Sequence[Input]) -> tuple[list[Input], list[Condition]]:
    """The inputs with a symbol for each free side, and the conditions that they declare."""
    seen: list[str] = []
    conditions = []

    def own(side: int | Free) -> int | Free:
        if isinstance(side, int):
            return side
        name, first = side.symbol + AGAIN * seen.count(side.symbol), sizes.symbol(side.symbol)
        seen.append(side.symbol)
        if name != side.symbol:
            text = f"one {side.symbol} in all inputs"
            conditions.append(Condition(text, _equal(first, sizes.symbol(name))))
        if side.least > 1:
            conditions.append(Condition(f"{first} >= {side.least}", _at_least(first, side.least)))
        if side.most is not None:
            conditions.append(Condition(f"{first} <= {side.most}", _at_least(side.most, first)))
        return Free(name)

    return [replace(x, shape=x.shape and tuple(map(own, x.shape))) for x in inputs], conditions


def _not_implied(conditions: Sequence[Condition], inputs: Sequence[Input]) -> Iterator[Condition]:
    """Keep the conditions that may fail for a size that the inputs admit, other than 0."""
    sides = free_sides(inputs).items()
    admitted = {name: sizes.symbol(name) + max(side.least, 1) for name, side in sides}
    return (each for each in conditions if sizes.substitute(each.truth, admitted) != 1)
