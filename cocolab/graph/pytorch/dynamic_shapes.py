"""Finds which batch sizes and sequence lengths a trace really takes.

A trace is too strict and too loose at once. It sets a batch of one apart, because torch picks
strides by it, and it leaves a size free that a guard then ties to a number or to another size.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from cocolab.errors import InputError
from cocolab.graph.binding import Binder, BrokenGuard
from cocolab.graph.dag import unused_name
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import (
    Free,
    Input,
    free_names,
    free_sides,
    random_inputs,
    sized,
    symbols_of,
    with_symbols,
)
from cocolab.graph.node import TensorType, fill
from cocolab.graph.operators import RUN_ERRORS
from cocolab.graph.pytorch.sequence_layers import has_picture
from cocolab.graph.pytorch.tracing import Freedom, trace
from cocolab.graph.signature import Arguments
from cocolab.support.outputs import leaves_of_output

# A dimension is worth leaving free if all of these would do. Guards refuse any other that fails.
_TRIAL_SIZES = (2, 3, 7, 64, 2**16 + 1)


def for_any_batch(traced: Graph, example: Sequence[TensorType], module: nn.Module | None) -> Graph:
    """The trace, bound as freely as it holds. It takes inputs like `example` in any case."""
    candidates = [(traced, example)]
    if module is not None and example[0].shape[:1] == (1,):
        pairs = [replace(t, shape=(2, *t.shape[1:])) if t.shape[:1] == (1,) else t for t in example]
        with contextlib.suppress(InputError):
            paired = trace(module, _arguments(traced, pairs), Freedom.BATCH)
            candidates.insert(0, (paired, pairs))
    for graph, types in candidates:
        inputs = _free_inputs(graph, types)
        free = _admitting_one_sample(graph, inputs, module) if module is not None else None
        if free is None and _takes(graph, sized(inputs, dict.fromkeys(free_names(inputs), 1))):
            free = graph.narrowed(inputs)
        if free is None and _takes(graph, sized(inputs, dict.fromkeys(free_names(inputs), 2))):
            several = {name: replace(side, least=2) for name, side in free_sides(inputs).items()}
            free = graph.narrowed(tuple(with_symbols(source, several) for source in inputs))
        if free is not None and _takes(free, example):
            return free
    return traced.fixed_at(example)


def _free_inputs(graph: Graph, example: Sequence[TensorType]) -> tuple[Input, ...]:
    """Decide which of the inputs' sizes stay free.

    A size is free on its own, or together with those that equal it in the example, or fixed.
    """
    given, sides = symbols_of(graph.inputs, example), free_sides(graph.inputs)
    decided: dict[str, object] = {}
    taken: dict[str, int] = {}

    def can_vary(group: list[str]) -> bool:
        trials = (given | dict.fromkeys(group, trial) for trial in _TRIAL_SIZES)
        return all(_takes(graph, sized(graph.inputs, trial)) for trial in trials)

    for name, size in given.items():
        if name in decided:
            continue
        alike = [other for other in given if given[other] == size and other not in decided]
        if group := next(filter(can_vary, ([name], alike, alike[:2])), None):
            limits = [most for each in group if (most := sides[each].most) is not None]
            title = unused_name("batch", taken).replace("~", "_")
            decided |= dict.fromkeys(group, Free(title, most=min(limits, default=None)))
        else:
            decided[name] = size
    return tuple(with_symbols(source, decided) for source in graph.inputs)


def _admitting_one_sample(
    graph: Graph, inputs: tuple[Input, ...], module: nn.Module
) -> Graph | None:
    """Drop the guards that refuse a batch of one, if the graph then agrees with the module."""
    single = sized(inputs, dict.fromkeys(free_names(inputs), 1))
    if _takes(graph, single):
        return None
    try:
        free = graph.narrowed(inputs)
        while (guard := _broken_guard(free, single)) is not None:
            free = free.rebuilt(node for node in free.nodes if node.name != guard)
        args, kwargs = _arguments(free, single)
        with torch.no_grad():
            answers = [leaves_of_output(f(*args, **kwargs)) for f in (free, module)]
        torch.testing.assert_close(*answers, equal_nan=True)
    except (AssertionError, *RUN_ERRORS):
        return None
    return free


def _broken_guard(graph: Graph, types: Sequence[TensorType]) -> str | None:
    try:
        Binder(graph, symbols_of(graph.inputs, types)).bound(types)
    except BrokenGuard as broken:
        return broken.args[0]
    return None


def _takes(graph: Graph, types: Sequence[TensorType]) -> bool:
    with contextlib.suppress(InputError):
        return _broken_guard(graph, types) is None
    return False


def _arguments(graph: Graph, types: Sequence[TensorType]) -> Arguments:
    inputs = random_inputs(graph.inputs, types)
    return fill(graph.signature, inputs.__getitem__)


Types = tuple[TensorType, ...]


def is_taken(traces: Sequence[Graph], types: Types) -> bool:
    for traced in traces:
        with contextlib.suppress(InputError):
            traced.bind(types)
            return True
    return False


def one_and_several(inputs: Sequence[Input], example: Types) -> Iterator[Types]:
    """Inputs with one sample or more, and one step or more. A trace often holds for just one."""
    leading = example[0].shape[:2]
    symbols = list((inputs[0].shape or ())[:2])
    choices = [
        (size,) if size > 1 and _is_fixed(side) else (2 + axis, 1)
        for axis, (side, size) in enumerate(zip(symbols, leading, strict=True))
    ]

    def resized(source: Input, kind: TensorType, sizes: tuple[int, ...]) -> TensorType:
        """Give an input these leading sizes.

        A state shares a symbol with the first input. A mask may merely agree with it.
        """
        sides = source.shape or ()
        shared = {
            axis: sizes[symbols.index(side)]
            for axis, side in enumerate(sides)
            if isinstance(side, Free) and side in symbols
        }
        pairs = enumerate(zip(kind.shape, leading, strict=False))
        alike = {axis: sizes[axis] for axis, (mine, theirs) in pairs if mine == theirs}
        is_state = any(sides[axis] not in symbols[axis : axis + 1] for axis in shared)
        new = shared if is_state else alike | shared
        return replace(kind, shape=tuple(new.get(*side) for side in enumerate(kind.shape)))

    for sizes in itertools.product(*choices):
        yield tuple(resized(*each, sizes) for each in zip(inputs, example, strict=True))


def _is_fixed(side: int | Free) -> bool:
    return isinstance(side, int) or side.least == side.most


def too_long(traces: Sequence[Graph], types: Types) -> InputError | None:
    """The error for inputs that would do if they were shorter, as for a table of positions."""
    if has_picture(types):
        return None
    sides = dict.fromkeys(side for kind in types for side in kind.shape[:2])
    for length in sides:
        if (longest := _longest(traces, types, length)) is not None:
            return InputError(
                f"The network takes a sequence of at most {longest} steps or tokens, not {length}. "
                "Cut it shorter."
            )
    return None


def _longest(traces: Sequence[Graph], types: Types, length: int) -> int | None:
    def is_refused(shorter: int) -> bool:
        shapes = (tuple(shorter if n == length else n for n in kind.shape) for kind in types)
        return not is_taken(traces, tuple(map(TensorType, shapes, (t.dtype for t in types))))

    if length <= 3 or is_refused(2) or is_refused(3):
        return None
    return bisect.bisect_left(range(length), True, lo=4, key=is_refused) - 1
