"""Concat, split, resize, pad, global pools and transposed convolutions in tiles."""

import random
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import cocolab
from cocolab.compiler.stages import lower
from cocolab.kernels.operators.move import Chunk, Move
from cocolab.kernels.operators.move_sections import Block
from tests.support import Lambda, assert_matches, with_statistics


def kernels(fast):
    return list(fast.explain()["kernel"])


def picture(rng, channels):
    samples = rng.choice([1, 1, 2, 16])
    return torch.randn(samples, channels, *(rng.choice([3, 4, 7, 8, 13, 22]) for _ in "hw"))


def resized(x):
    linear = partial(F.interpolate, x, mode="bilinear")
    return (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=(1.7, 0.6)),
        F.interpolate(x, size=(9, 5), mode="nearest-exact"),
        linear(scale_factor=(2, 3)),
        linear(scale_factor=2, align_corners=True),
        linear(scale_factor=(0.4, 1.3)),
        F.interpolate(x, size=(11, 30), mode="bicubic"),
    )


def rearranged(x):
    left, right = x.chunk(2, 1)
    return (
        torch.cat([right, x, left, right], 1),
        *x.split([1, 5, 2], 1),
        x[:, -3:],
        torch.cat([x, x], 2),
        x[:, 1::2, 1:],
        F.pad(x, (1, 1), value=2.0),
        F.pixel_unshuffle(x[:, :, :2, :2], 2),
        F.unfold(x, 2, padding=1),
        x.tril().repeat(1, 1, 2, 1),
        x[:, :, 1:, ::2],
        F.pixel_shuffle(x, 2),
        *(F.pad(x, (2, 1, 0, 2), mode) for mode in ("constant", "reflect", "replicate")),
        F.pad(x, (1, 2, 2, 0), "circular"),
        x.mean((2, 3)),
        F.adaptive_avg_pool2d(x, 1),
    )


@pytest.mark.parametrize("function", [resized, rearranged])
@pytest.mark.parametrize("seed", range(2))
def test_moves_agree_with_torch(function, seed, target):
    rng = random.Random(f"{seed} {target}")
    model, x = Lambda(lambda m, x: function(m.layer(x)), layer=nn.Conv2d(2, 8, 1)), picture(rng, 2)
    fast = cocolab.compile(model, x, target=target, threads=rng.choice([1, 3]))
    for found, wanted in zip(fast(x), model(x), strict=True):
        assert_matches(found, wanted)
    assert "torch" not in kernels(fast)


def test_what_the_kernels_cannot_take_stays_in_torch():
    def misfits(m, x):
        y = m.layer(x)
        return (
            F.interpolate(y, size=3, mode="bilinear", antialias=True),
            m.uneven(y),
        )

    model = Lambda(misfits, layer=nn.Conv2d(2, 4, 1), uneven=nn.ConvTranspose2d(4, 2, 3, (1, 2)))
    fast = cocolab.compile(model, x := torch.randn(1, 2, 7, 7))
    for found, wanted in zip(fast(x), model(x), strict=True):
        assert_matches(found, wanted)
    assert set(kernels(fast)[1:]) == {"torch"}


def test_a_move_between_torch_layers_stays_in_torch():
    model = Lambda(lambda m, x: torch.cat([x.lgamma(), x], 1).mT.digamma())
    assert set(kernels(cocolab.compile(model, torch.ones(1, 2, 4, 4)))) == {"torch"}


@pytest.mark.parametrize("seed", range(5))
def test_transposed_convolution(seed, target):
    rng = random.Random(f"{seed} {target}")
    stride, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    taps, padding = rng.choice([(2, 0), (3, 1), (4, 1), ((1, 5), (0, 2)), (3, 0)])
    options = rng.randrange(stride), groups, rng.random() < 0.7, rng.choice([1, 1, 2])
    layer = nn.ConvTranspose2d(4, 6, taps, stride, padding, *options).eval()
    layer.weight.data *= torch.rand_like(layer.weight) < 0.6
    fast = cocolab.compile(layer, x := picture(rng, 4), target=target)
    assert_matches(fast(x), layer(x))
    assert "torch" not in kernels(fast)
    assert fast.explain()["flops"].sum() == 2 * x[:, 0].numel() * layer.weight.count_nonzero()


def onnx_case(rng):
    """An operator, its constant inputs and its attributes."""
    rules = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    scales = np.float32([1, 1, rng.choice([2, 3]), rng.choice([1, 2, 4])])
    for mode in ("nearest", "linear"):
        rounding = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        rule = {"coordinate_transformation_mode": rng.choice(rules), "nearest_mode": rounding}
        yield "Resize", [None, scales], {"mode": mode, **rule}
    yield "Resize", [None, None, np.int64([1, 4, 11, 5])], {"mode": "linear"}
    yield "Pad", [np.int64([0, 0, 1, 2, 0, 0, 2, 0])], {"mode": rng.choice(["reflect", "edge"])}
    yield "ReduceMean", [], {"axes": [-1, 2], "keepdims": 0}
    yield "DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}
    yield "Split", [np.int64([1, 3])], {"axis": 1}
    weights = [torch.randn(4, 3, 3, 4).numpy(), torch.randn(3).numpy()]
    yield "ConvTranspose", weights, {"strides": [2, 2], "pads": rng.choices(range(3), k=4)}


def test_moves_agree_with_onnxruntime(target, tmp_path):
    rng = random.Random(target)
    x, constants = picture(rng, 2)[:1].numpy(), {"w": torch.randn(4, 2, 1, 1).numpy()}
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    for n, (op, inputs, attributes) in enumerate(onnx_case(rng)):
        names = ["" if value is None else f"c{n}.{k}" for k, value in enumerate(inputs)]
        constants |= {name: value for name, value in zip(names, inputs, strict=True) if name}
        results = [f"r{n}.{k}" for k in range(1 + (op == "Split"))]
        nodes.append(helper.make_node(op, ["y", *names], results, **attributes))
    declare = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    graph = helper.make_graph(
        nodes,
        "moves",
        [declare("x", shape=x.shape)],
        [declare(name, shape=None) for node in nodes[1:] for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (path := tmp_path / "moves.onnx").write_bytes(model.SerializeToString())
    fast = cocolab.compile(path, x, target=target)
    wanted = onnxruntime.InferenceSession(path).run(None, {"x": x})
    for pair in zip(fast(x), wanted, strict=True):
        assert_matches(*map(torch.from_numpy, pair))
    assert "torch" not in kernels(fast)


def layer(given, made, taps=3, stride=1, groups=1, then=nn.ReLU):
    convolution = nn.Conv2d(given, made, taps, stride, taps // 2, groups=groups)
    return nn.Sequential(convolution, nn.BatchNorm2d(made), then())


def u_net():
    def forward(m, x):
        top = m.top(x)
        middle = m.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(m.bottom(F.max_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return m.last(torch.cat([top, m.up(torch.cat([middle, bottom], 1))], 1))

    parts = {"top": layer(3, 4), "middle": layer(4, 8), "bottom": layer(8, 8), "last": layer(8, 2)}
    return Lambda(forward, up=nn.ConvTranspose2d(16, 4, 2, 2), **parts), (3, 56, 56)


def yolo_neck():
    def forward(m, x):
        fine = m.fine(x)
        coarse = F.interpolate(m.coarse(fine), scale_factor=2)
        left, right = m.mix(torch.cat([coarse, fine], 1)).chunk(2, 1)
        return m.last(torch.cat([left, right, right + m.inner(right)], 1))

    silu = partial(layer, then=nn.SiLU)
    parts = {"fine": silu(3, 8), "coarse": silu(8, 8, 3, 2), "mix": silu(16, 8, 1)}
    return Lambda(forward, inner=silu(4, 4), last=silu(12, 4, 1), **parts), (3, 40, 40)


def squeeze_and_excite():
    def forward(m, x):
        y = m.expand(x)
        y = y * m.gate(y)
        return x + m.project(y * m.linear(y.mean((2, 3))).sigmoid()[:, :, None, None])

    expand = nn.Sequential(layer(4, 24, 1, then=nn.Hardswish), layer(24, 24, 5, 1, 24, nn.SiLU))
    gate = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), layer(24, 6, 1), layer(6, 24, 1, then=nn.Hardsigmoid)
    )
    parts = {"linear": nn.Linear(24, 24), "project": layer(24, 4, 1, then=nn.Identity)}
    return Lambda(forward, expand=expand, gate=gate, **parts), (4, 14, 14)


def generator():
    def up(given, made, *window):
        return nn.ConvTranspose2d(given, made, 4, *window), nn.BatchNorm2d(made), nn.ReLU()

    last = nn.ConvTranspose2d(4, 3, 4, 2, 1)
    return nn.Sequential(*up(10, 8), *up(8, 4, 2, 1), last, nn.Tanh()), (10, 1, 1)


@pytest.mark.parametrize("network", [u_net, yolo_neck, squeeze_and_excite, generator])
def test_whole_networks_stay_in_tiles(network):
    model, shape = network()
    x = torch.randn(17, *shape)
    fast = cocolab.compile(with_statistics(model), x[:1])
    assert "torch" not in kernels(fast)
    plan = fast.build.plan
    conversions = sum(isinstance(plan.kernels[n], Move) for n in plan.steps[:, 0])
    # On 16 lanes the U-Net's second pool meets tiles of 7x7, so its bottom takes another grid.
    regrids = 2 if network is u_net and plan.target.lanes == 16 else 0
    shuffles = sum("pixel_shuffle" in row.op + row.fused for row in fast.explain().itertuples())
    assert conversions <= 2 + regrids + shuffles  # in and out
    assert_matches(fast(x), model(x))


@pytest.mark.parametrize("shape", [(1, 2, 3, 16 * 17), (2, 3, 70, 128), (16, 2, 2, 19)])
def test_plain_rows_go_into_tiles_and_back_by_transposes(shape, target):
    layer, x = nn.Conv2d(shape[1], 3, 1), torch.randn(shape)
    fast = cocolab.compile(layer, x, target=target)
    assert_matches(fast(x), layer(x))
    if shape[3] > 19:
        program = lower(fast.graph, fast.flags).program
        moves = [x.arguments for x in program if isinstance(getattr(x, "kernel", None), Move)]
        assert {Chunk(*row).block for move in moves for row in move.chunks} == {Block.SQUARE}
