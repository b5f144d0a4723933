"""Decides which operators a loop can hold, and writes each in the loop's own functions.

A loop holds every value as a float, so operands of different types need no conversion. Only a
result does, where it is to be an integer or a truth.
"""

import math
from typing import Any, NamedTuple

import torch

from cocolab.graph import Graph, Node, Ref, TensorType
from cocolab.graph.node import Body, Shape
from cocolab.graph.operators.base import with_rank
from cocolab.graph.operators.elementwise import HIGHEST_CODE, INTEGERS
from cocolab.kernels.integers import INTEGERS_BELOW, ON_INTEGERS
from cocolab.kernels.vector_math import TESTS, Instruction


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

    @property
    def has_checks(self) -> bool:
        return any(each.function == "whole" for each in self.instructions)


_LOGIC = ("where", "cast", "logical_not", "logical_and", "logical_or")
_CHOICES = ("where", "maximum", "minimum", "clamp")  # each gives one of its arguments
_ON_ANY_NUMBERS = ("cast", "add", "sub", "mul", "neg", "abs", "sign")
_NARROW = (torch.uint8, torch.int8, torch.int16)  # their arithmetic wraps around within a float
_OWN = """add sub mul div neg abs reciprocal floor ceil eq lt gt maximum minimum sqrt exp log tanh
    sigmoid erf sin cos pow"""
# These give torch's bits. Its square root is not always the nearest float, as the processor's is.
_EXACT = """add sub mul div neg abs reciprocal floor ceil clamp eq ne lt le gt ge leaky_relu
    leaky_below_zero"""
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # as in torch. They differ from `pow` at minus infinity

IN_LOOPS = (*_OWN.split(), *_LOGIC, "clamp", "quantise", "function")  # all that may fit a loop


def fits_in_floats(graph: Graph, name: str) -> bool:
    """Whether floats can stand for a value. Integers that are computed are checked as they come."""
    kind, known = graph.types[name], graph.constants.get(name)
    if not (isinstance(kind, TensorType) and kind.is_static and kind.size):
        return False
    if kind.dtype in INTEGERS and known is not None:
        return max(-int(known.min()), int(known.max())) < INTEGERS_BELOW
    return kind.dtype in (torch.float32, torch.bool, *INTEGERS)


def fits_a_loop(graph: Graph, node: Node, *, fast_math: bool) -> bool:
    term = _term(graph, node)
    if term is None:
        return False
    if fast_math or term.function in (*_EXACT.split(), *_LOGIC, *TESTS):
        return True
    if graph.types[node.name].dtype != torch.float32:
        return True
    # Between 0.0 and -0.0, torch's choice depends on where in the tensor they lie.
    constants = (graph.constants[name] for name in node.inputs if name in graph.constants)
    return term.function in ("maximum", "minimum") and any(c.all() for c in constants)


def formula_of(graph: Graph, body: Body) -> Formula:
    terms = {node.name: _in_its_type(graph, node) for node in body.nodes}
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
        return numbers[item]

    number_of(terms[body.outputs[0]])
    instructions = [
        Instruction(function, tuple(-1 - n if n < 0 else len(operands) + n for n in values))
        for function, values in steps
    ]
    return Formula(operands, instructions)


def _in_its_type(graph: Graph, node: Node) -> Term:
    """Return the node's term, with the conversion that its result needs."""
    term, dtype = _term(graph, node), graph.types[node.name].dtype
    assert term is not None
    if dtype == torch.float32 or term.function in TESTS:
        return term
    if dtype == torch.bool:
        return Term("ne", (term, 0.0))
    given = {graph.types[name].dtype for name in node.inputs}
    is_widening = torch.float32 not in given and (dtype not in _NARROW or given == {torch.bool})
    if term.function in _CHOICES or (term.function == "cast" and is_widening):
        return term
    term, limits = Term("whole", (term,)), torch.iinfo(dtype)
    if dtype in _NARROW:
        return Term("wrapped", (term, float(limits.min), float(2**limits.bits)))
    return term


def _term(graph: Graph, node: Node) -> Term | None:
    """Return the node's term, if all is as the kernel needs it."""
    if not all(fits_in_floats(graph, name) for name in (node.name, *node.inputs)):
        return None
    shape = graph.types[node.name].shape
    term = _unchecked_term(graph, node, shape)
    if term is None or not _is_alike_in_floats(graph, node, term):
        return None
    if not all(_broadcasts(x.shape, shape) for x in term.arguments if isinstance(x, Read)):
        return None
    if "clamp" in node.attrs and node.op == "add":
        return Term("clamp", (term, *map(float, node.attrs["clamp"])))
    return term


def _is_alike_in_floats(graph: Graph, node: Node, term: Term) -> bool:
    """Whether working in floats gives what torch does in the types that it would choose."""
    result, given = graph.types[node.name].dtype, [graph.types[name] for name in node.inputs]
    if result == torch.float32:
        # A clamp that is still a call may have NaN for a bound, which the kernel would ignore.
        is_odd_clamp = (node.op, term.function, given[0].dtype) == ("function", "clamp", result)
        return term.function not in ON_INTEGERS and not is_odd_clamp
    if any(kind.dtype == torch.float32 for kind in given):
        return term.function in (*TESTS, "cast")
    if term.function not in (*_ON_ANY_NUMBERS, *_CHOICES, *TESTS, *ON_INTEGERS):
        return False
    # torch first gives a number, or a tensor of no axes, the type of the other operand.
    numbers = [x for x in term.arguments if isinstance(x, float) and not math.isinf(x)]
    for dtype in {kind.dtype for kind in given if kind.dtype in INTEGERS}:
        if dtype in _NARROW and any(
            not x.shape and x.dtype not in (dtype, torch.bool) for x in given
        ):
            return False
        if not all(torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max for x in numbers):
            return False
    if term.function in TESTS:
        return True
    return all(x.is_integer() and abs(x) < INTEGERS_BELOW for x in numbers)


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
        scale, low = node.attrs["scale"], -float(node.attrs["zero_point"])
        return Term("quantise", (*reads, 1 / scale, low, low + HIGHEST_CODE, scale))
    if node.op == "pow":
        exponent = float(node.attrs["exponent"])
        root = _ROOTS.get(exponent)
        return Term(root, reads) if root else Term("pow", (*reads, exponent))
    return Term(node.op, reads) if node.op in IN_LOOPS else None


def _read(graph: Graph, name: str, result: Shape, *, by_channel: bool = False) -> Read:
    kind = graph.types[name]
    shape = (kind.size, *[1] * (len(result) - 2)) if by_channel and result else kind.shape
    return Read(name, with_rank(shape, len(result)))


def _broadcasts(shape: Shape, result: Shape) -> bool:
    pairs = zip(shape, result, strict=False)
    return len(shape) == len(result) and all(side in (1, wanted) for side, wanted in pairs)
