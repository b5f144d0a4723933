"""Published ONNX models, where they are at hand."""

import pytest
import torch

import cocolab
from tests.compiler.onnx_models import by_onnxruntime
from tests.support import assert_matches
from tests.zoo.conftest import official_site, real_data, server  # noqa: F401


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("super_resolution", (2, 1, 224, 224)),
        ("mosaic_nc8_256x256", (1, 3, 256, 256)),
        ("mosaic_nc16_256x256_onnxjs013", (1, 3, 256, 256)),
    ],
)
def test_it_matches_onnxruntime_with_its_arithmetic_in_the_plan(real_data, name, shape):  # noqa: F811
    path, x = real_data("onnx-apps") / f"{name}.onnx", torch.rand(shape)
    fast = cocolab.compile(path, x)
    (wanted,) = by_onnxruntime(path, {fast._names[0].removeprefix("%"): x.numpy()})
    assert_matches(fast(x), torch.from_numpy(wanted))
    rows = fast.explain()
    assert not {"conv2d", "add", "sub", "mul", "div"} & set(rows[rows.kernel == "torch"].op)
