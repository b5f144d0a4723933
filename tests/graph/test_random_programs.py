"""Random programs give what torch gives: to the bit, or under fast-math to a tolerance."""

import pytest
import torch

import cocolab
from cocolab.graph import TensorType
from cocolab.graph.pytorch.agreement import far_apart
from cocolab.graph.pytorch.tracing import Freedom, trace
from cocolab.graph.rewriting.checking import draw
from cocolab.graph.rewriting.queries import differing
from tests.graph.programs import random_program


def program(seed, dtype):
    network, shapes = random_program(seed, dtype)
    generator = torch.Generator().manual_seed(seed)

    def inputs(share=0.0, extreme=False):
        return tuple(draw(TensorType(s, dtype), generator, share, extreme=extreme) for s in shapes)

    return network, trace(network, (inputs(), {}), Freedom.NONE), inputs


@pytest.mark.parametrize("seed", range(60))
def test_exact_rules_keep_every_bit(seed):
    network, traced, inputs = program(seed, torch.float32 if seed % 4 else torch.int64)
    graph = cocolab.simplify(traced)
    for share in (0, 0, 0.1, 0.5, 1):
        given = inputs(share, extreme=True)
        for wanted, found in zip(network(*given), graph(*given), strict=True):
            assert TensorType.of(found) == TensorType.of(wanted)
            assert not differing(wanted, found).any(), graph.rewrites


@pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")  # that a rule ran out
@pytest.mark.parametrize("seed", range(100, 160))
def test_fast_math_rules_stay_close_and_reach_a_fixed_point(seed):
    # In float64, so that a badly conditioned program cannot hide a wrong rule.
    network, traced, inputs = program(seed, torch.float64)
    graph, given = cocolab.simplify(traced, fast_math=True), inputs()
    for wanted, found in zip(network(*given), graph(*given), strict=True):
        assert TensorType.of(found) == TensorType.of(wanted)
        assert not far_apart(wanted, found, least_size=1e-3).any(), graph.rewrites
    assert graph.flops <= traced.bind().flops
    assert not cocolab.simplify(graph, fast_math=True).rewrites


def test_the_programs_give_the_rules_work():
    fired = set()
    for seed in range(20):
        _, graph, _ = program(seed, torch.float32)
        fired |= {each.rule for each in cocolab.simplify(graph, fast_math=True).rewrites}
    assert len(fired) >= 20
