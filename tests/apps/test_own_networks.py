"""Users' networks that take only some sizes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab import apps
from tests.support import Lambda, kernels_of

RGB = np.random.default_rng(0).integers(16, 236, (22, 38, 3), np.uint8)


def only_for_multiples_of(multiple, x):
    """Like a U-Net, it adds what it has halved and doubled again. Here that adds nothing."""
    coarse = functional.interpolate(functional.max_pool2d(x, multiple), scale_factor=multiple)
    return x + coarse.clamp(max=0)


def as_file(function, shape, folder):
    path = folder / "own.coco"
    cocolab.compile(Lambda(lambda _, x: function(x)), torch.zeros(shape)).save(path)
    return path


@pytest.mark.parametrize(("name", "zoom"), [("style", 1), ("colour", 1), ("super-resolution", 2)])
def test_a_network_gets_sides_that_it_can_halve(name, zoom):
    def network(_, x):
        return functional.interpolate(only_for_multiples_of(32, x), scale_factor=zoom)

    grey = RGB[..., :1].repeat(3, 2)
    made = apps.load(name, model=Lambda(network)).process(grey)
    assert np.array_equal(made, grey.repeat(zoom, 0).repeat(zoom, 1))


def test_a_file_of_one_odd_size_enlarges_video(tmp_path):
    def tripled(x):
        return functional.interpolate(x.reshape(1, 1, 17, 15), scale_factor=3)

    app = apps.load("super-resolution", model=as_file(tripled, (1, 1, 17, 15), tmp_path))
    chroma = np.full((11, 19), 90, np.uint8)
    made = app.process(apps.Yuv(RGB[..., 0], chroma, chroma))
    assert np.array_equal(made.y, RGB[..., 0].repeat(3, 0).repeat(3, 1))
    assert np.array_equal(made.u, np.full((33, 57), 90))


def test_a_file_whose_result_has_one_size_gets_the_size_that_it_states(tmp_path):
    path = as_file(lambda x: functional.interpolate(x, (48, 48)), (1, 3, 24, 24), tmp_path)
    made = apps.load("super-resolution", model=path).process(RGB)
    assert np.array_equal(made, RGB.repeat(2, 0).repeat(2, 1))


@pytest.mark.filterwarnings("ignore")  # the old exporter's, which made most published files
def test_an_onnx_file_keeps_its_kernels_and_can_be_exported(tmp_path):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.InstanceNorm2d(4), nn.Upsample(scale_factor=2)
    model, path = nn.Sequential(*layers, nn.Conv2d(4, 3, 1)).eval(), tmp_path / "own.onnx"
    free = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    torch.onnx.export(model, (torch.zeros(1, 3, 8, 8),), path, dynamo=False, **free)
    app, rgb = apps.load("style", model=path), RGB[:20, :36]
    wanted = model(torch.tensor(rgb).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
    assert np.abs(app.process(rgb) - 255 * wanted.detach().clamp(0, 1).numpy()).max() < 0.6
    assert "instance_norm" in kernels_of(app.compiled(rgb)) and app.profile(rgb)["network"] > 0
    assert app.compiled(rgb).export(tmp_path / "exported")


def test_scale_is_refused_for_weights_whose_white_is_known():
    with pytest.raises(cocolab.Error, match="white at 1"):
        apps.load("style", scale=255)
