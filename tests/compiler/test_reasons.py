"""Each row of `explain()` that runs in torch says why."""

import pytest
import torch
from torch import nn

import cocolab
from cocolab.cli.tables import show_layers
from cocolab.compiler.cpu.operators import LOWERERS as CPU_LOWERERS
from cocolab.compiler.flags import Flags
from cocolab.compiler.opencl.operators import LOWERERS as OPENCL_LOWERERS
from cocolab.compiler.opencl.placement import refusals
from cocolab.compiler.stages import lower, optimise
from cocolab.graph import capture
from cocolab.graph.operators import OPERATORS
from tests.support import Lambda

X = torch.ones(1, 4, 40, 40)


def of(function, layer=None):
    return Lambda(lambda m, x: function(m.layer(x)), layer=layer or nn.Identity()).eval()


def after_a_layer(function):
    return of(function, nn.Conv2d(4, 4, 1))


@pytest.mark.parametrize(
    ("model", "x", "flags", "reason"),
    [
        (after_a_layer(lambda y: y.cumprod(1)), X, {}, "no kernel takes this operator"),
        (nn.Conv2d(4, 4, 1).double(), X.double(), {}, "no kernel takes this operator in float64"),
        (of(lambda x: x + 2**24), X.long(), {}, "an integer of 2**24 or more"),
        (nn.Conv2d(4, 4, 1, stride=33), X, {}, "33 pixels of stride, and a kernel takes 32"),
        (nn.Conv2d(4, 4, 17, groups=4), X, {}, "289 taps in a depthwise window"),
        (nn.Conv2d(4, 4, 1, groups=2), X, {"vectorize": False}, "have no groups"),
        (nn.BatchNorm2d(4), X, {"fast_math": False}, "round differently"),
        (after_a_layer(torch.exp), X, {"fast_math": False}, "round differently"),
        (after_a_layer(torch.exp), X, {"fuse": False}, "fuse=False"),
        (of(lambda x: x.cumprod(1).exp().cumprod(2)), X, {}, "not worth two copies"),
        (of(lambda x: x.cumprod(1).relu().cumprod(2)), X, {}, "not worth two copies"),
        (of(lambda x: x.cumprod(1).flatten(1)), X, {}, "not worth two copies"),
        (after_a_layer(lambda y: y.mT.cumprod(1)), X, {"fast_math": False}, "reorder it in memory"),
    ],
)
def test_a_row_in_torch_says_why(model, x, flags, reason):
    rows = lower(capture(model.eval(), x), Flags(**flags)).rows
    assert any(reason in row.reason for row in rows), [row.reason for row in rows]
    assert all(bool(row.reason) == (row.kernel == "torch") for row in rows)


def test_cheap_work_with_no_layer_beside_it_stays_off_the_device():
    flags = Flags(target="opencl")
    (refusal,) = refusals(optimise(capture(of(torch.exp), X), flags), flags).values()
    assert "not worth two transfers" in refusal.reason


def test_the_reason_is_the_last_column_and_the_command_line_shows_it(capsys):
    fast = cocolab.compile(after_a_layer(lambda y: y.cumprod(1)), X)
    assert list(fast.explain())[-2:] == ["steps", "reason"]
    show_layers(fast)
    assert "no kernel takes" in capsys.readouterr().out


def test_the_tables_hold_only_cocolabs_own_operators():
    assert CPU_LOWERERS.keys() | OPENCL_LOWERERS.keys() <= OPERATORS.keys()
