"""The vector functions, against float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.kernels.jit import machine_code
from cocolab.kernels.kernel import Buffer, Place
from cocolab.kernels.operators.loop import Instruction, Loop, Operand, loop_step
from cocolab.kernels.targets import target_named
from cocolab.kernels.vector_math import FUNCTIONS
from cocolab.runtime.executor import Executor
from cocolab.runtime.plan import Transfer, assemble
from tests.support import Lambda, kernels_of

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-45, -1e-45, 1e-39, 3.4e38]


def computed(function, x, machine):
    result = Place(Buffer(len(x)))
    operands, written = [Operand(x.numpy(), "stream", ())], Operand(result, "stream", ())
    step = loop_step([Instruction(function, (0,))], operands, written, x.shape, machine.lanes, 1)
    plan = assemble([step, Transfer("y", result.buffer, x.shape, inward=False)], machine)
    return Executor(plan, 1, ["y"]).run({})["y"]


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "erf"])
def test_within_four_units_in_the_last_place(name, target):
    any_bits = torch.randint(-(2**31), 2**31, (200_000,)).to(torch.int32).view(torch.float32)
    near_zero = [torch.linspace(-end, end, 100_001) for end in (1.5, 6, 105)]
    x = torch.cat([any_bits, *near_zero, torch.tensor(SPECIAL)])
    found = computed(name, x, Flags(target=target).machine)
    true = getattr(torch, name)(x.double())
    finite = true.float().isfinite()
    torch.testing.assert_close(found[~finite], true.float()[~finite], equal_nan=True)
    unit = torch.from_numpy(np.spacing(true.float().abs()[finite].numpy())).double()
    if name == "sigmoid":  # like torch's, it is 0 once exp(-x) overflows
        unit = torch.where(x[finite] < -88, 1e-38, unit)
    assert ((found - true)[finite].abs() / unit).max() <= 4
    assert torch.equal(found[x == 0].signbit(), true[x == 0].signbit())


@pytest.mark.parametrize("name", ["sin", "cos", "expm1", "log1p"])
def test_within_a_millionth_at_any_size(name):
    any_bits = torch.randint(-(2**31), 2**31, (100_000,)).to(torch.int32).view(torch.float32)
    x = torch.cat([any_bits, torch.linspace(-100, 100, 100_001), torch.tensor(SPECIAL)])
    found, true = computed(name, x, Flags().machine), getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(found, true, rtol=1e-6, atol=1e-44, equal_nan=True)


def test_activations_and_powers_beside_torch():
    functions = [
        *(functional.mish, functional.selu, functional.logsigmoid, torch.sign, torch.round),
        lambda x: functional.softplus(x, 2, 5),
        lambda x: functional.elu(x, 0.5),
        lambda x: functional.celu(x, 2),
        lambda x: x.masked_fill(x > 1, -math.inf),
        lambda x: 1.5**x,
        functional.glu,
        lambda x: x ** x.floor(),
        *(lambda x, power=power: x**power for power in (2.5, -0.5, -1.5, 11, 12)),
    ]
    x = torch.cat([torch.linspace(-30, 30, 2401), torch.tensor(SPECIAL[:7])])
    model = Lambda(lambda _, x: [function(x) for function in functions])
    fast = cocolab.compile(model, x)
    assert "torch" not in kernels_of(fast)
    torch.testing.assert_close(fast(x), model(x), rtol=2e-5, atol=1e-37, equal_nan=True)


def test_gelu_is_as_near_as_float32_allows_and_keeps_nan(target):
    x = torch.cat(
        [*(torch.linspace(-end, end, 100_001) for end in (1e-3, 7, 200)), torch.tensor(SPECIAL)]
    )
    found, true = (
        computed("gelu", x, Flags(target=target).machine),
        x * torch.special.ndtr(x.double()),
    )
    finite = x.isfinite()
    torch.testing.assert_close(found[~finite], true.float()[~finite], equal_nan=True)
    assert ((found - true).abs() <= 3e-7 * x.abs() + 2e-45)[finite].all()
    assert not found[finite & (x < -6)].any()


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_the_code_calls_no_library_and_fuses_no_multiply_and_add(name):
    def assembly(*formula):
        kernel = Loop(4 * machine.lanes, 1, ("stream", "number"), (False, True), formula)
        return machine_code.assembly(kernel, machine)

    machine = target_named(name)
    unary = ["exp", "log", "tanh", "erf", "gelu", "floor", "ceil", "rsqrt", "silu", "sin", "round"]
    assert set(unary) < FUNCTIONS.keys()
    long = assembly(*(Instruction(f, (n + 1 if n else 0,)) for n, f in enumerate(unary)))
    assert {"avx512": "zmm", "avx2": "ymm", "neon": ".4s"}[name] in long
    assert "call" not in long
    assert "\tbl\t" not in long
    exact = assembly(Instruction("mul", (0, 1)), Instruction("add", (2, 0)))
    assert ("fmla" if name == "neon" else "vfmadd") in long
    assert ("fmla" if name == "neon" else "vfmadd") not in exact
