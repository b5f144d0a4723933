"""int8 convolutions, held to integer arithmetic in numpy."""

import random
import re
from dataclasses import replace
from operator import call

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.cpu import backend
from cocolab.graph.windows import Window
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.convolution.methods import methods_for
from cocolab.kernels.convolution.winograd.integer_method import IntegerWinogradMethod
from cocolab.kernels.jit import machine_code
from cocolab.kernels.targets import target_named
from cocolab.tuning.space import Space
from tests.emulation import needs_emulator, run_emulated
from tests.support import Lambda, with_patterns

CASES = [
    *(("dense", "dense"), ("fkw", "squares"), ("csr", "channels")),
    *(("block", "gather"), ("block", "channels")),
    *(("dense", "winograd_int16"), ("fkw", "winograd_int16"), ("dense", "depthwise_int8")),
    *(("dense", "broadcast"), ("dense", "stem")),
]
JUMPS = r"(?m)^\.?LBB\w+:|^\s+(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*$"
ENDINGS = "nothing", "residual", "pool"
SIDES = [2, 3, 5, 7, 8, 13, 14, 17, 31]
pytestmark = pytest.mark.usefixtures("kernels_alone")


def with_codes(layer, storage, rng):
    """Whole numbers up to 127 times a power of two for each filter, so that nothing is rounded."""
    if storage == "fkw":
        with_patterns(layer, entries=rng.choice([2, 4, 4, 6]), seed=rng.randrange(9))
    kept = layer.weight != 0
    if storage in ("block", "csr"):
        height = 4 if storage == "block" else 1
        chosen = torch.rand_like(layer.weight)[::height] < rng.choice([0.1, 0.5])
        kept = chosen.repeat_interleave(height, dim=0)[: len(kept)]
    codes = (torch.randint(-200, 200, kept.shape).clamp(-127, 127) * kept).flatten(1)
    largest = codes.abs().argmax(1, keepdim=True)
    codes.scatter_(1, largest, 127 * codes.gather(1, largest).sign())
    scales = 2.0 ** torch.randint(-9, -5, (len(codes), 1))
    layer.weight.data = (codes * scales).view(kept.shape)
    return codes.view(kept.shape).numpy(), scales.numpy()[..., None]


def integer_sums(x, levels, codes, layer):
    """ONNX's QuantizeLinear and ConvInteger, but that the codes are rounded only once."""
    steps = np.rint(x.double().numpy() * np.float32(1 / levels.scale) + levels.zero_point)
    inputs = np.clip(steps, 0, 255).astype(np.int64) - levels.zero_point
    padded = np.pad(inputs, [(0, 0), (0, 0), *((side, side) for side in layer.padding)])
    (down, across), (row_gap, col_gap) = layer.stride, layer.dilation
    reach = (codes.shape[2] - 1) * row_gap + 1, (codes.shape[3] - 1) * col_gap + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))
    windows = windows[:, :, ::down, ::across, ::row_gap, ::col_gap]
    parts = zip(np.split(windows, layer.groups, 1), np.split(codes, layer.groups), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], axis=1)


def assert_exact(found, wanted, unit, size):
    """Within float32's rounding of the scaling, and in any case to half a unit of the sum."""
    error = np.abs(found.numpy() - wanted)
    assert (error <= 4e-7 * size).all()
    assert (error < np.maximum(unit / 2, 2.0**-22 * size)).all()


def with_any_schedule(method, rng, monkeypatch):
    """From all that the tuner may try."""

    def pick(gene, _, options):
        quick_to_generate = options[:2] if gene == "unroll" else options
        return method if gene == "method" else rng.choice(quick_to_generate)

    def schedule(task):  # a flag that names the format would rule out other methods
        return Space(replace(task, methods=("any",))).settle(task.default, pick)

    monkeypatch.setattr(backend, "stored_schedule", schedule)


def any_layer(rng, storage, method):
    if method == "winograd_int16":
        padding = rng.choice([1, 1, (2, 1)])
        return nn.Conv2d(rng.choice([1, 6, 16, 35]), rng.choice([1, 5, 8, 19]), 3, 1, padding)
    if method == "stem":
        return nn.Conv2d(
            3, rng.choice([5, 16]), rng.choice([3, 7, (4, 5)]), 2, rng.choice([3, (3, 4)])
        )
    groups = 1 if method == "broadcast" else rng.choice([1, 1, 1, 2])
    taps = (3, 3) if storage == "fkw" else rng.choice([(1, 1), (1, 1), (3, 3), (2, 5)])
    channels = groups * rng.choice([2, 3, 5, 6, 7, 16, 70, 301])
    filters = rng.choice([1, 5, 8, 19]) if groups == 1 else 8 * rng.choice([1, 3])
    if method == "broadcast":
        channels, filters = rng.choice([64, 70, 133]), rng.choice([5, 19, 64, 77])
    if method == "depthwise_int8":
        groups = channels = rng.choice([2, 7, 16])
        filters, taps = groups * rng.choice([1, 1, 3]), rng.choice([(3, 3), (2, 5)])
    stride, dilation = rng.choice([1, 1, 2, (1, 3)]), rng.choice([1, 1, 1, (2, 1)])
    padding = rng.choice([0, 0, 1]) if taps == (1, 1) else rng.choice([2, (2, 3)])
    return nn.Conv2d(channels, filters, taps, stride, padding, dilation, groups)


def check_convolution(rng, storage, method, target, run=call, endings=ENDINGS):
    layer = any_layer(rng, storage, method)
    codes, scales = with_codes(layer, storage, rng)
    x = torch.randn(rng.choice([1, 1, 2]), layer.in_channels, *rng.choices(SIDES, k=2))
    sample = rng.choice([x.relu(), x, x - 1, -x.relu()]) / 3  # so that much of x saturates
    shape, ending = layer(x).shape, rng.choice(endings)
    ending = "nothing" if ending == "pool" and min(shape[2:]) < 2 else ending
    after = {
        "nothing": lambda y: y,
        "residual": lambda y, other: (y + other).clamp(-1, 6),
        "pool": lambda y: torch.max_pool2d(y.relu(), 2),
    }[ending]
    others = [torch.randn(shape)] * (ending == "residual")
    model = Lambda(lambda m, x, *others: after(m.layer(x), *others), layer=layer)
    flags = {"storage": storage, "target": target, "threads": rng.choice([1, 2, 3])}
    data = {"inputs_0": sample, "inputs_1": others[0]} if others else sample
    fast = cocolab.compile(
        model, (x, *others), precision="int8", data=data, simplify=False, **flags
    )
    levels = fast.layers[0].levels
    assert (fast.layers[0].storage, fast.layers[0].schedule.method) == (storage, method)
    assert ((x / levels.scale).abs() > 255).any()
    unit, bias = scales * np.float32(levels.scale), layer.bias.detach().numpy()[:, None, None]
    products = integer_sums(x, levels, codes, layer) * unit.astype(np.float64)
    wanted = after(torch.from_numpy(products + bias), *others).numpy()
    size = np.abs(products).max(axis=(2, 3), keepdims=True) + np.abs(bias) + 6 * len(others)
    assert_exact(run(fast, x, *others), wanted, unit, size)


@pytest.mark.parametrize(
    ("dot_target", "seed"), [("host", 0), ("host", 1), ("avx512-vnni", 0)], indirect=["dot_target"]
)
@pytest.mark.parametrize(("storage", "method"), CASES)
def test_convolution(storage, method, seed, dot_target, monkeypatch):
    rng = random.Random(f"{storage} {method} {seed} {dot_target}")
    with_any_schedule(method, rng, monkeypatch)
    check_convolution(rng, storage, method, dot_target)


@needs_emulator
@pytest.mark.parametrize(("storage", "method"), CASES)
def test_sdot_under_emulation(storage, method, tmp_path, monkeypatch):
    def emulated(fast, x):
        return run_emulated(fast.build.plan, x, tmp_path)

    rng = random.Random(storage + method)
    with_any_schedule(method, rng, monkeypatch)
    check_convolution(rng, storage, method, "neon-dot", emulated, endings=["nothing", "pool"])


def pointwise(weight, data, **flags):
    layer = nn.Conv2d(*weight.shape[::-1], 1, bias=False)
    layer.weight.data = weight[..., None, None]
    return cocolab.compile(layer, data, precision="int8", data=data, **flags)


def test_the_largest_products_do_not_saturate_their_sums(dot_target):
    x = torch.ones(1, 64, 4, 4)
    fast = pointwise(torch.tensor([[127.0], [-127.0]]).repeat(1, 64), x, target=dot_target)
    sums = fast(2 * x)[0, :, 0, 0] / fast.layers[0].levels.scale
    assert sums.round().tolist() == [64 * 255 * 127, -64 * 255 * 127]


@pytest.mark.parametrize("channels", [114, 116])
def test_winograd_is_exact_as_far_as_it_is_offered(channels, dot_target, monkeypatch):
    """Its sums wrap round, and the result must fit 25 bits."""
    monkeypatch.setattr(IntegerWinogradMethod, "time", lambda *_: 0)
    layer, x = nn.Conv2d(channels, 2, 3, bias=False), torch.ones(1, channels, 18, 34)
    layer.weight.data = torch.tensor([127.0, -127.0]).view(2, 1, 1, 1).repeat(1, channels, 3, 3)
    fast = cocolab.compile(layer, x, precision="int8", data=x, target=dot_target)
    (scheduled,) = fast.layers
    assert scheduled.schedule.method == "winograd_int16"
    assert (IntegerWinogradMethod().sides(scheduled) == [2]) == (channels * 9 * 255 * 127 >= 2**25)
    found = fast(2 * x).double()
    wanted = layer.double()(255 * x.double()) * scheduled.levels.scale
    torch.testing.assert_close(found, wanted, rtol=2e-7, atol=0)


def test_ties_go_to_the_even_code_and_all_else_saturates(dot_target, monkeypatch):
    monkeypatch.setattr(
        "cocolab.compiler.calibration.calibrating.best_range", lambda _: (-3.0, 252.0)
    )
    given = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, -3.6, 252.6, 1e30, -1e30, torch.inf, torch.nan]
    x = torch.tensor(given).expand(1, 8, 1, -1)
    fast = pointwise(127 * torch.eye(8), torch.ones_like(x), target=dot_target, storage="dense")
    assert (fast(x)[0, 3, 0] / 127).tolist() == [-3, -1, -1, 1, 1, 3, -3, 252, 252, -3, 252, -3]


@pytest.mark.parametrize(
    ("name", "dot"),
    [
        ("avx512-vnni", r"\tvpdpbusd.*zmm"),
        ("avx2-vnni", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("neon-dot", r"sdot\s.*\.4s"),
        ("avx512", r"vpmaddwd.*zmm"),
        ("avx2", r"vpmaddwd.*ymm"),
    ],
)
def test_inner_loops_are_dot_products_with_no_spill(name, dot):
    target = target_named(name)
    for storage, taps in [("dense", 1), ("block", 1), ("fkw", 3)]:
        shapes = (64, 64, taps, taps), (1, 64, 40, 40), (Window(taps),) * 2
        layer = Layer("", storage, *shapes, (), 0, False, None, False, name, (12, 12))
        layer = replace(layer, dot=target.dot)
        for method in methods_for(layer, ()):
            tiles = method.tiles(layer, target)
            largest = max(tiles, key=lambda tile: tile.rows * tile.cols * tile.filters)
            kernel = method.kernel(layer, largest)
            kernel = kernel if method.name == "broadcast" else replace(kernel, uneven=False)
            text = machine_code.assembly(kernel, target)
            loop = max(re.split(JUMPS, text), key=lambda block: len(re.findall(dot, block)))
            assert len(re.findall(dot, loop)) == kernel.sums >= 8
            assert not re.search(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\bq\d+, \[sp", loop)
