"""The commands, comparisons and the workbench on ONNX files."""

import numpy as np
import pytest
import torch
from PIL import Image

import cocolab
from cocolab.cli import main
from tests.zoo.onnx_models import classifier, write

pytestmark = pytest.mark.filterwarnings("ignore::cocolab.errors.CocolabWarning")

# Its mean runs over the batch too, so a batch must be run a sample at a time.
PAINTER = """(float[1, 1, 8, 8] grey) => (float[1, 4, 8, 8] painted) {
    mean = ReduceMean(grey)
    centred = Sub(grey, mean)
    painted = Conv<pads = [1, 1, 1, 1]>(centred, w)
}"""
TWO_RESULTS = """(float[n, 1, 8, 8] x) => (float[n, 4, 6, 6] a, float[n, 4, 6, 6] b) {
    a = Conv(x, w)
    b = Relu(a)
}"""
WEIGHTS = {"w": (4, 1, 3, 3)}
PLAIN = ("--mean", 0, "--deviation", 1)


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):
        folder = tmp_path / "pictures" / ("cat", "dog")[number // 4]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(12, 15, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "pictures"


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--threads", "1"])
    out, errors = capsys.readouterr()
    assert stop.value.code == 0, errors
    return out


def test_run_scores_a_classifier_by_its_labels(capsys, tmp_path, pictures):
    path = classifier(tmp_path / "net.onnx")
    assert "Top-1" in printed(capsys, "run", path, "--data", pictures, *PLAIN)


@pytest.mark.parametrize("text", [PAINTER, TWO_RESULTS], ids=["painter", "two results"])
def test_run_scores_other_networks_against_the_dense_one(capsys, tmp_path, pictures, text):
    out = printed(
        capsys, "run", write(tmp_path / "net.onnx", text, WEIGHTS), "--data", pictures, *PLAIN
    )
    assert "Distance from dense" in out and "Top-1" not in out


def test_bench_gives_the_rival_the_pruned_file(capsys, tmp_path):
    path = write(tmp_path / "net.onnx", TWO_RESULTS, WEIGHTS)
    out = printed(capsys, "bench", path, "--rival", "onnxruntime", "--rounds", 2)
    assert "float32[1, 1, 8, 8]" in out and "onnxruntime" in out


def test_compare_prunes_a_loaded_file(tmp_path):
    model = cocolab.load_model(write(tmp_path / "net.onnx", TWO_RESULTS, WEIGHTS))
    data = torch.randn(3, 1, 8, 8)
    rows = cocolab.compare({"net": model}, data, recipe=cocolab.Recipe(), method="magnitude")
    assert list(rows.flops) == [2 * 36 * 36, 2 * 36 * 16]
    assert rows.distance[0] == 0 < rows.distance[1]


def test_the_workbench_takes_a_files_name(tmp_path, pictures):
    path = write(tmp_path / "net.onnx", PAINTER, WEIGHTS)
    bench = cocolab.Workbench(
        str(path), str(pictures), preprocessing="imagenet", background=False, folder=tmp_path
    )
    try:
        assert bench.wait(120)
        assert list(bench.history.network) == ["net.onnx"] and bench.history.distance[0] > 0
    finally:
        bench.close()
