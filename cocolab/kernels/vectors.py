"""A vector in a register, with Python's operators, so that a formula reads as it is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from cocolab.kernels.builder import F32, I32, Builder, Vector

Operand: TypeAlias = "Lanes | float"


def _instruction(name: str, *, swapped: bool = False) -> Callable[["Lanes", Operand], "Lanes"]:
    def operator(a: "Lanes", other: Operand) -> "Lanes":
        pair = a.value, a.like(other).value
        return Lanes(a.b, getattr(a.b.code, name)(*(pair[::-1] if swapped else pair)))

    return operator


def _comparison(sign: str) -> Callable[["Lanes", Operand], "Lanes"]:
    return lambda a, other: Lanes(a.b, a.b.code.fcmp_ordered(sign, a.value, a.like(other).value))


@dataclass(frozen=True, eq=False)
class Lanes:
    """Floats, or their bits, or truths. Each operator rounds once, as IEEE 754 has it."""

    b: Builder
    value: Vector

    __add__ = __radd__ = _instruction("fadd")
    __mul__ = __rmul__ = _instruction("fmul")
    __sub__, __rsub__ = _instruction("fsub"), _instruction("fsub", swapped=True)
    __truediv__, __rtruediv__ = _instruction("fdiv"), _instruction("fdiv", swapped=True)
    # All of these are false for NaN.
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))
    # On bits and truths.
    __and__, __or__, __xor__ = _instruction("and_"), _instruction("or_"), _instruction("xor")
    __lshift__, __rshift__ = _instruction("shl"), _instruction("ashr")
    plus, minus = _instruction("add"), _instruction("sub")

    def like(self, other: Operand) -> "Lanes":
        """A number, in every lane of a vector of this kind."""
        if isinstance(other, Lanes):
            return other
        kind = self.value.type
        return Lanes(self.b, kind([kind.element(other)] * kind.count))

    def __neg__(self) -> "Lanes":
        return Lanes(self.b, self.b.code.fneg(self.value))

    def __invert__(self) -> "Lanes":
        return Lanes(self.b, self.b.code.not_(self.value))

    def __abs__(self) -> "Lanes":
        return self.through("fabs")

    def squared(self) -> "Lanes":
        return self * self

    def through(self, intrinsic: str, *others: Operand) -> "Lanes":
        """One of LLVM's own functions, such as `sqrt` or `floor`."""
        kind, operands = self.value.type, [self.like(x).value for x in (self, *others)]
        name = f"llvm.{intrinsic}.v{kind.count}{kind.element.intrinsic_name}"
        return Lanes(self.b, self.b.intrinsic(name, kind, operands))

    def multiply_add(self, factor: Operand, addend: Operand) -> "Lanes":
        return self.through("fmuladd", factor, addend)

    def clamp(self, low: Operand, high: Operand) -> "Lanes":
        return Lanes(self.b, self.b.clamp(self.value, self.like(low).value, self.like(high).value))

    def is_nan(self) -> "Lanes":
        return Lanes(self.b, self.b.code.fcmp_unordered("uno", self.value, self.value))

    def choose(self, yes: Operand, no: Operand) -> "Lanes":
        """Between floats, by this vector's truths."""
        floats = Lanes(self.b, self._of(F32)(None))
        pair = floats.like(yes).value, floats.like(no).value
        return Lanes(self.b, self.b.code.select(self.value, *pair))

    def bits(self) -> "Lanes":
        return Lanes(self.b, self.b.code.bitcast(self.value, self._of(I32)))

    def from_bits(self) -> "Lanes":
        return Lanes(self.b, self.b.code.bitcast(self.value, self._of(F32)))

    def to_integer(self) -> "Lanes":
        return Lanes(self.b, self.b.code.fptosi(self.value, self._of(I32)))

    def to_float(self) -> "Lanes":
        return Lanes(self.b, self.b.code.sitofp(self.value, self._of(F32)))

    def widened(self) -> "Lanes":
        """In float64."""
        return Lanes(self.b, self.b.code.fpext(self.value, self._of(ir.DoubleType())))

    def narrowed(self) -> "Lanes":
        return Lanes(self.b, self.b.code.fptrunc(self.value, self._of(F32)))

    def _of(self, element: ir.Type) -> Any:
        return ir.VectorType(element, self.value.type.count)


def joined(b: Builder, parts: list[Vector]) -> Vector:
    """One vector from a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(b, parts[: len(parts) // 2]), joined(b, parts[len(parts) // 2 :])
    return _picked(b, low, high, range(2 * low.type.count))


def split(b: Builder, vector: Vector, parts: int) -> list[Vector]:
    size = vector.type.count // parts
    return [_picked(b, vector, vector, range(n * size, (n + 1) * size)) for n in range(parts)]


def transposed(b: Builder, square: list[Vector]) -> list[Vector]:
    """Swaps the two corners of each 2x2 block of numbers, then of each 4x4 block, and so on."""
    side, rows, span = len(square), list(square), 1
    while span < side:
        upper = [side + n - span if n & span else n for n in range(side)]
        lower = [side + n if n & span else n + span for n in range(side)]
        for top in (n for n in range(side) if not n & span):
            pair = rows[top], rows[top + span]
            rows[top], rows[top + span] = _picked(b, *pair, upper), _picked(b, *pair, lower)
        span *= 2
    return rows


def _picked(b: Builder, first: Vector, second: Vector, lanes: Sequence[int]) -> Vector:
    return b.code.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))
