"""Reads a call of torch's RNN, GRU or LSTM as products with its inputs and with its states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from cocolab.pruning.calibration.eager.products import Observer, matrix_product
from cocolab.support.torch_private import pytree


def recurrence(observer: Observer, call: Any, *args: Any) -> Any:
    """Reads a stack one level at a time, so that each sees what the pruned ones below it give."""
    if isinstance(args[3], bool):
        source, start, weights, has_biases, levels, _, _, both_ways, batch_first = args
        sizes, last_options = [], [batch_first]
    else:
        source, batch_sizes, start, weights, has_biases, levels, _, _, both_ways = args
        sizes, last_options, batch_first = [batch_sizes], [], False
    ways = 1 + both_ways
    for_one_way = len(weights) // levels // ways

    def run(level: int, source: Tensor) -> Tensor:
        own_start = pytree.tree_map(lambda each: each[level * ways :][:ways], start)
        own = weights[level * ways * for_one_way :][: ways * for_one_way]
        options = has_biases, 1, 0.0, False, both_ways, *last_options
        return call(source, *sizes, own_start, own, *options)[0]

    def before_each_step(states: Tensor, first: Tensor, *, backwards: bool) -> Tensor:
        if sizes:
            return _before_packed(states, sizes[0], first, backwards=backwards)
        time = int(batch_first)
        states = states.roll(-1 if backwards else 1, time)
        states.select(time, -1 if backwards else 0).copy_(first)
        return states

    first_states = pytree.tree_leaves(start)[0]  # an LSTM has its cells too
    for level in range(levels):
        for way in range(ways):
            number = level * ways + way
            of_input, of_state, *rest = weights[number * for_one_way :][:for_one_way]
            biases = rest[:2] if has_biases else (None, None)
            observer.inside(matrix_product(of_input, biases[0], source, time_first=not batch_first))
            states = run(level, source).chunk(ways, dim=-1)[way]
            states = before_each_step(states, first_states[number], backwards=way == 1)
            observer.inside(matrix_product(of_state, biases[1], states, time_first=not batch_first))
        if level + 1 < levels:
            source = run(level, source)
    return call(*args)


def _before_packed(states: Tensor, sizes: Tensor, first: Tensor, *, backwards: bool) -> Tensor:
    """The state before each step of packed sequences. Backwards, each starts at its own end."""
    padded, lengths = pad_packed_sequence(PackedSequence(states, sizes))
    before = padded.roll(-1 if backwards else 1, 0)
    before[lengths - 1 if backwards else 0, torch.arange(len(lengths))] = first
    return before[torch.arange(len(padded))[:, None] < lengths]
