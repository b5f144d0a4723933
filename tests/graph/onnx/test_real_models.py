"""Whole networks match ONNX Runtime at every stage, and end no larger than the rivals'."""

import os
import warnings
from pathlib import Path

import onnx
import pytest
import torch

import cocolab
from cocolab.explore.rewrites.examples import example_of
from cocolab.measure.agreement import check_answer
from figures.simplifiers import by_onnxruntime, encoder, export, measure
from tests.support import with_statistics

APPS = ["super_resolution", "mosaic_nc8_256x256", "mosaic_nc16_256x256_onnxjs013"]
EXPORTS = ["encoder dynamo", "encoder script", "fashion-vgg dynamo", "resnet18 script"]


@pytest.fixture(scope="module", params=APPS + EXPORTS)
def path(request, tmp_path_factory):
    if request.param in APPS:
        path = Path(os.environ.get("COCOLAB_DATA", ""), "onnx-apps", f"{request.param}.onnx")
        return path if path.is_file() else pytest.skip("needs onnx-apps under $COCOLAB_DATA")
    name, exporter = request.param.split()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # that it is untrained
        network = encoder(2, 16) if name == "encoder" else cocolab.load_model(name)
    shape = {"encoder": (5, 16), "fashion-vgg": (1, 28, 28), "resnet18": (3, 32, 32)}[name]
    path = tmp_path_factory.mktemp("models") / f"{name}.onnx"
    return export(
        with_statistics(network), torch.randn(2, *shape), path, dynamo=exporter == "dynamo"
    )


def test_every_stage_matches_onnxruntime(path, tmp_path):
    inputs = {name[1:]: x.numpy() for name, x in example_of(path, None, None).inputs.items()}
    wanted = by_onnxruntime(onnx.load(path), inputs)
    graph = cocolab.simplify(path, fast_math=True)
    graph.to_onnx(tmp_path / "out.onnx")
    stages = {
        "the imported module": cocolab.load_model(path)(*map(torch.from_numpy, inputs.values())),
        "the exact graph": cocolab.simplify(path)(**inputs),
        "the fast-math graph": graph(**inputs),
        "the compiled file": cocolab.compile(path, inputs, threads=1)(**inputs),
        "the export": by_onnxruntime(onnx.load(tmp_path / "out.onnx"), inputs),
    }
    assert max(check_answer(stage, found, wanted) for stage, found in stages.items()) < 1e-4


def test_no_rival_leaves_less(path):
    counts = measure(path)
    for rival in ("onnxsim", "onnxslim"):
        assert all(map(int.__le__, counts["cocolab"], counts[rival])), counts
