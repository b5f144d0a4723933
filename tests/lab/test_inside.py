"""What the Code view picks out of a layer's kernel."""

import re

import pytest
import torch
from torch import nn

import cocolab
from cocolab.kernels.convolution.methods import METHODS
from cocolab.kernels.jit.machine_code import assembly
from cocolab.lab.workbench.inside import _hot_part_first
from tests.support import with_patterns, with_places


@pytest.mark.parametrize("pruned", [with_patterns, with_places])
def test_it_shows_the_loop_of_an_int8_layers_dot_products(pruned):
    torch.manual_seed(0)
    model, data = pruned(nn.Sequential(nn.Conv2d(16, 16, 3))).eval(), torch.rand(8, 16, 12, 12)
    flags = {"precision": "int8", "target": "avx512-vnni", "storage": "fkw"}
    fast = cocolab.compile(model, data[:1], data=data, **flags)
    (layer,), plan = fast.layers, fast.build.plan
    method = METHODS[layer.schedule.method]
    (kernel,) = (each for each in plan.kernels if isinstance(each, method.generator))
    loop = _hot_part_first(assembly(kernel, plan.target, None)).split("; The whole kernel")[0]
    products = len(re.findall("vpdp", loop))
    assert products and "fmadd" not in loop
    if turn := method.turn(layer, layer.schedule):
        assert products == turn.multiply_adds * layer.schedule.unroll
