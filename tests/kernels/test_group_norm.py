"""GroupNorm and instance normalisation in tiles, beside torch and ONNX Runtime."""

import random

import pytest
import torch
from torch import nn

import cocolab
from tests.compiler.onnx_models import by_onnxruntime, normal, written
from tests.support import Lambda, assert_matches, kernels_of, on_one_target_each


def norm(channels, **options):
    layer = nn.InstanceNorm2d(channels, **options)
    for weight in layer.parameters():
        weight.data.normal_()
    return layer.eval()


@on_one_target_each(9)
def test_it_matches_torch_with_whatever_is_fused_into_it(seed, target):
    rng = random.Random(seed)
    x = torch.randn(rng.choice([1, 2, 16]), 5, *(rng.choice([2, 3, 8, 13, 37]) for _ in "hw"))
    model = Lambda(
        lambda m, x: (m.last(m.conv(y := m.first(x).relu())) + y).clamp(-1, 2),
        first=norm(5, eps=0.1),
        conv=nn.Conv2d(5, 5, 3, padding=1, padding_mode="reflect"),
        last=norm(5, affine=True),
    )
    fast = cocolab.compile(model, x, target=target, threads=1 + seed % 2)
    assert_matches(fast(x), model(x))
    rows = fast.explain()
    assert list(rows[rows.kernel == "instance_norm"].fused) == ["relu", "residual clamp"]
    assert "torch" not in kernels_of(fast)


@pytest.mark.parametrize(
    ("shape", "groups", "threads"),
    [
        ((1, 12, 9, 37), 3, 1),
        ((1, 6, 90, 91), 1, 2),
        ((16, 6, 5), 2, 2),
        ((2, 4, 3, 5, 6), 2, 1),
        ((3, 4, 5, 6), 2, 1),
    ],
)
def test_groups_of_any_rank(shape, groups, threads):
    model = Lambda(
        lambda m, x: m.act(m.norm(x)), norm=nn.GroupNorm(groups, shape[1]), act=nn.PReLU(shape[1])
    )
    for weight in model.parameters():
        weight.data.normal_()
    x = torch.randn(shape) + torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    fast = cocolab.compile(model, x, threads=threads)
    assert_matches(fast(x), model(x))
    assert torch.equal(fast(x), fast.with_threads(3 - threads)(x))
    assert "group_norm" in kernels_of(fast) and "torch" not in kernels_of(fast)


def test_an_activation_costs_no_step_and_the_source_outlives_the_norm():
    model = Lambda(
        lambda m, x: m.last(m.act(m.norm(y := m.first(x))) * y.mean()) + m.act(m.norm(y + 1)),
        **{name: nn.Conv2d(4, 4, 1) for name in ("first", "last")},
        norm=nn.GroupNorm(2, 4),
        act=nn.SiLU(),
    )
    fast = cocolab.compile(model, x := torch.randn(1, 4, 9, 11))
    assert_matches(fast(x), model(x))
    assert 0 in set(fast.explain().query("fused.str.contains('silu')").steps)


@pytest.mark.parametrize(
    "body",
    [
        "y = GroupNormalization<num_groups = 2>(x, scale, shift)",
        """groups = Constant<value = int64[3] {0, 2, -1}>()
        size = Shape(x)
        grouped = Reshape(x, groups)
        normal = InstanceNormalization(grouped, inner, inner)
        back = Reshape(normal, size)
        scaled = Mul(back, column)
        y = Add(scaled, column)""",
    ],
    ids=["operator", "exported"],
)
def test_onnxs_spellings_of_groups_are_one_row(body, tmp_path):
    weights = {
        "scale": normal(6),
        "shift": normal(6),
        "inner": normal(2),
        "column": normal(6, 1, 1),
    }
    text = f"(float[1, 6, 5, 7] x) => (float[1, 6, 5, 7] y) {{ {body} }}"
    path, x = written(tmp_path, text, opset=21, **weights), normal(1, 6, 5, 7)
    fast = cocolab.compile(path, x)
    assert list(fast.explain()["kernel"]) == ["group_norm"]
    assert_matches(*map(torch.from_numpy, (fast(x), by_onnxruntime(path, {"x": x})[0])))


def test_a_plane_far_from_zero_keeps_its_variance():
    x, model = torch.randn(1, 2, 300, 301) + 1000, norm(2)
    found = cocolab.compile(model, x)(x)
    torch.testing.assert_close(found.double(), model(x.double()), rtol=0, atol=1e-3)


def test_a_nan_spoils_its_own_plane_alone():
    x, model = torch.randn(2, 3, 9, 11), norm(3)
    x[1, 2, 4, 5] = torch.nan
    assert_matches(cocolab.compile(model, x)(x), model(x))


@pytest.mark.parametrize("flags", [{"fast_math": False}, {"vectorize": False}])
def test_torch_runs_it_under_flags_that_ask_for_that(flags):
    x, model = torch.randn(1, 3, 9, 11), norm(3, affine=True)
    assert torch.equal(cocolab.compile(model, x, **flags)(x), model(x))


def test_running_statistics_are_not_the_pictures_own():
    x, model = torch.randn(1, 3, 9, 11) + 2, norm(3, track_running_stats=True)
    assert_matches(cocolab.compile(model, x)(x), model(x))


def test_onnxs_has_the_same_kernel(tmp_path):
    x, path = torch.randn(1, 3, 9, 11), tmp_path / "norm.onnx"
    torch.onnx.export(norm(3, affine=True), (x,), path, input_names=["x"], verbose=False)
    fast = cocolab.compile(path, x)
    assert kernels_of(fast) == {"instance_norm"}
    assert_matches(fast(x), torch.from_numpy(by_onnxruntime(path, {"x": x.numpy()})[0]))
