"""Tensors that stay codes from one int8 layer to the next."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from cocolab.compiler.cpu import backend
from cocolab.compiler.flags import Flags
from cocolab.compiler.passes.quantise.ranges import Range, Ranges, calls_by_site
from cocolab.compiler.stages import optimise
from cocolab.graph import capture
from cocolab.kernels.convolution.int8.broadcast import IntegerBroadcastMethod
from cocolab.kernels.operators.loop import Loop
from cocolab.kernels.operators.rounding import Round
from cocolab.tuning.space import Space
from tests.emulation import needs_emulator, run_emulated
from tests.support import Lambda

STEP, ZERO_POINT = 1 / 8, 40


def whole(layer):
    """Weights that are codes already, on a scale that keeps every float exact."""
    codes = torch.randint(-127, 128, layer.weight.shape)
    codes[:, 0, 0, 0] = 127
    layer.weight.data = codes * 2.0 ** -(9 if codes[0].numel() > 20 else 7)
    layer.bias.data = torch.randint(-8, 9, layer.bias.shape) / 4
    return layer


def gains_of(channels):
    return 2.0 ** -(torch.arange(channels) % 2)


def network(channels):
    """A stem, a pool, a residual block, and a depthwise, a grouped and a last layer."""
    layers = {
        "stem": nn.Conv2d(3, channels, 3, padding=1),
        "inner": nn.Conv2d(channels, 5, 1),
        "outer": nn.Conv2d(5, channels, 3, padding=1),
        "depthwise": nn.Conv2d(channels, channels, 3, 2, 1, groups=channels),
        "grouped": nn.Conv2d(channels, 8, 1, groups=2),
        "last": nn.Conv2d(8, 3, 3, padding=1),
    }
    for name, layer in layers.items():
        whole(layer)
        if name == "inner":  # the channels' gains are in its weights
            layer.weight.data *= gains_of(channels).view(-1, 1, 1)

    def forward(m, x, rounded=lambda x, gains=1: x):
        x = torch.max_pool2d(m.stem(rounded(x)), 3, 2, 1)
        x = rounded(x, gains_of(channels).view(-1, 1, 1))
        x = (m.outer(rounded(m.inner(x).relu())) + x).clamp(-2, 6)
        return m.last(rounded(m.grouped(rounded(m.depthwise(rounded(x)).relu()))))

    return Lambda(forward, **layers), forward


def rounded(x, gains=1):
    codes = (x * gains / STEP + ZERO_POINT).round().clamp(0, 255)
    return (codes - ZERO_POINT) * STEP / gains


def built(model, x, **settings):
    flags = Flags(**settings)
    graph, ends = (
        optimise(capture(model, x), flags),
        (-ZERO_POINT * STEP, (255 - ZERO_POINT) * STEP),
    )
    layers = []
    for site, (node,) in calls_by_site(graph).items():
        filters, channels = graph.types[node.inputs[1]].shape[:2]
        gains = tuple(gains_of(channels).tolist()) if site.layer == "inner" else ()
        layers.append(Range(site, *ends, (0.0,) * filters, gains, serves_residuals=True))
    cpu = backend.Cpu(replace(flags, precision="int8"))
    return cpu, cpu.build(graph, None, Ranges(tuple(layers)), None)


def answer(cpu, build, x):
    (source,), (result,) = build.graph.inputs, build.graph.output_names
    return cpu.runner(build).run({source.name: x})[result]


@pytest.mark.parametrize("seed", range(2))
def test_codes_pass_between_layers_under_any_schedule(seed, dot_target, monkeypatch):
    rng = random.Random(f"{seed} {dot_target}")

    def pick(gene, _, options):
        return rng.choice(options[: 1 if gene == "unroll" else None])

    monkeypatch.setattr(backend, "stored_schedule", lambda t: Space(t).settle(t.default, pick))
    monkeypatch.setattr(backend, "stored_grid", lambda task: rng.choice(task.grids))
    model, forward = network(rng.choice([6, 8, 10]))
    x = 3 * torch.randn(rng.choice([1, 2]), 3, *rng.choices([9, 16, 35], k=2))
    storage = "csr" if seed else "auto"  # a lone filter cannot fill a word
    cpu, build = built(model, x, target=dot_target, storage=storage, threads=rng.choice([1, 3]))
    assert {row.precision for row in build.rows if row.op == "conv2d"} == {"int8"}
    assert torch.equal(answer(cpu, build, x), forward(model, x, rounded))


def test_filters_across_the_lanes_read_tiles_that_the_stride_does_not_divide(
    dot_target, monkeypatch
):
    monkeypatch.setattr(IntegerBroadcastMethod, "time", lambda *_: 0)
    layers = {"first": nn.Conv2d(3, 70, 1), "halving": nn.Conv2d(70, 67, 3, 2, 1)}
    layers |= {"adding": nn.Conv2d(67, 67, 1), "last": nn.Conv2d(67, 3, 3, padding=1)}

    def forward(m, x, rounded=lambda x: x):
        x = rounded(m.halving(rounded(m.first(rounded(x)))))
        return m.last(rounded((m.adding(x) + x).relu()))

    layers = {name: whole(layer) for name, layer in layers.items()}
    model, x = Lambda(forward, **layers), 3 * torch.randn(2, 3, 28, 27)
    cpu, build = built(model, x, target=dot_target, threads=3)
    assert [layer.schedule.method for layer in build.layers[1:]] == ["broadcast"] * 3
    assert [row.steps for row in build.rows[1:3]] == [2, 2]  # a step for each sample, and no more
    assert torch.equal(answer(cpu, build, x), forward(model, x, rounded))


@pytest.mark.parametrize("dot_target", ["avx512"], indirect=True)
def test_each_size_of_picture_takes_its_own_grid(dot_target):
    layers = {"stem": nn.Conv2d(3, 64, 3, 2, 1), "large": nn.Conv2d(64, 64, 3, padding=1)}
    layers |= {"halving": nn.Conv2d(64, 16, 3, 2, 1), "small": nn.Conv2d(16, 8, 3, padding=1)}

    def forward(m, x, rounded=lambda x: x):
        for name in layers:
            x = getattr(m, name)(rounded(x))
        return x

    model = Lambda(forward, **{name: whole(layer) for name, layer in layers.items()})
    x = 3 * torch.randn(1, 3, 112, 112)
    cpu, build = built(model, x, target=dot_target, threads=2)
    assert [layer.tile for layer in build.layers] == [(7, 28), (7, 28), (7, 7), (7, 7)]
    assert torch.equal(answer(cpu, build, x), forward(model, x, rounded))


def test_only_the_input_is_rounded_by_a_step_of_its_own():
    (model, _), x = network(8), torch.randn(1, 3, 32, 32)
    _, build = built(model, x)
    kernels = [build.plan.kernels[number] for number in build.plan.steps[:, 0]]
    assert sum(isinstance(kernel, Round) for kernel in kernels) == 1


@pytest.mark.parametrize("samples", [1, 3, 16])
def test_a_loop_writes_codes(samples, dot_target):
    """Its operands are a picture, a number for each channel, and one for each sample too."""

    def forward(m, x, rounded=lambda x, gains=1: x):
        x = m.stem(rounded(x))
        gate = nn.functional.adaptive_max_pool2d(x, 1).clamp(0, 2).floor()
        x = (x.clamp(-4, 4) * m.scale).abs() * gate - x.floor()
        return m.inner(rounded(x, gains_of(7).view(-1, 1, 1)))

    layers = {"stem": whole(nn.Conv2d(3, 7, 3)), "inner": whole(nn.Conv2d(7, 5, 3, padding=1))}
    layers["inner"].weight.data *= gains_of(7).view(-1, 1, 1)
    model = Lambda(forward, **layers, scale=nn.Parameter(torch.arange(7.0).view(-1, 1, 1) / 4))
    x = torch.randn(samples, 3, 13, 11)
    cpu, build = built(model, x, target=dot_target, threads=2)
    assert any(isinstance(kernel, Loop) and kernel.dot for kernel in build.plan.kernels)
    assert torch.equal(answer(cpu, build, x), forward(model, x, rounded))


@pytest.mark.parametrize("lanes_hold_filters", [False, True])
def test_an_activation_comes_after_the_clamp_and_before_the_codes(lanes_hold_filters, monkeypatch):
    monkeypatch.setattr(IntegerBroadcastMethod, "time", lambda *_: 1e12 * (not lanes_hold_filters))
    layers = {"first": nn.Conv2d(66, 18, 1), "last": nn.Conv2d(18, 3, 1)}

    def forward(m, x, rounded=lambda x: x):
        return m.last(rounded(1 - m.first(rounded(x)).relu().floor() * 2))

    model = Lambda(forward, **{name: whole(layer) for name, layer in layers.items()})
    x = torch.randn(1, 66, 9, 7)
    cpu, build = built(model, x)
    assert (build.layers[0].schedule.method == "broadcast") == lanes_hold_filters
    assert [row.steps for row in build.rows if row.kernel == "loop"] == [0]
    assert torch.equal(answer(cpu, build, x), forward(model, x, rounded))


@needs_emulator
@pytest.mark.parametrize("name", ["neon", "neon-dot"])
def test_under_emulation(name, tmp_path):
    (model, forward), x = network(10), 3 * torch.randn(1, 3, 21, 18)
    _, build = built(model, x, target=name)
    assert torch.equal(run_emulated(build.plan, x, tmp_path), forward(model, x, rounded))
