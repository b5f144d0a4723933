"""Decides which operators a loop can hold, and writes each in the loop's own functions."""

from typing import Any, NamedTuple

import torch

from cocolab.graph import Graph, Node, Ref, TensorType
from cocolab.graph.node import Body, Shape
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.elementwise import HIGHEST_CODE
from cocolab.kernels.vector_math import Instruction


class Read(NamedTuple):
    """A value of the graph, seen with the rank of the loop's result."""

    name: str
    shape: Shape


class Term(NamedTuple):
    """One of a loop's functions, applied to values, numbers and other terms."""

    function: str
    arguments: "tuple[Read | float | Term, ...]"


class Formula(NamedTuple):
    operands: list[Read | float]  # even a number is data, so the code does not depend on it
    instructions: list[Instruction]


_ON_TRUTHS = {"where": 1, "cast": 1, "logical_not": 1, "logical_and": 2, "logical_or": 2}
_OWN = """add sub mul div neg abs reciprocal floor ceil eq lt gt maximum minimum sqrt exp log tanh
    sigmoid erf sin cos pow"""
# These give torch's bits. Its square root is not always the nearest float, as the processor's is.
_EXACT = """add sub mul div neg abs reciprocal floor ceil clamp eq ne lt le gt ge leaky_relu
    leaky_below_zero quantise"""
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # as in torch. They differ from `pow` at minus infinity

IN_LOOPS = (*_OWN.split(), *_ON_TRUTHS, "clamp", "quantise", "function")  # all that may fit a loop


def fits_a_loop(graph: Graph, node: Node, *, fast_math: bool) -> bool:
    term = _term(graph, node)
    if term is None:
        return False
    if fast_math or term.function in (*_EXACT.split(), *_ON_TRUTHS):
        return True
    # Between 0.0 and -0.0, torch's choice depends on where in the tensor they lie.
    constants = (graph.constants[name] for name in node.inputs if name in graph.constants)
    return term.function in ("maximum", "minimum") and any(c.all() for c in constants)


def formula_of(graph: Graph, body: Body) -> Formula:
    terms = {node.name: _term(graph, node) for node in body.nodes}
    operands: list[Read | float] = []
    steps: list[tuple[str, list[int]]] = []
    # How many operands there are is known only at the end. Until then they count down from -1.
    numbers: dict[Read, int] = {}

    def number_of(item: Any) -> int:
        if isinstance(item, Term):
            steps.append((item.function, [number_of(argument) for argument in item.arguments]))
            return len(steps) - 1
        if isinstance(item, float):
            operands.append(item)
            return -len(operands)
        if item not in numbers and item.name in terms:
            numbers[item] = number_of(terms[item.name])
        elif item not in numbers:
            operands.append(item)
            numbers[item] = -len(operands)
            if graph.types[item.name].dtype == torch.bool:
                numbers[item] = number_of(Term("truth", (item,)))
        return numbers[item]

    number_of(terms[body.outputs[0]])
    instructions = [
        Instruction(function, tuple(-1 - n if n < 0 else len(operands) + n for n in values))
        for function, values in steps
    ]
    return Formula(operands, instructions)


def _term(graph: Graph, node: Node) -> Term | None:
    """Return the node's term, if all is as the kernel needs it. The kernel checks nothing."""
    types = [graph.types[name] for name in (node.name, *node.inputs)]
    if not all(isinstance(t, TensorType) and t.is_static and t.size for t in types):
        return None
    if types[0].dtype not in (torch.float32, torch.bool):
        return None
    shape = types[0].shape
    term = _unchecked_term(graph, node, shape)
    if term is None:
        return None
    for position, argument in enumerate(term.arguments):
        if isinstance(argument, Read):
            wanted = torch.bool if position < _ON_TRUTHS.get(term.function, 0) else torch.float32
            if graph.types[argument.name].dtype != wanted or not _broadcasts(argument.shape, shape):
                return None
    if "clamp" in node.attrs and node.op == "add":
        return Term("clamp", (term, *map(float, node.attrs["clamp"])))
    return term


def _unchecked_term(graph: Graph, node: Node, shape: Shape) -> Term | None:
    if node.op == "function":
        by_channel = "by_channel" in node.attrs
        arguments = (
            _read(graph, x.name, shape, by_channel=by_channel and n > 0) if type(x) is Ref else x
            for n, x in enumerate(node.attrs["arguments"])
        )
        return Term(node.attrs["function"], tuple(arguments))
    reads = tuple(_read(graph, name, shape) for name in node.inputs)
    if node.op == "clamp":
        return Term("clamp", (*reads, *map(float, node.attrs["clamp"])))
    if node.op == "quantise":
        low = -float(node.attrs["zero_point"])
        return Term("quantise", (*reads, node.attrs["scale"], low, low + HIGHEST_CODE))
    if node.op == "pow":
        exponent = float(node.attrs["exponent"])
        root = _ROOTS.get(exponent)
        return Term(root, reads) if root else Term("pow", (*reads, exponent))
    if node.op == "cast" and node.attrs["dtype"] != torch.float32:
        return None
    return Term(node.op, reads) if node.op in IN_LOOPS else None


def _read(graph: Graph, name: str, result: Shape, *, by_channel: bool = False) -> Read:
    kind = graph.types[name]
    shape = (kind.size, *[1] * (len(result) - 2)) if by_channel and result else kind.shape
    return Read(name, with_rank(shape, len(result)))


def _broadcasts(shape: Shape, result: Shape) -> bool:
    pairs = zip(shape, result, strict=False)
    return len(shape) == len(result) and all(side in (1, wanted) for side, wanted in pairs)
