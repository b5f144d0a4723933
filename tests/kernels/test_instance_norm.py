"""Instance normalisation in tiles, beside torch and ONNX Runtime."""

import random

import pytest
import torch
from torch import nn

import cocolab
from tests.compiler.onnx_models import by_onnxruntime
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
