"""Training the applications, for a few steps on a few small pictures."""

import random
from pathlib import Path

import pytest
import torch
from PIL import Image
from skimage import data

import cocolab
from cocolab import apps
from cocolab.apps import weights
from cocolab.apps.training import loop, style_loss
from cocolab.apps.training.dataset import PictureDataset, as_tensor
from cocolab.errors import CocolabWarning
from cocolab.zoo.networks.resnet import resnet18


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    Image.fromarray(data.chelsea()).save(folder / "cat.JPG")
    Image.fromarray(data.coffee()[:40, :30]).convert("RGBA").save(folder / "tiny.png")
    (folder / "notes.txt").write_text("no picture")
    return folder


@pytest.fixture
def _untrained_features(monkeypatch):
    monkeypatch.setattr(style_loss, "load_model", lambda _: resnet18().eval())


def test_super_resolution_learns_and_ends_as_its_recipe_says(dataset, tmp_path):
    output, seen = tmp_path / "own.safetensors", []
    apps.train(
        "super-resolution",
        dataset,
        output=output,
        steps=8,
        batch_size=2,
        report=lambda *r: seen.append(r),
    )
    assert [step[:2] for step in seen] == [(n, 12) for n in range(1, 13)]
    assert list(tmp_path.iterdir()) == [output]
    dense, pruned = (apps.load("super-resolution", model=output, pruned=p) for p in (False, True))
    torch.manual_seed(0)
    first = type(dense.network)()
    assert not torch.allclose(dense.network.head.weight, first.head.weight, atol=1e-3)
    assert torch.equal(dense.network.skip.weight, first.skip.weight.half().float())
    block = pruned.network.blocks[0]
    assert block.widen.weight.count_nonzero() == 24 * 144 / 4
    assert block.spread.weight.count_nonzero() == 24 * 20 * 4 / 2


@pytest.mark.parametrize("stop_at", [2, 5])
def test_an_interrupted_run_ends_with_the_same_weights(dataset, tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    def train(name, **options):
        output = tmp_path / f"{name}.safetensors"
        apps.train("colour", dataset, output=output, steps=4, batch_size=2, **options)
        return weights.read(output, "colour", pruned=True).state_dict()

    def interrupt(step, *_):
        if step == stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("twice", report=interrupt)
    with pytest.raises(cocolab.Error, match="differs in its seed"):
        train("twice", seed=1)
    steps = []
    resumed = train("twice", report=lambda step, *_: steps.append(step))
    assert steps[0] == stop_at + 1
    torch.testing.assert_close(resumed, train("once"), rtol=0, atol=0)


def test_a_run_does_not_resume_on_mended_pictures(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    (dataset := tmp_path / "dataset").mkdir()
    options = {"output": tmp_path / "own.safetensors", "steps": 2, "batch_size": 1}
    Image.new("L", (8, 8), 100).save(dataset / "a.png")
    with pytest.raises(KeyboardInterrupt):
        apps.train("super-resolution", dataset, report=interrupt, **options)
    Image.new("L", (8, 8), 200).save(dataset / "a.png")
    with pytest.raises(cocolab.Error, match="pictures have changed"):
        apps.train("super-resolution", dataset, **options)


def test_training_ends_with_the_statistics_of_its_last_weights(tmp_path):
    """White stays white under most exposures, so the first layer's outputs hardly vary."""
    Image.new("L", (8, 8), 255).save(tmp_path / "white.png")
    apps.train("colour", tmp_path, output=tmp_path / "own.safetensors", steps=2, batch_size=2)
    for pruned in (False, True):
        network = weights.read(tmp_path / "own.safetensors", "colour", pruned=pruned)
        assert network.shared[0][1].running_var.max() < 0.1  # 0.81 after two steps from 1


def test_style_trains_and_leaves_the_callers_generator(dataset, tmp_path, _untrained_features):
    state, output = torch.get_rng_state(), tmp_path / "own.safetensors"
    apps.train("style", dataset, output=output, style=dataset / "cat.JPG", steps=2, batch_size=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert (
        cocolab.masks(apps.load("style", model=output).network)["blocks.0.0.0.weight"].sum() == 2560
    )


def test_the_style_loss_prefers_the_paintings_colours(_untrained_features):
    painting = as_tensor(Image.fromarray(data.coffee()[::4, ::4]))
    loss, other = style_loss.StyleLoss(painting), painting.flip(1)
    assert loss(painting, painting) < 0.5 * loss(other, other)


def test_held_out_pictures_are_not_trained_on(dataset):
    some = PictureDataset(dataset, hold_out=2)
    assert (some.held_out, some.names) == (["cat.JPG"], ["tiny.png"])


def test_unreadable_pictures_are_left_out_alike_in_a_resumed_run(dataset, tmp_path):
    def crops(source, seed):
        return source.crops(random.Random(seed), 12, 8, (200, 320))

    (tmp_path / "cut.jpg").write_bytes((dataset / "cat.JPG").read_bytes()[:2000])
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.warns(CocolabWarning), pytest.raises(cocolab.Error, match="No picture in"):
        crops(PictureDataset(tmp_path), 0)
    for shade in (100, 200):
        Image.new("L", (1, 1), shade).save(tmp_path / f"{shade}.png")
    running = PictureDataset(tmp_path)
    with pytest.warns(CocolabWarning, match="It will be left out") as warned:
        crops(running, 0)
        resumed = crops(PictureDataset(tmp_path), 1)
    assert "cut.jpg" in " ".join(str(each.message) for each in warned)
    assert torch.equal(crops(running, 1), resumed)
    assert (255 * resumed).round().unique().tolist() == [100, 200]


def test_a_file_of_version_1_opens():
    path = Path(__file__).parents[1] / "formats" / "app-version-1.safetensors"
    network = apps.load("super-resolution", model=path).network
    whole = as_tensor(Image.fromarray(data.camera()[100:164, 200:264]).convert("RGB"))[:, :1]
    small = torch.nn.functional.interpolate(whole, scale_factor=0.5, mode="bicubic", antialias=True)
    bicubic = torch.nn.functional.interpolate(small, scale_factor=2, mode="bicubic")
    assert (network(small) - whole).square().mean() < 0.8 * (bicubic - whole).square().mean()


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("style", {}, "needs one"),
        ("colour", {"style": "a.jpg"}, "take none"),
        ("style", {"style": "missing.jpg"}, "Cannot read the painting"),
        ("colour", {"steps": 0}, "steps must be"),
        ("colour", {"device": "abacus"}, "abacus"),
        ("colour", {"hold_out": 1}, "leaves no pictures"),
        ("colour", {"output": "own.pt"}, "must end in .safetensors"),
        ("colour", {"output": "missing/own.safetensors", "batch_size": 2}, "Cannot write"),
    ],
)
def test_bad_options_are_named(dataset, tmp_path, name, options, complaint):
    with pytest.raises(cocolab.Error, match=complaint):
        apps.train(name, dataset, **{"output": tmp_path / "own.safetensors"} | options)
