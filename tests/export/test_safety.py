"""An export refuses inputs that it cannot carry, and outlives a failed export."""

import math
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.export.weights_header import WeightsHeader
from tests.compiler.test_guarded_inputs import marked, winograd_layer
from tests.export.support import answer, call, link, on_x86_linux, succeed
from tests.support import assert_matches

pytestmark = on_x86_linux


def assert_refused(folder, program, x):
    x.numpy().tofile(folder / "given")
    done = call(folder, *program, "--runs", "0", "--input", "given")
    assert done.returncode == 1 and "An input holds NaN, infinity, a fill value" in done.stderr


def test_winograd_refuses_what_it_cannot_carry_and_nothing_else(tmp_path):
    layer, x, fast = winograd_layer()
    fast.export(tmp_path)
    program = link(tmp_path)
    for value in (1e20, -3.4e38, math.nan, -99999):
        assert_refused(tmp_path, program, marked(x, value))
    for given in (0 * x, 1e6 * x, 255.0 * (x > 2), marked(x, 101_325, np.s_[:, 0])):
        assert_matches(*answer(tmp_path, program, [given], wanted := layer(given)), wanted)


def test_int8_holds_each_channel_to_its_own_range(tmp_path):
    torch.manual_seed(0)
    units = torch.tensor([20_000.0] + [0.01] * 16).view(17, 1, 1)
    layer, data = nn.Conv2d(17, 32, 1).eval(), torch.rand(8, 17, 7, 7) * units
    fast = cocolab.compile(layer, x := data[:1], precision="int8", data=data)
    assert set(fast.explain()["precision"]) == {"int8"}
    fast.export(tmp_path)
    program = link(tmp_path)
    succeed(tmp_path, *program, "--runs", "0")
    assert_matches(*answer(tmp_path, program, [x], x := fast(x)), x)
    assert_refused(tmp_path, program, marked(data[:1], -9999, (0, 5, 2, 2)))
    assert_refused(tmp_path, program, marked(data[:1], math.nan, (0, -1, -1, -1)))


def test_a_network_of_halves_takes_floats(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 4).eval().half(), torch.randn(1, 8)
    cocolab.compile(layer, x.half()).export(tmp_path)
    wanted = layer.float()(x)
    assert_matches(*answer(tmp_path, link(tmp_path), [x], wanted), wanted)


@pytest.mark.parametrize("shapes", [(256, 256, 1), (8, 4, 4096)], ids=["weights", "sample"])
def test_an_export_that_fills_the_disk_leaves_the_first_one_running(shapes, tmp_path):
    torch.manual_seed(0)
    resource = pytest.importorskip("resource")
    features, outputs, batch = shapes
    cocolab.compile(nn.Linear(4, 4).eval(), torch.randn(1, 4)).export(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    second = cocolab.compile(nn.Linear(features, outputs).eval(), torch.randn(batch, features))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(cocolab.Error, match="Cannot write"):
            second.export(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    succeed(tmp_path, *link(tmp_path), "--runs", "0")


def test_weights_of_version_1_are_whole_and_known_as_another_exports(tmp_path):
    sample = Path(__file__).parents[1] / "formats" / "export-version-1.weights"
    contents, layer = sample.read_bytes(), nn.Linear(2, 1).eval()
    magic, version, checksum, export_id, size = struct.unpack_from("<8sIIQQ", contents)
    weights = contents[-size:]
    heading = WeightsHeader.of(weights, "")._replace(export_id=export_id)
    assert heading == (magic, version, checksum, export_id, size)
    assert heading.packed() + weights == contents
    assert set(range(1, 9)) <= set(np.frombuffer(weights, np.float32).tolist())
    cocolab.compile(layer, torch.ones(1, 2)).export(tmp_path)
    assert "another export" in call(tmp_path, *link(tmp_path), "--weights", sample).stderr
