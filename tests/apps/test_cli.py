import numpy as np
import pytest
from PIL import Image

from cocolab import apps
from cocolab.cli.apps import PURPOSES
from tests.apps.media.clips import assert_alike, read_clip, same, scene, write_clip


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def loaded(monkeypatch):
    """Applications change nothing. Gives the arguments that they were loaded with."""
    calls = []

    class Idle:
        process = staticmethod(same)

    monkeypatch.setattr(apps, "load", lambda name, **how: calls.append((name, how)) or Idle())
    return calls


def test_every_application_has_a_command():
    assert tuple(PURPOSES) == apps.NAMES


def test_a_video_goes_through_a_compiled_model_and_its_time_is_charted(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nmake = lambda: torch.nn.Upsample(scale_factor=2)"
    )
    write_clip(tmp_path / "in.mp4", sound=["aac"])
    options = "--model mine.py:make --size 32x32 --frames 8 --threads 1 --chart times.svg"
    code, out, _ = cli("app", "super-resolution", "in.mp4", "-o", "out.mp4", *options.split())
    assert code == 0 and "8 frames of 64x48" in out
    result = read_clip(tmp_path / "out.mp4")
    assert_alike(result.rgb, [scene(number) for number in range(8)], 5)
    assert len(result.sound) == 1
    chart = (tmp_path / "times.svg").read_text()
    assert all(words in chart for words in ("decode thread", "network", "frames a second"))


def test_without_a_source_it_takes_a_sample_and_replaces_nothing(cli, tmp_path, loaded):
    code, out, _ = cli("app", "colour", "--dense", "--scale", 255, "--threads", 1)
    assert code == 0 and "One picture of 600x400" in out
    assert loaded == [("colour", {"model": None, "pruned": False, "scale": 255, "threads": 1})]
    with Image.open(tmp_path / "colour.png") as grey:
        assert np.ptp(grey, axis=2).max() == 0 < np.ptp(grey)
    assert "colour.png exists" in cli("app", "colour")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.png", "Say where the result goes"),
        ("in.png -o in.png", "would be overwritten"),
        ("in.png -o out.png --chart in.png", "would be overwritten"),
        ("in.png -o out.png --chart out.png", "would both be"),
        ("in.png -o out.png --chart times.txt", ".png, .svg, .pdf"),
        ("in.png -o out.png --size 640", "such as 640x360"),
        ("absent.mp4 -o out.mp4", "no file or folder"),
    ],
)
def test_mistakes_are_named_and_write_nothing(cli, tmp_path, loaded, words, message):
    Image.fromarray(scene()).save(tmp_path / "in.png")
    code, _, errors = cli("app", "style", *words.split())
    assert code == 1 and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["in.png"]


def test_trained_weights_are_a_model(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(scene(0, 256, 256)).save(tmp_path / "photos" / "one.png")
    options = "-o own.safetensors --steps 2 --batch-size 1"
    code, out, errors = cli("app", "train", "super-resolution", "photos", *options.split())
    assert code == 0 and "Wrote own.safetensors" in out, errors
    assert apps.load("super-resolution", model="own.safetensors").name == "super-resolution"
