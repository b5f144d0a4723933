"""Compares a compiled network's answer with torch's, and tells a fault from rounding.

A fixed tolerance cannot: sums cancel, and an argmax turns a last bit into another class. So where
the answers differ, the graph is run again with small errors put into every layer. If torch's own
answer then moves as far, the difference is one of rounding.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cocolab.errors import InputError
from cocolab.graph import Graph, Node
from cocolab.graph.interpreter import outputs_of
from cocolab.graph.node import fill
from cocolab.graph.operators import is_elementwise, is_random, run_checked
from cocolab.graph.pytorch.agreement import with_noise
from cocolab.graph.signature import Arguments, match
from cocolab.measure.agreement import TOLERANCE, WrongAnswerError
from cocolab.support.torch_private import pytree

Tensors = Mapping[str, Tensor]

_ERRORS = (1e-5, 1e-4, 1e-4)  # put into each layer, as shares of its values: one for each trial
_LEEWAY = 4  # the answer may differ by so many times as much as a trial moved it


def check(kernels: Callable[[Tensors], Any], graph: Graph, example: Arguments) -> None:
    """Refuse kernels whose answer on the example is not that of the graph they were made from.

    Tracing has compared that graph with its module.
    """
    if any(map(is_random, graph.nodes)):
        return
    inputs = match(graph.signature, with_noise(example))
    try:
        wanted = _evaluated(graph, inputs, lambda _, value: value)
    except InputError:  # an example need only have the right shapes; its ids may be any numbers
        return
    errors = _errors(_tensors(kernels(inputs)), wanted)
    if max(errors, default=0) > TOLERANCE and not _is_rounding(errors, graph, inputs, wanted):
        raise WrongAnswerError(
            f"On the example, the compiled network's answer differs from torch's by "
            f"{max(errors):.1e} of the largest output, which rounding does not explain. That is a "
            "fault of cocolab's. Try simplify=False or fast_math=False, and run `cocolab doctor`."
        )


def _is_rounding(errors: list[float], graph: Graph, inputs: Tensors, wanted: list[Tensor]) -> bool:
    allowed = [TOLERANCE] * len(errors)
    for moved in _trials(graph, inputs, wanted):
        allowed = [max(old, _LEEWAY * new) for old, new in zip(allowed, moved, strict=True)]
        if all(error <= limit for error, limit in zip(errors, allowed, strict=True)):
            return True
    return False


def _trials(graph: Graph, inputs: Tensors, wanted: list[Tensor]) -> Iterator[list[float]]:
    """Measure how far errors move each output. Each is tried with both signs, to tip any tie."""
    for seed, size in enumerate(_ERRORS):
        for sign in (1, -1):
            disturb = partial(_disturbed, torch.Generator().manual_seed(seed), sign, size)
            try:
                yield _errors(_evaluated(graph, inputs, disturb), wanted)
            except (InputError, FloatingPointError):  # then any answer may be right
                yield [math.inf] * len(wanted)


def _disturbed(
    generator: torch.Generator, sign: int, size: float, node: Node | None, value: Tensor
) -> Tensor:
    """Add an error: relative to a layer's largest values, or to each element of arithmetic."""
    if not (value < math.inf).all():  # minus infinity is only a mask
        raise FloatingPointError("torch passes on what a zero weight, being absent, need not")
    size = max(size, 2 * torch.finfo(value.dtype).eps)
    scale = value.abs().nan_to_num(0, 0, 0)
    if node is not None and not is_elementwise(node) and value.numel():
        scale = scale.max()
    noise = torch.randn(value.shape, generator=generator)
    return (value + sign * size * noise * scale).to(value.dtype)


def _evaluated(
    graph: Graph, inputs: Tensors, change: Callable[[Node | None, Tensor], Tensor]
) -> list[Tensor]:
    """Run the graph in torch, with `change` made to every float that the inputs affect."""

    def changed(node: Node | None, value: Any) -> Any:
        return pytree.tree_map_only(
            Tensor, lambda x: change(node, x) if x.is_floating_point() else x, value
        )

    def run(node: Node, operands: list[Any]) -> Any:
        result = run_checked(node, operands)
        if affected.isdisjoint(node.inputs):
            return result
        affected.add(node.name)
        return changed(node, result)

    affected = set(inputs)
    values = outputs_of(graph, {name: changed(None, x) for name, x in inputs.items()}, run)
    return _tensors(fill(graph.result, values.__getitem__))


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]


def _errors(found: list[Tensor], wanted: list[Tensor]) -> list[float]:
    """Return each output's largest difference as a share of its largest value."""
    return [_error(*pair) for pair in zip(found, wanted, strict=True)]


def _error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return math.inf
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return float(not torch.equal(found, wanted))  # no class is nearer than another
    kind, known = torch.promote_types(wanted.dtype, torch.float32), wanted.isfinite()
    ours, theirs = found.to(kind).where(known, 0), wanted.to(kind).where(known, 0)
    if torch.equal(ours, theirs):
        return 0.0
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    return math.inf if math.isnan(error) else error
