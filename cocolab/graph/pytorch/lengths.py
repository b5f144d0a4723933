"""Which batches and lengths of sequence a network's traces take."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cocolab.errors import InputError
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import TensorType

Types = tuple[TensorType, ...]


def has_picture(types: Sequence[TensorType]) -> bool:
    return any(len(kind.shape) > 3 and kind.dtype.is_floating_point for kind in types)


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
        """A state shares a symbol with the first input. A mask may merely agree with it."""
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
