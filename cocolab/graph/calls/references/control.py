"""Branches and loops. Each body arrives as a function from its inputs to its outputs."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cocolab.graph.calls.references.registry import reference, unsupported

Runnable = Callable[..., list[Any]]


@reference("If")
def branch(cond: Tensor, then_branch: Runnable, else_branch: Runnable) -> tuple[Any, ...]:
    return tuple(then_branch() if cond else else_branch())


@reference("Loop")
def loop(
    body: Runnable,
    v_initial: list[Any],
    declared: Mapping[str, Any],
    m: Tensor | None = None,
    cond: Tensor | None = None,
) -> tuple[Any, ...]:
    ((counter_sides, _), *_), results_declared = declared["body"]
    counter_shape = [1] * len(counter_sides or ())  # some bodies want it as a vector
    going, state, steps = torch.tensor(True) if cond is None else cond, v_initial, []
    for iteration in itertools.count() if m is None else range(int(m)):
        if not going:
            break
        going, *results = body(torch.full(counter_shape, iteration), going, *state)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return (*state, *_stacked(steps, results_declared[1 + len(state) :]))


@reference("Scan")
def scan(
    body: Runnable,
    initial_state_and_scan_inputs: list[Tensor],
    num_scan_inputs: int,
    declared: Mapping[str, Any],
    opset: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    directions: list[int] | None = None,
    sequence_lens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    given = initial_state_and_scan_inputs
    if opset < 9:  # everything had a batch axis in front
        if sequence_lens is not None:
            raise unsupported("Scan", "sequence_lens")
        rows = [
            scan(body, list(row), num_scan_inputs, declared, 9, scan_input_directions=directions)
            for row in zip(*given, strict=True)
        ]
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    state, steps = given[:-num_scan_inputs], []
    scanned = [
        x.movedim(axis, 0).flip(0) if backwards else x.movedim(axis, 0)
        for x, axis, backwards in _with(given[len(state) :], scan_input_axes, scan_input_directions)
    ]
    for elements in zip(*scanned, strict=True):
        results = body(*state, *elements)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    stacks = _stacked(steps, declared["body"][1][len(state) :])
    return *state, *(
        (x.flip(0) if backwards else x).movedim(0, axis)
        for x, axis, backwards in _with(stacks, scan_output_axes, scan_output_directions)
    )


def _with(
    tensors: list[Tensor], axes: list[int] | None, directions: list[int] | None
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _stacked(steps: list[list[Tensor]], declarations: Any) -> list[Tensor]:
    if steps:
        return [torch.stack(column) for column in zip(*steps, strict=True)]
    # With no step to go by, only the declarations say what the results would have been like.
    return [
        torch.empty(
            [0, *(side if isinstance(side, int) else 0 for side in shape or ())], dtype=dtype
        )
        for shape, dtype in declarations
    ]


@reference("SequenceMap")
def sequence_map(
    body: Runnable, input_sequence: list[Tensor], additional_inputs: list[Any], outputs: int
) -> tuple[list[Tensor], ...]:
    count = len(input_sequence)
    others = [x if isinstance(x, list) else [x] * count for x in additional_inputs]
    steps = [body(*elements) for elements in zip(input_sequence, *others, strict=True)]
    return tuple([step[output] for step in steps] for output in range(outputs))
