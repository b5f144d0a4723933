"""A few nodes as a line of mathematics, for the record of what a rule did."""

from collections.abc import Collection

from cocolab.graph.printing import operator_name
from cocolab.graph.value import Value

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "lt": "<", "gt": ">"}
_DEEPEST, _MOST_OPERANDS = 4, 5


def formula(value: Value, inside: Collection[Value], depth: int = 0) -> str:
    """Write a value as mathematics. What is not `inside` stands as its name."""
    if value.is_constant and value.tensor.numel() == 1 and not value.tensor.is_complex():
        return f"{value.tensor.item():.7g}"
    if value not in inside or not (value.operands or value.attrs) or depth > _DEEPEST:
        name = value.name.lstrip("%")
        return f"'{name}'" if name[:1].isdigit() else name  # many files number their values
    parts = [formula(operand, inside, depth + 1) for operand in value.operands[:_MOST_OPERANDS]]
    parts += ["…"] * (len(value.operands) > _MOST_OPERANDS)
    if value.op == "matmul":
        parts = [
            part + "ᵀ" * flip for part, flip in zip(parts, value.attrs["flipped"], strict=True)
        ]
    if value.op in _SIGNS or value.op == "pow":
        text = f" {_SIGNS.get(value.op, '**')} ".join([*parts, *_exponent(value)])
        return f"({text})" if depth else text
    return f"{operator_name(value.op, value.attrs.get('clamp'))}({', '.join(parts)})"


def _exponent(value: Value) -> list[str]:
    return [f"{value.attrs['exponent']:g}"] if value.op == "pow" else []
