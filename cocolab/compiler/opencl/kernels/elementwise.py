"""One kernel for all element-wise work. With no arithmetic and odd strides, it is any copy."""

import math
from collections.abc import Sequence

import numpy as np

from cocolab.compiler.opencl.buffers import Buffer, Place
from cocolab.compiler.opencl.kernels.convolution import larger
from cocolab.compiler.opencl.launch import Argument, Launch, Reads, Table, Writes, integers
from cocolab.compiler.opencl.precision import Numbers
from cocolab.graph.node import Shape
from cocolab.kernels.operators.loop import Instruction

Operand = Place | np.ndarray | float  # computed, or constant

_LEAST_RANK = 4  # so that tensors of any usual rank share their code
_CLAMP = "{0} < {1} ? ({1} > {2} ? {2} : {1}) : {0} > {2} ? {2} : {0}"
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "logical_and": "&&", "logical_or": "||"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BUILT_IN = "sqrt rsqrt floor ceil exp expm1 log log1p sin cos tanh erf"

# The functions of `kernels.functions`, in C. A truth is 1 or 0.
FUNCTIONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in _BUILT_IN.split()},
    "neg": "-{0}",
    "abs": "fabs({0})",
    "reciprocal": "1 / {0}",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "maximum": larger("{0}", "{1}"),
    "minimum": "({0} < {1} || isnan({0})) ? {0} : {1}",
    "clamp": _CLAMP,
    "quantise": f"rint({_CLAMP.format('({0} * {1})', '{2}', '{3}')}) * {{4}}",
    "where": "{0} != 0 ? {1} : {2}",
    "logical_not": "{0} == 0",
    "logical_xor": "({0} != 0) != ({1} != 0)",
    "cast": "{0}",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "leaky_below_zero": "{0} < 0 ? {0} * {1} : {0}",
    "hardsigmoid": _CLAMP.format("({0} * {1} + {2})", "0", "1"),
    "hardswish": "{0} * clamp({0} + 3, 0.0f, 6.0f) / 6",
    "silu": "{0} / (1 + exp(-{0}))",
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "softplus": "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}",
    "log_sigmoid": "fmin({0}, 0.0f) - log1p(exp(-fabs({0})))",
    "softsign": "{0} / (1 + fabs({0}))",
    "mish": "{0} * tanh(log1p(exp({0})))",
    "elu": "({0} > 0 ? {0} : {1} * expm1({0} * {3})) * {2}",
    "celu": "{0} > 0 ? {0} : {1} * expm1({0} / {1})",
    "gelu": "0.5f * {0} * (1 + erf({0} * M_SQRT1_2_F))",
    "gelu_by_tanh": "0.5f * {0} * (1 + tanh(0.7978845608f * {0} * (1 + 0.044715f * {0} * {0})))",
}
_SPELLINGS = FUNCTIONS | {"fma": "fma({0}, {1}, {2})"}  # BatchNorm rounds once, as in torch


def map_launch(
    instructions: Sequence[Instruction],
    operands: Sequence[Operand],
    result: Place,
    numbers: Numbers,
) -> Launch:
    """A launch that computes the instructions for each element of the result.

    The operands have the result's rank, and broadcast. They and then the instructions are
    numbered, and the last of all is the result.
    """
    numbers, rank = numbers.in_float, max(_LEAST_RANK, len(result.shape))
    sides = (1,) * (rank - len(result.shape)) + result.shape
    arguments: dict[str, Argument] = {"result": Writes(result.buffer)}
    walks, lines = list(sides), _coordinates(rank)

    def address(place: Place) -> str:
        """Give an operand's address, and add its start and strides to the table."""
        first = len(walks)
        steps = [step * (side > 1) for side, step in zip(place.shape, place.strides, strict=True)]
        walks.extend([place.start, *[0] * (rank - len(steps)), *steps])
        terms = (f"i{axis} * walks[{first + 1 + axis}]" for axis in range(rank))
        return " + ".join([f"walks[{first}]", *terms])

    for number, operand in enumerate(operands):
        value = name = f"x{number}"
        if isinstance(operand, Place):
            arguments[name], value = Reads(operand.buffer), numbers.load(name, address(operand))
        elif isinstance(operand, np.ndarray):
            arguments[name] = Table(np.ascontiguousarray(operand, np.float32))
            value = f"{name}[{address(Buffer(operand.shape).place)}]"
        else:
            arguments[name] = operand
        lines.append(f"const float v{number} = {value};")
    for number, (function, values) in enumerate(instructions, len(operands)):
        value = _SPELLINGS[function].format(*(f"v{each}" for each in values))
        lines.append(f"const float v{number} = {value};")
    lines.append(
        numbers.store(f"v{len(operands) + len(instructions) - 1}", "result", address(result))
    )
    arguments["walks"] = integers(walks)
    return Launch("map", lines, arguments, numbers, items_for(sides))


def items_for(shape: Shape) -> tuple[int, int, int]:
    """A work-item for each element: by column, row and plane."""
    return shape[-1], shape[-2], math.prod(shape[:-2])


def _coordinates(rank: int) -> list[str]:
    col, row = rank - 1, rank - 2
    return [
        f"const int i{col} = get_global_id(0), i{row} = get_global_id(1);",
        "int i0 = get_global_id(2);",
        *(
            f"const int i{axis} = i0 % walks[{axis}]; i0 /= walks[{axis}];"
            for axis in range(rank - 3, 0, -1)
        ),
        f"if (i0 >= walks[0] || i{row} >= walks[{row}] || i{col} >= walks[{col}]) return;",
    ]
