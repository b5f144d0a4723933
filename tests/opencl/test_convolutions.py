import re
import shutil
import subprocess
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from cocolab.compiler.opencl.kernels.convolution import Schedule
from cocolab.compiler.opencl.kernels.packing import pack
from cocolab.compiler.opencl.precision import Numbers
from cocolab.measure.agreement import relative_error
from cocolab.storage.choice import encode
from tests.opencl.support import lowered, on_device, pruned_as, small
from tests.support import Lambda, assert_matches, with_patterns

STORAGES = ["fkw", "block", "csr", "dense"]


def any_layer(random, storage):
    """With any window, groups and epilogue, and its inputs."""
    window = (3, 3) if storage == "fkw" else (random.choice([1, 2, 3, 5]), random.choice([1, 3, 4]))
    stride, dilation = ((random.choice([1, 1, 2, 3]), random.choice([1, 1, 2])) for _ in range(2))
    padding, groups = (random.randint(0, 3), random.randint(0, 3)), random.choice([1, 1, 2, 3])
    filters = 4 * groups * random.randint(1, 2) if groups > 1 else random.randint(1, 21)
    channels = groups * random.randint(1 if storage == "dense" else 2, 6)
    conv = nn.Conv2d(channels, filters, window, stride, padding, dilation, groups)
    x = torch.randn(random.randint(1, 3), channels, random.randint(17, 23), random.randint(10, 23))
    conv, other = pruned_as(storage, conv), torch.randn_like(conv(x))
    function = random.choice(
        [
            lambda m, x, other: m.conv(x),
            lambda m, x, other: (m.conv(x) + other).clamp(-0.5, 1),
            lambda m, x, other: functional.max_pool2d(m.conv(x).relu(), 2),
        ]
    )
    return Lambda(function, conv=conv), (x, other)


@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_every_schedule_gives_torchs_answer(storage, seed):
    random = Random(f"{storage} {seed}")
    torch.manual_seed(seed)
    model, inputs = any_layer(random, storage)
    switches = {name: random.random() < 0.7 for name in ("reorder", "reuse_loads")}
    precision = random.choice(["float32", "float32", "float16"])
    task, run = lowered(model, inputs, storage=storage, precision=precision, **switches)
    assert task.layer.storage == storage
    code = {part: random.choice(values) for part, values in task.options.items()}
    while code["rows"] * code["cols"] * code["filters"] > 64:
        code["cols"] //= 2
    for _ in range(4):  # these share one program
        sizes = {
            part: random.choice(task.options[part]) for part in ("group_tiles", "group_filters")
        }
        schedule = Schedule(**code | sizes)
        if not task.allows(schedule):
            schedule = replace(schedule, group_tiles=4)
        if task.device.takes(launch := task.launch(schedule)):
            error = relative_error(run(launch), model(*inputs))
            assert error < (1e-5 if precision == "float32" else 1e-2), schedule


@pytest.mark.parametrize("storage", ["block", "csr", "dense"])
def test_linear_layers(storage):
    model = Lambda(
        lambda m, x, y: (m.layer(x) + y).relu(), layer=pruned_as(storage, nn.Linear(37, 22))
    )
    inputs = torch.randn(2, 3, 37), torch.randn(2, 3, 22)
    fast = on_device(model, inputs, storage=storage)
    assert list(fast.explain()["kernel"]) == [storage]
    assert_matches(fast(*inputs), model(*inputs))


def test_a_layer_without_weights_gives_its_bias_and_nan_passes_the_clamp():
    _, graph, x = small()
    spoilt = x.clone().fill_(torch.nan)
    assert on_device(graph, x)(spoilt).isnan().all()
    empty = nn.Conv2d(5, 7, 1).eval()
    empty.weight.data.zero_()
    assert_matches(on_device(empty, x, storage="block", simplify=False)(x), empty(x))


def test_without_vectors_a_work_item_has_one_output():
    conv, _, x = small()
    model = nn.Sequential(conv, nn.MaxPool2d(2)).eval()
    fast = on_device(model, x, vectorize=False)
    assert fast.layers[0].tile == (1, 1)
    assert_matches(fast(x), model(x))


def test_code_depends_on_no_weight_and_no_size():
    _, graph, x = small()
    other = with_patterns(nn.Conv2d(40, 30, 3, padding=2), count=2, keep=0.5)
    layers = [on_device(*case).layers[0] for case in ((graph, x), (other, torch.ones(2, 40, 8, 8)))]
    assert layers[0].source == layers[1].source
    assert layers[0].source.startswith("__kernel void convolve(")
    shown = yaml.safe_load(str(layers[0]))
    assert (shown["target"], shown["schedule"]["cols"], "source" in shown) == ("opencl", 4, False)


def test_the_switches_change_the_code():
    model, _, x = small()

    def source(**flags):
        task, _ = lowered(model, (x,), **flags)
        return task.launch(Schedule(4, 4, 1, 8, 8)).source

    def loaded(text):
        widths = re.findall(r"const float(\d?) in\d+_\d+ =", text)
        return sum(int(width or 1) for width in widths)

    assert "switch" in source(reorder=False)
    assert "switch" not in source()
    multiply_adds = 2 * 4 * 4 * 4  # patterns, taps, rows and columns
    assert loaded(source()) < 0.7 * loaded(source(reuse_loads=False)) == 0.7 * multiply_adds


@pytest.mark.parametrize("storage", ["fkw", "csr"])
def test_reorder_gives_a_work_group_filters_of_one_length(storage):
    weight = np.zeros((32, 32, 3, 3), np.float32)
    for number, length in enumerate(np.random.default_rng(0).permutation([1, 4, 9, 30] * 8)):
        weight[number, :length, 1] = 1

    def idle(reorder):
        packed = pack(encode(weight, storage, reorder=reorder), (3, 3), 1, 8, reorder=reorder)
        return (packed.weights == 0).mean()

    assert idle(True) == 0
    assert idle(False) > 0.5


def in_halves(schedule):
    model, _, x = small()
    task, run = lowered(model, (x,), precision="float16")
    launch = replace(task, numbers=Numbers("half", "half")).launch(schedule)
    return launch, run, model(x)


@pytest.mark.skipif(not shutil.which("clang-19"), reason="clang-19 is not installed.")
@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(2, 4, 1, 8, 8),
        Schedule(1, 1, 1, 8, 8, "constant", "image"),
        Schedule(4, 8, 1, 8, 8, "local", "image"),
    ],
)
def test_half_arithmetic_is_valid_opencl(schedule):
    source = in_halves(schedule)[0].source
    assert "half" in source.partition(" sum0_0 = 0")[0].splitlines()[-1]
    command = "clang-19 -x cl -cl-std=CL1.2 --target=spir -Wall -Werror -fsyntax-only -"
    checked = subprocess.run(command.split(), input=source, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


# What a PoCL without the extension lacks, from clang's own `_Float16`, which is the same type.
STAND_IN = """
typedef _Float16 HALF;
typedef _Float16 HALF2 __attribute__((ext_vector_type(2)));
typedef _Float16 HALF4 __attribute__((ext_vector_type(4)));
#define LOAD2(zero, p) ((HALF2)((p)[0], (p)[1]))
#define LOAD4(zero, p) ((HALF4)((p)[0], (p)[1], (p)[2], (p)[3]))
#define FLOATS(v) ((float4)((float)v.s0, (float)v.s1, (float)v.s2, (float)v.s3))
"""


def test_half_arithmetic_gives_torchs_answer(device):
    launch, run, wanted = in_halves(Schedule(2, 4, 1, 8, 8))
    if not device.computes_halves:
        source = re.sub(r"\bhalf", "HALF", launch.source.partition("\n")[2])
        source = re.sub(r"HALF( \*restrict res)", r"half\1", source)  # the result and the residual
        source = re.sub(r"vload(?=\d)", "LOAD", source).replace("convert_float4", "FLOATS")
        vars(launch)["source"] = STAND_IN + source
    assert 1e-4 < relative_error(run(launch), wanted) < 5e-3
