"""Winograd's kernels under any schedule, grid and target, against torch's modules."""

import random
from operator import call

import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.cpu import backend
from cocolab.tuning.space import Space
from tests.emulation import needs_emulator, run_emulated
from tests.support import Lambda, assert_matches

SIDES = [2, 3, 7, 8, 14, 17, 33, 56]


@pytest.fixture(autouse=True)
def _kernels_alone(monkeypatch):
    monkeypatch.setattr("cocolab.compiler.calibration.comparison.TOLERANCE", float("inf"))
    monkeypatch.setattr(backend, "guards_for", lambda *_: {})


def with_any_schedule(method, rng, monkeypatch):
    def pick(gene, _, options):
        return (
            method if gene == "method" else rng.choice(options[: 2 if gene == "unroll" else None])
        )

    monkeypatch.setattr(backend, "stored_schedule", lambda t: Space(t).settle(t.default, pick))
    monkeypatch.setattr(backend, "stored_grid", lambda task: rng.choice(task.grids))


def any_layer(rng, square, height):
    """With zeros among its places in blocks of so many filters, or with none."""
    conv = nn.Conv2d(rng.choice([1, 6, 37]), rng.choice([1, 7, 40]), 3, 1, rng.choice([1, (2, 1)]))
    if not square:
        return conv
    layer = cocolab.WinogradConv2d.from_conv(conv, square)
    kept = torch.rand_like(layer.weight)[:: height or 1] < (
        rng.choice([0.05, 0.4]) if height else 1
    )
    layer.weight.data *= kept.repeat_interleave(height or 1, dim=0)[: conv.out_channels]
    return layer


def with_any_ending(layer, rng, endings):
    x = torch.randn(rng.choice([1, 1, 2, 16]), layer.in_channels, *rng.choices(SIDES, k=2))
    ending = rng.choice(endings)
    after = {
        "nothing": lambda y: y,
        "residual": lambda y, other: (y + other).clamp(-1, 6),
        "pool": lambda y: torch.max_pool2d(y.relu(), 2),
    }[ending]
    others = [torch.randn_like(layer(x))] * (ending == "residual")
    return Lambda(lambda m, x, *others: after(m.layer(x), *others), layer=layer), (x, *others)


def check(rng, square, height, precision, target, monkeypatch, run=call):
    method = "sparse_" * bool(height) + "winograd" + "_int16" * (precision == "int8")
    with_any_schedule(method, rng, monkeypatch)
    endings = ["nothing", "pool", "residual"][: 3 if run is call else 2]
    model, inputs = with_any_ending(any_layer(rng, square, height), rng, endings)
    flags = {"target": target, "threads": rng.choice([1, 2, 3]), "simplify": False}
    flags["storage"] = {0: "auto", 1: "csr", 4: "block"}[height]
    if precision == "int8":
        flags["data"] = {f"inputs_{n}": x for n, x in enumerate(inputs)}
        flags["data"] = flags["data"] if len(inputs) > 1 else inputs[0]
    fast = cocolab.compile(model, inputs, precision=precision, **flags)
    (layer,) = fast.layers
    assert layer.schedule.method == method
    if precision == "float32":
        return assert_matches(run(fast, *inputs), model(*inputs))
    factors, zero = (
        torch.from_numpy(layer.levels.reciprocals).view(-1, 1, 1),
        layer.levels.zero_point,
    )
    codes = (inputs[0].double() * factors + zero).round().clamp(0, 255)
    wanted = model(((codes - zero) / factors).float(), *inputs[1:])
    # U is rounded to int16, which costs far less than rounding the input to these codes did.
    size = model.layer(inputs[0]).abs().max()  # before any clamp
    assert (run(fast, *inputs) - wanted).abs().max() <= 3e-3 * size
    return None


CASES = [(0, 0), (2, 0), (4, 0), (2, 1), (4, 1), (2, 4), (4, 4)]


@pytest.mark.parametrize(("square", "height"), CASES)
def test_float32(square, height, target, monkeypatch):
    rng = random.Random(f"{square} {height} {target}")
    check(rng, square, height, "float32", target, monkeypatch)


@pytest.mark.parametrize(("square", "height"), [(4, 0), (2, 1), (4, 1), (4, 4)])
def test_int16(square, height, dot_target, monkeypatch):
    rng = random.Random(f"{square} {height} {dot_target}")
    check(rng, square, height, "int8", dot_target, monkeypatch)


def test_a_block_of_two_channels_is_one_word_in_int16():
    layer, x = cocolab.WinogradConv2d(64, 64, padding=1).eval(), torch.randn(1, 64, 16, 16)
    kept = torch.rand(16, 32, 6, 6) < 0.4
    layer.weight.data *= kept.repeat_interleave(4, dim=0).repeat_interleave(2, dim=1)
    fast = cocolab.compile(layer, x, precision="int8", data=x)
    assert fast.layers[0].schedule.method == "sparse_winograd_int16"
    ends = cocolab.compile(nn.MaxPool2d(1), x).build.plan.constants.nbytes  # into tiles and back
    assert fast.build.plan.constants.nbytes - ends < 0.65 * 2 * layer.weight.numel()


@needs_emulator
@pytest.mark.parametrize(
    ("square", "height", "precision", "name"),
    [
        *((2, 1, "float32", "neon"), (4, 1, "float32", "neon"), (4, 4, "float32", "neon")),
        *((4, 1, "int8", "neon-dot"), (2, 4, "int8", "neon")),
    ],
)
def test_neon_under_emulation(square, height, precision, name, tmp_path, monkeypatch):
    def emulated(fast, x):
        return run_emulated(fast.build.plan, x, tmp_path)

    rng = random.Random(f"{square} {height} {name}")
    check(rng, square, height, precision, name, monkeypatch, emulated)


@pytest.mark.parametrize("square", [2, 4])
def test_no_input_makes_an_output_in_int16_overflow(square):
    """The worst input for an output has each pixel at the end that its weight favours."""
    torch.manual_seed(square)
    layer = cocolab.WinogradConv2d.from_conv(nn.Conv2d(256, 2, 3, bias=False), square).eval()
    layer.weight.data *= torch.rand_like(layer.weight) < 0.5
    x = torch.zeros(1, 256, square + 2, square + 2, requires_grad=True)
    outputs = layer(x).flatten()
    worst = torch.cat(
        [torch.autograd.grad(y, x, retain_graph=True)[0] > 0 for y in outputs]
    ).float()
    fast = cocolab.compile(layer, worst[:1], precision="int8", data=worst)
    assert fast.layers[0].dot
    wanted = layer(worst)
    assert (fast(worst) - wanted).abs().max() < 0.01 * wanted.abs().max()
