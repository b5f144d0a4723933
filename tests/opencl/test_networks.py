import copy
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.compiler.opencl.kernels.elementwise import FUNCTIONS
from cocolab.compiler.opencl.runner import Download, Upload
from cocolab.kernels.vector_math import FUNCTIONS as ON_THE_CPU
from cocolab.measure.agreement import relative_error
from tests.opencl.support import actions_of, on_device, small
from tests.support import Lambda, assert_all_match, assert_matches, kernels_of, with_statistics


@pytest.mark.filterwarnings("ignore:.*untrained")
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("cifar-vgg", {"fkw", "dense"}),
        ("cifar-resnet", {"fkw", "block", "pool"}),
        ("mobilenet-v2-cifar", {"depthwise", "block", "pool"}),
    ],
)
def test_a_pruned_network_runs_wholly_on_the_device(name, kernels):
    recipe = cocolab.Recipe(patterns="pconv", connectivity=3.6, pointwise=3)
    model, x = (
        cocolab.prune(cocolab.load_model(name), recipe, method="magnitude"),
        torch.randn(2, 3, 32, 32),
    )
    fast = on_device(model, x)
    assert kernels <= kernels_of(fast) <= {*kernels, "fkw", "dense", "view"}
    assert len(actions_of(fast, Upload)) == len(actions_of(fast, Download)) == 1
    for pictures in (x, 3 * x.flip(0)):  # the second call finds the memory used
        assert_matches(fast(pictures), model(pictures))


def test_pools_of_every_kind():
    def pools(m, x):
        return (
            functional.max_pool2d(x, 3, 2, 1),
            functional.max_pool2d(x, (2, 3), (2, 1), 1, (3, 2), ceil_mode=True),
            functional.avg_pool2d(x, 3, 2, 1),
            functional.avg_pool2d(x, (4, 3), 3, 1, ceil_mode=True, count_include_pad=False),
            functional.adaptive_avg_pool2d(x, (4, 20)),
        )

    model, x = Lambda(pools), torch.randn(2, 3, 11, 14) - 2
    x[1, 2, 5, 5] = torch.nan
    fast = on_device(model, x)
    assert kernels_of(fast) == {"pool"}
    assert_all_match(fast(x), model(x))


def test_moves_and_views():
    def moves(m, x):
        y = m.first(x.permute(0, 3, 1, 2))
        joined = torch.cat([y[:, 2:], y[:, :1].expand(-1, 4, -1, -1), y[:, ::5]], 1)
        return (
            m.second(y[:, 1:6, 1:, :-2]),  # what lies around a crop is no padding
            m.third(y),
            functional.pixel_shuffle(joined[:, :8], 2),
            torch.cat([y, y.transpose(2, 3).flatten(2).view_as(y)], 3),
            functional.interpolate(y, scale_factor=1.5, mode="bilinear"),
            functional.interpolate(y, size=(5, 30)),
            functional.pad(y, (2, 1, 0, 3), mode="reflect"),
            functional.pad(y, (0, 2, 1, 0)),
            y[0, 1, 2, 3],
            y,
        )

    layers = [nn.Conv2d(n, 7, 3, padding=pad) for n, pad in ((5, 1), (5, 1), (7, (2, 0)))]
    model = Lambda(moves, **dict(zip(("first", "second", "third"), layers, strict=True)))
    x = torch.randn(1, 9, 11, 5)
    fast = on_device(model, x, simplify=False)
    assert "torch" not in kernels_of(fast)
    assert_all_match(fast(x), model(x))


def test_every_function_of_a_loop():
    def formula(m, x, chosen):
        y = functional.max_pool2d(x, 1 + 1)
        f, positive = functional, y.abs() + 1
        steps = y.floor() * 0.1 - y.ceil() + y.erf() * y.tanh() / positive.sqrt() + (-y).exp()
        gates = f.gelu(y) + f.gelu(y, approximate="tanh") * f.silu(y) - f.hardswish(3 * y)
        truths = ((y > 0.5) & ~(y >= 1)) | ((y < -1) & (y <= m.row)) | (y == 0) | ~chosen
        picked = torch.where(truths, m.prelu(y), f.leaky_relu(y, 0.2)) + (y != 0).float()
        smooth = positive.log() + positive.rsqrt() + positive.reciprocal() + y.sigmoid()
        bounded = torch.maximum(y, m.row) + torch.minimum(y, m.row) * f.hardsigmoid(4 * y)
        curves = f.softplus(y, 2) + f.mish(y) + f.selu(y) + f.celu(y, 2) + f.logsigmoid(y)
        waves = (
            y.sin() * y.cos() + y.expm1() + positive.log1p() + positive**1.5 + y.round() * y.sign()
        )
        return steps + gates + bounded.clamp(-1, 2), picked * smooth, curves + waves

    model = Lambda(formula, row=nn.Parameter(torch.randn(6)), prelu=nn.PReLU(3))
    inputs = torch.randn(2, 3, 10, 12) - 1, torch.rand(5, 1) < 0.8
    inputs[0][0, 0, 0, 0] = torch.nan
    fast = on_device(model, inputs)
    assert FUNCTIONS.keys() == ON_THE_CPU.keys()
    assert list(fast.explain().query("kernel == 'torch'")["op"]) in ([], ["logical_not"])
    assert_all_match(fast(*inputs), model(*inputs))


def test_norms_and_sums_without_fusion():
    def block(m, x):
        return m.instance(m.batch(m.conv(x)).relu() + x)

    norms = {"batch": nn.BatchNorm2d(5), "instance": nn.InstanceNorm2d(5, affine=True)}
    model = with_statistics(Lambda(block, conv=nn.Conv2d(5, 5, 3, padding=1), **norms))
    model.instance.weight.data.normal_()
    x = torch.randn(2, 5, 9, 70) + 3
    fast = on_device(model, x, fuse=False, simplify=False)
    assert list(fast.explain()["kernel"]) == ["dense", "map", "map", "map", "instance_norm"]
    assert_matches(fast(x), model(x))
    fused = Lambda(lambda m, x: (m.norm(x) + x).relu(), norm=model.instance)
    assert_matches(on_device(fused, x)(x), fused(x))


def test_what_has_no_kernel_runs_in_torch():
    conv, _, x = small()
    model = Lambda(lambda m, x: m.conv(m.conv(x).softmax(1)[:, :5]).cumsum(3), conv=conv)
    fast = on_device(model, x)
    table, on_the_cpu = fast.explain(), cocolab.compile(model, x).explain()
    assert list(table["kernel"]) == ["fkw", "torch", "view", "fkw", "torch"]
    assert list(table) == list(on_the_cpu)
    assert table[["flops", "bytes"]].equals(on_the_cpu[["flops", "bytes"]])
    assert_matches(fast(x), model(x))


def test_float16_stores_halves():
    model, graph, x = small()
    fast, exact = on_device(graph, x, precision="float16"), on_device(graph, x)
    answer = fast(x)
    assert answer.dtype == torch.float32
    assert torch.equal(answer, answer.half().float())
    assert relative_error(answer, model(x)) < 3e-3
    assert fast.explain()["bytes"].sum() < 0.7 * exact.explain()["bytes"].sum()
    huge = copy.deepcopy(model)
    huge[0].weight.data *= 1e7
    with pytest.raises(cocolab.Error, match="float16 cannot hold"):
        on_device(huge, x, precision="float16")


def test_other_shapes_batches_arrays_and_copies():
    model, _, x = small()
    fast = on_device(model, x)
    for other in (torch.randn(3, 5, 9, 11), torch.randn(18, 5, 9, 11), torch.randn(1, 5, 20, 7)):
        assert_matches(fast(other), model(other))
    first, second = fast(x.numpy()), fast(-x.numpy())
    assert isinstance(first, np.ndarray)
    assert not np.shares_memory(first, second)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin(x), fast(x))


def test_threads_get_their_own_answers():
    model, graph, x = small()
    fast, inputs = on_device(graph, x), torch.randn(64, *x.shape)
    with ThreadPoolExecutor(4) as pool:
        assert_all_match(list(pool.map(fast, inputs)), [model(each) for each in inputs])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_and_does_not_hang():
    _, graph, x = small()
    fast = on_device(graph, x)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            for work in (lambda: fast(x), lambda: on_device(graph, x)):
                with pytest.raises(cocolab.Error, match="spawn"):
                    work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    fast(x)


def test_a_saved_network_suits_any_target(tmp_path):
    model, graph, x = small()
    on_device(graph, x, precision="float16").save(path := tmp_path / "net.coco")
    for flags in ({}, {"target": "opencl"}):
        assert_matches(cocolab.load(path, **flags)(x), model(x))
    halved = cocolab.load(path, target="opencl", precision="float16")
    assert set(halved.explain()["precision"]) == {"float16"}
    with pytest.raises(cocolab.Error, match="no int8"):
        cocolab.load(Path(__file__).parents[1] / "formats/version-2.coco", target="opencl")
