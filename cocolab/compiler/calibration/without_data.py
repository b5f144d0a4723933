"""int8 with no calibration, for a network that states its own levels, as a QDQ file does."""

import torch

from cocolab.compiler.calibration.spared import Spared
from cocolab.compiler.passes.quantise.ranges import Ranges
from cocolab.compiler.passes.quantise.stated import stated_levels
from cocolab.compiler.passes.quantise.weights import Rounded, weight_keys, with_whole_weights
from cocolab.compiler.variants import Types
from cocolab.errors import InputError
from cocolab.graph import Graph
from cocolab.graph.rewriting.roundings import QUANTIZE, with_roundings
from cocolab.storage.integers import exact_filters, round_filters


def states_its_levels(trace: Graph, example: Types) -> bool:
    if not any(node.op in ("quantise", QUANTIZE) for node in trace.nodes):
        return False
    return any(node.op == "quantise" for node in with_roundings(trace.bind(example)).nodes)


def stated_ranges(trace: Graph, example: Types, spared: Spared, *, rounds: bool) -> Ranges:
    """Find the codes of the float weights that multiply rounded inputs.

    Those that are not codes already, as after pruning, are rounded to the nearest if it `rounds`.
    """
    if not states_its_levels(trace, example):
        raise InputError("precision='int8' needs data= to calibrate on: inputs like the real ones.")
    spared.check(trace)
    whole, keys = with_whole_weights(trace), weight_keys(trace)
    graph = with_roundings(whole.bind(example))
    stated, weights = stated_levels(graph), {}
    layers = (n for n in graph.nodes if n not in spared and stated.keys() & n.inputs[:1])
    for name in {name for node in layers for name in node.inputs} & keys.keys():
        weight = whole.constants[name].numpy(), keys[name].inside
        if found := exact_filters(*weight) or (rounds and round_filters(*weight)):
            weights[keys[name]] = Rounded(*map(torch.from_numpy, found))
    return Ranges(weights=weights)
