"""Products of several matrices, in the cheapest order."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from cocolab.graph import sizes
from cocolab.graph.binding import with_sizes
from cocolab.graph.folding import is_worth_keeping
from cocolab.graph.node import Shape
from cocolab.graph.operators import broadcast_shapes
from cocolab.graph.rewriting.rules.registry import fast_math
from cocolab.graph.value import Value

# The search is cubic, so a longer chain is ordered this many factors at a time.
LONGEST_CHAIN = 24
# An order is chosen for the first size of the free dimensions, and must not lose at the others.
_FREE_SIZES = (64, 1, 4096)

Tree = Any  # a factor's number, or a pair of trees


@dataclass(frozen=True)
class Product:
    """Some neighbouring factors, multiplied in the order of `tree` at `cost` multiply-adds."""

    tree: Tree
    batch: Shape
    rows: int
    columns: int
    cost: float = 0
    stored: int = 0  # the elements of its constants, or 0 if it is not known before the run
    density: float = 1

    def times(self, other: "Product") -> "Product":
        batch = broadcast_shapes(self.batch, other.batch)
        size = math.prod(batch) * self.rows * other.columns
        stored = self.stored + other.stored
        folds = self.stored and other.stored and is_worth_keeping(size, stored)
        work = 0 if folds else size * self.columns * min(self.density, other.density)
        tree, cost = (self.tree, other.tree), self.cost + other.cost + work
        return Product(tree, batch, self.rows, other.columns, cost, stored if folds else 0)


def cheapest(factors: list[Product]) -> Product:
    """Dynamic programming: the best product of a run splits into the best of two shorter ones."""
    best = {(n, n + 1): factor for n, factor in enumerate(factors)}
    for length in range(2, len(factors) + 1):
        for start in range(len(factors) - length + 1):
            stop = start + length
            splits = (best[start, cut].times(best[cut, stop]) for cut in range(start + 1, stop))
            best[start, stop] = min(splits, key=lambda product: product.cost)
    return best[0, len(factors)]


@fast_math(
    "matmul linear", lambda a, b, c: a @ (b @ c), (10, 100), (100, 10), (10, 100), integers=True
)
def reorder_matrix_chain(value: Value) -> Value | None:
    """A(BC) → (AB)C, or whichever order takes the fewest multiply-adds.

    A product that is used elsewhere too is there anyway, and so counts as one factor.
    """
    if any(value in _links(user) for user in value.users):
        return None  # the whole chain is ordered from its end
    factors, present = _chain(value)
    has_vector = any(factor.rank == 1 for factor in factors)
    if len(factors) < 3 or (has_vector and any(factor.rank > 2 for factor in factors)):
        return None
    free = {
        atom.parts[0]
        for f in factors
        for s in f.shape
        if isinstance(s, sizes.Size)
        for atom in s.leaves()
    }
    described = [
        _described(factors, dict.fromkeys(free, size)) for size in _FREE_SIZES[: 3 if free else 1]
    ]
    best, *rest = described[0]
    for start in range(0, len(rest), LONGEST_CHAIN - 1):
        best = cheapest([best, *rest[start : start + LONGEST_CHAIN - 1]])
    order = _in_postfix(best.tree)
    savings = [
        _folded(present, each, Product.times).cost - _folded(order, each, Product.times).cost
        for each in described
    ]
    if savings[0] < 1 or min(savings) < 0:
        return None
    product = _folded(order, factors, Value.__matmul__)
    return product + value.operands[2] if len(value.operands) > 2 else product


def _factors(value: Value) -> list[Value]:
    """The two sides of a product, the way round that it multiplies them."""
    flips = value.attrs["flipped"] if value.op == "matmul" else (False, True)
    return [_flipped(x) if flip else x for x, flip in zip(value.operands, flips, strict=False)]


def _flipped(matrix: Value) -> Value:
    return Value.constant(matrix.tensor.mT, matrix.name) if matrix.is_constant else matrix.flipped()


def _links(value: Value) -> list[Value]:
    """Those of a product's factors that are products in the same chain."""
    if value.op not in ("matmul", "linear"):
        return []
    flips = value.attrs["flipped"] if value.op == "matmul" else (False, True)
    return [
        x
        for side, (x, flip) in enumerate(zip(value.operands, flips, strict=False))
        if x.op in ("matmul", "linear") and len(x.operands) == 2 and not flip
        # A vector is a row on the left and a column on the right, so it must stay at its end.
        if x.users == {value: 1} and x.operands[1 - side].rank > 1
        if x.operands[side].rank > 1 or x.rank == 1
    ]


def _chain(root: Value) -> tuple[list[Value], list[int | None]]:
    """The factors, and the present order in postfix: a factor's number, or None to multiply."""
    factors: list[Value] = []
    order: list[int | None] = []
    pending: list[tuple[Value | None, bool]] = [(root, True)]
    while pending:
        value, opens = pending.pop()
        if value is not None and opens:
            links = _links(value)
            pending += [(None, False), *((x, x in links) for x in reversed(_factors(value)))]
        else:
            order.append(None if value is None else len(factors))
            factors += [] if value is None else [value]
    return factors, order


def _in_postfix(tree: Tree) -> list[int | None]:
    backwards, pending = [], [tree]
    while pending:
        tree = pending.pop()
        backwards.append(tree if isinstance(tree, int) else None)
        pending += () if isinstance(tree, int) else tree
    return backwards[::-1]


def _folded(order: list[int | None], factors: list[Any], multiply: Any) -> Any:
    stack: list[Any] = []
    for step in order:
        if step is None:
            stack[-2:] = [multiply(*stack[-2:])]
        else:
            stack.append(factors[step])
    return stack[0]


def _described(factors: list[Value], free: dict[str, int]) -> list[Product]:
    products = []
    for number, factor in enumerate(factors):
        shape = with_sizes(factor.shape, free)
        if not all(isinstance(side, int) for side in shape):
            raise sizes.Undecided("a size depends on the data")
        shape = shape if len(shape) > 1 else (*shape, 1) if number else (1, *shape)
        stored = factor.type.size if factor.is_constant else 0
        density = int(torch.count_nonzero(factor.tensor)) / stored if stored else 1
        products.append(Product(number, shape[:-2], shape[-2], shape[-1], 0, stored, density))
    return products
