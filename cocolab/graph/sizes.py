"""Sizes that are known only as formulas, such as `2*batch` or `(height - 1)//2 + 1`.

A `Size` is a polynomial in normal form, so formulas that are equal as written are equal as sizes.
The converse does not hold: `batch != length` means only that they need not be equal.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Union

Dim = Union[int, "Size"]
_LONGEST_FORMULA = 600


class Undecided(Exception):
    """The answer depends on what the symbols turn out to be."""


@dataclass(frozen=True, order=True)
class Atom:
    """A symbol, a size that depends on the data, or a function that is no polynomial."""

    text: str
    kind: str = field(compare=False)
    parts: tuple[Any, ...] = field(compare=False)
    bounds: tuple[float, float] = field(default=(0, math.inf), compare=False)


Product = tuple[Atom, ...]


@dataclass(frozen=True)
class Size:
    """Never a constant: arithmetic that ends in one gives an `int`."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        pairs = ((mine, theirs) for mine in self.terms for theirs in _terms(other))
        return _polynomial((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _remainder(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _remainder(other, self)

    def __ge__(self, other: Dim) -> bool:
        least, most = bounds(self - other)
        if least < 0 <= most:
            raise Undecided(f"{self} >= {other}")
        return least >= 0

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __repr__(self) -> str:
        def term(atoms: Product, times: int) -> str:
            factors = [str(abs(times))] * (abs(times) != 1 or not atoms) + [a.text for a in atoms]
            return ("- " if times < 0 else "+ ") + "*".join(factors)

        return " ".join(term(*each) for each in reversed(self.terms)).removeprefix("+ ")

    @cached_property
    def depends_on_data(self) -> bool:
        return any(atom.kind == "unknown" for atom in self.leaves())

    @property
    def name(self) -> str | None:
        """The name of an input's dimension, if this size is just that dimension."""
        names = [atom.parts[0] for atom in self.leaves() if atom.kind == "symbol"]
        return names[0] if names and self == symbol(names[0]) else None

    @property
    def is_polynomial(self) -> bool:
        """In the inputs' own dimensions."""
        return all(atom.kind == "symbol" for atoms, _ in self.terms for atom in atoms)

    def leaves(self) -> Iterator[Atom]:
        for atom in (atom for atoms, _ in self.terms for atom in atoms):
            if atom.kind not in FUNCTIONS:
                yield atom
            for part in atom.parts:
                yield from part.leaves() if isinstance(part, Size) else ()


def symbol(name: str) -> Size:
    """A free dimension of an input."""
    return _alone(Atom(name if name.isidentifier() else repr(name), "symbol", (name,)))


def unknown(name: str) -> Size:
    """A size that the inputs' shapes do not decide, or not in a way that is known here."""
    return _alone(Atom(f"?{name!r}", "unknown", (name,)))


def substitute(size: Dim, symbols: Mapping[str, Dim]) -> Dim:
    def value(atom: Atom) -> Dim:
        if atom.kind in FUNCTIONS:
            return reduce(FUNCTIONS[atom.kind], (substitute(part, symbols) for part in atom.parts))
        return symbols.get(atom.parts[0], _alone(atom)) if atom.kind == "symbol" else _alone(atom)

    if not isinstance(size, Size):
        return size
    return sum(times * product(map(value, atoms)) for atoms, times in size.terms)


def product(sizes: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, sizes, 1)


def bounds(size: Dim) -> tuple[float, float]:
    """The least and the most that it can be, by interval arithmetic."""
    least = most = 0.0
    for atoms, times in _terms(size):
        ends: list[float] = [times]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in atom.bounds]
        least, most = least + min(ends), most + max(ends)
    return least, most


def may_equal(a: Dim, b: Dim) -> bool:
    least, most = bounds(a - b)
    return least <= 0 <= most


def equal(a: Dim, b: Dim) -> bool:
    """Unlike `==`, it raises `Undecided` rather than guess."""
    if a != b and may_equal(a, b):
        raise Undecided(f"{a} == {b}")
    return a == b


def smaller(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two axes give, if they fit: either one, unless that is 1."""
    if a == b or b == 1 or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    parts = {part for size in (a, b) for part in _parts_of("broadcast", size)}
    # A table cut to length, `table[:n]`, has n rows or does not fit.
    parts -= {cut for cut in parts for n in parts if _is_capped(cut, n)}
    return _function("broadcast", sorted(parts, key=repr)) if len(parts) > 1 else parts.pop()


def _is_capped(cut: Dim, size: Dim) -> bool:
    others = [part for part in _parts_of("min", cut) if part != size]
    return len(_parts_of("min", cut)) == 2 and len(others) == 1 and bounds(others[0])[0] >= 1


def _extreme(kind: str, a: Dim, b: Dim) -> Dim:
    least, most = bounds(a - b)
    if least >= 0 or most <= 0:
        return a if (least >= 0) == (kind == "max") else b
    pick = min if kind == "min" else max
    low, high = map(pick, bounds(a), bounds(b))
    return _function(kind, sorted((a, b), key=repr), (low, high))


def _quotient(top: Dim, bottom: Dim) -> Dim:
    """Rounded down. What divides exactly is taken out, and a quotient of a quotient is one."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom
    if (ratio := _multiple(top, bottom)) is not None:
        return ratio
    if len(_terms(bottom)) != 1 or _terms(bottom)[0][1] < 0:
        return _function("floordiv", (top, bottom), (-math.inf, math.inf))
    whole = _polynomial(filter(None, (_divided(t, _terms(bottom)[0]) for t in _terms(top))))
    rest = top - whole * bottom
    if isinstance(bottom, int):
        # The constant is brought below the divisor, so that equal quotients are written alike.
        carried, offset = divmod(dict(_terms(rest)).get((), 0), bottom)
        whole, rest = whole + carried, rest - carried * bottom
        if isinstance(rest, int):
            return whole
        inner = _parts_of("floordiv", rest - offset)
        if len(inner) == 2 and isinstance(inner[1], int) and inner[1] > 0:
            return whole + _quotient(inner[0] + offset * inner[1], inner[1] * bottom)
    least = 0 if bounds(rest)[0] >= 0 <= bounds(bottom)[0] else -math.inf
    return whole + _function("floordiv", (rest, bottom), (least, math.inf))


def _remainder(top: Dim, bottom: Dim) -> Dim:
    rest = top - top // bottom * bottom
    if isinstance(rest, int) or bounds(bottom)[0] < 0:
        return rest
    return _function("mod", (top, bottom), (0, bounds(bottom)[1] - 1))


def _multiple(top: Dim, bottom: Dim) -> Dim | None:
    """The quotient, if it is exact and a single term."""
    if bottom == 0:
        raise ZeroDivisionError
    guesses = filter(None, (_divided(term, _terms(bottom)[-1]) for term in _terms(top)))
    ratios = [0, *(_polynomial([guess]) for guess in guesses)]
    return next((ratio for ratio in ratios if ratio * bottom == top), None)


def _divided(term: tuple[Product, int], by: tuple[Product, int]) -> tuple[Product, int] | None:
    if term[1] % by[1] or Counter(by[0]) - Counter(term[0]):
        return None
    return tuple(sorted((Counter(term[0]) - Counter(by[0])).elements())), term[1] // by[1]


FUNCTIONS = {
    "floordiv": _quotient,
    "mod": _remainder,
    "min": smaller,
    "max": larger,
    "broadcast": broadcast,
}


def _function(kind: str, parts: Iterable[Dim], ends: tuple[float, float] = (0, math.inf)) -> Size:
    parts = tuple(parts)
    text = f"{kind}({', '.join(map(repr, parts))})"
    if len(text) > _LONGEST_FORMULA:
        raise Undecided("the formula is too long to be of use")
    return _alone(Atom(text, kind, parts, ends))


def _parts_of(kind: str, size: Dim) -> tuple[Dim, ...]:
    match _terms(size):
        case [((atom,), 1)] if atom.kind == kind:
            return atom.parts
    return (size,)


def _alone(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(size: Dim) -> tuple[tuple[Product, int], ...]:
    if isinstance(size, Size):
        return size.terms
    if not isinstance(size, int):
        raise Undecided(f"{size!r} is no whole number")
    return (((), size),) if size else ()


def _polynomial(terms: Iterable[tuple[Product, int]]) -> Dim:
    totals: Counter[Product] = Counter()
    for atoms, times in terms:
        totals[atoms] += times
    kept = tuple(sorted(term for term in totals.items() if term[1]))
    if sum(len(atoms) for atoms, _ in kept) > _LONGEST_FORMULA:
        raise Undecided("the formula is too long to be of use")
    return Size(kept) if any(atoms for atoms, _ in kept) else totals[()]
