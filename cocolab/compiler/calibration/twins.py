"""Finds what the compiler's passes have made of each rounded weight.

They scale filters and channels, drop some, and turn others round. Instead of following each
rewrite, the passes are run again on twins of the network, whose weights differ in one respect.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cocolab.compiler.calibration.watching import as_pictures, largest_taps
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Ranges
from cocolab.compiler.passes.quantise.weights import Rounded, RoundedWeights
from cocolab.compiler.stages import optimise
from cocolab.graph import Graph, Node
from cocolab.graph.operators import WEIGHTED, weighted_inputs

_USUAL_CODE = 32  # so that the simplifier sees weights of about the size that they have
_SIMILAR = 0.25  # of a weight's norm: rounding moves it by far less, and a rewrite by more
_ROWS_AT_ONCE = 64
_MOST_ROUNDS, _SETTLED = 200, 4e-6

_Key = tuple[str, str, torch.Size]  # a layer in every twin


class Constants(NamedTuple):
    """A layer's weight, as a convolution's, and its bias, which is zeros unless it is constant."""

    weight: Tensor
    bias: Tensor


class Twins:
    """A network after all passes, with its weights rounded, and in other forms on demand."""

    def __init__(self, bound: Graph, flags: Flags, weights: RoundedWeights) -> None:
        self._bound, self._flags, self._weights = bound, flags, weights
        self.graph = optimise(bound, flags, Ranges(weights=weights))

    def rounded(self, node: Node) -> Constants:
        return _constants_of(node, self.graph)

    def exact(self, node: Node) -> Constants:
        """Give them as they were: or as they are, if rounding led the simplifier another way."""
        own = self.rounded(node)
        other = self._exact.get(_key(node, own.weight), own)
        return other if other.weight.dist(own.weight) <= _SIMILAR * own.weight.norm() else own

    def gains(self, node: Node) -> Tensor:
        """Find the gain for each channel with which the layer's weight is its codes again.

        It is NaN where any will do, as for a channel that no rounded weight reads.
        """
        weight, groups = self.rounded(node).weight, node.attrs.get("groups", 1)
        key = _key(node, weight)
        if key not in self._columns or key not in self._columns_with_gains:
            return torch.full((groups * weight.shape[1],), torch.nan)
        largest, factors = self._columns[key]
        return (self._columns_with_gains[key] / largest * factors).flatten()

    @cached_property
    def _exact(self) -> dict[_Key, Constants]:
        return {key: own for key, _, own in self._layers({})}

    @cached_property
    def _columns(self) -> dict[_Key, tuple[Tensor, Tensor]]:
        """Each column's largest weight and its factor, if the codes are signs and have no gains."""
        twin = self._kernels(lambda weight: _as_signs(weight)._replace(gains=None))
        return {key: (sizes.amax(dim=1), _column_factors(sizes)) for key, sizes in twin}

    @cached_property
    def _columns_with_gains(self) -> dict[_Key, Tensor]:
        return {key: sizes.amax(dim=1) for key, sizes in self._kernels(_as_signs)}

    def _kernels(self, change: Callable[[Rounded], Rounded]) -> Iterator[tuple[_Key, Tensor]]:
        """Measure a twin's kernels, as `[group, row, column]`, in each layer that has changed."""
        own = {key: each.weight for key, _, each in _layers_of(self.graph)}
        for key, node, (weight, _) in self._layers(
            {k: change(w) for k, w in self._weights.items()}
        ):
            if key in own and not own[key].equal(weight):
                yield key, largest_taps(weight).unflatten(0, (node.attrs.get("groups", 1), -1))

    def _layers(self, weights: RoundedWeights) -> Iterator[tuple[_Key, Node, Constants]]:
        return _layers_of(optimise(self._bound, self._flags, Ranges(weights=weights)))


def _layers_of(graph: Graph) -> Iterator[tuple[_Key, Node, Constants]]:
    for node in graph.nodes:
        if node.op in WEIGHTED and node.inputs[1] in graph.constants:
            own = _constants_of(node, graph)
            yield _key(node, own.weight), node, own


def _key(node: Node, weight: Tensor) -> _Key:
    return node.name, node.op, weight.shape


def _constants_of(node: Node, graph: Graph) -> Constants:
    _, name, bias, _ = weighted_inputs(node, node.inputs)
    weight = as_pictures(node, graph.constants[name])
    return Constants(weight, graph.constants.get(bias, weight.new_zeros(len(weight))))


def _as_signs(weight: Rounded) -> Rounded:
    return weight._replace(codes=weight.codes.sign().mul_(_USUAL_CODE))


def _column_factors(sizes: Tensor) -> Tensor:
    """Write `sizes[group, row, column]` as rows' factors times columns', wherever it is not zero.

    Give the columns', which are ones if it has no such form.
    """
    columns = ones = torch.ones(len(sizes), 1, sizes.shape[2])
    if all(
        part.equal(part.amax(dim=2, keepdim=True) * part.sign())
        for part in sizes.split(_ROWS_AT_ONCE, dim=1)
    ):
        return ones[:, 0]  # as is usual: no scale was folded into the columns
    in_rows, in_columns = (sizes.count_nonzero(dim).unsqueeze(dim) for dim in (2, 1))
    for _ in range(_MOST_ROUNDS):
        rows = (in_rows / (sizes / columns).sum(dim=2, keepdim=True)).nan_to_num(0, 0)
        before, columns = (
            columns,
            ((sizes * rows).sum(dim=1, keepdim=True) / in_columns).nan_to_num(1),
        )
        if before.allclose(columns, rtol=_SETTLED, atol=0):
            fits = (sizes * rows).allclose(before * sizes.sign(), rtol=10 * _SETTLED, atol=0)
            return (before if fits else ones)[:, 0]
    return ones[:, 0]
