"""Networks of timm and torchvision by name, against those libraries. `make vision` runs these."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cocolab
from cocolab.errors import CocolabWarning, FileError, InputError
from cocolab.zoo import describe, load_model
from tests.support import assert_matches, with_statistics

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")

NOISE = np.random.default_rng(1).integers(0, 256, (24, 36, 3), np.uint8)
PICTURES = [Image.fromarray(NOISE).resize(size) for size in ((481, 320), (333, 500))]
X = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="needs timm, as in `make vision`")


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return pytest.importorskip(
        "torchvision.models", reason="needs torchvision, as in `make vision`"
    )


def untrained(name):
    with pytest.warns(CocolabWarning, match="random weights"):
        return load_model(f"{name}.untrained")


def assert_prepares_as(model, transform):
    """To within two grey levels, since only the part that the crop keeps is resampled."""
    ours = describe(model).preprocessing
    for picture in PICTURES:
        level = 1 / 255 / min(ours.deviation)
        torch.testing.assert_close(ours(picture), transform(picture), atol=2.01 * level, rtol=0)


def timms_transform(timm, model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@pytest.mark.parametrize("name", ["timm/convnext_tiny.fb_in1k", "torchvision/resnet34"])
def test_without_the_package_the_error_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, package := name.partition("/")[0], None)
    with pytest.raises(InputError, match=f"its `{package}` extra"):
        load_model(name)


def test_timms_default_weights_give_timms_answers(timm):
    try:
        in_zoo = load_model("timm/resnet18.a1_in1k")
    except FileError:
        pytest.skip("needs the Hugging Face hub")
    model, theirs = load_model("timm/resnet18"), timm.create_model("resnet18", True).eval()
    assert type(model) is type(theirs) and type(in_zoo).__module__.startswith("cocolab.")
    assert torch.equal(model(X), theirs(X))
    assert_matches(in_zoo(X), theirs(X))
    assert_prepares_as(model, timms_transform(timm, theirs))
    card = describe(model)
    assert (card.trained, card.preprocessing.resize) == (True, 235)
    assert card.class_names == describe(in_zoo).class_names


@pytest.mark.parametrize(
    "name",
    [
        "mobilenetv3_small_050",
        "tf_mobilenetv3_small_075.in1k",  # bilinear, and from -1 to 1
        "mobilevit_xxs.cvnets_in1k",  # not normalised
        "vit_tiny_patch16_384.augreg_in21k_ft_in1k",
        "convnextv2_nano.fcmae_ft_in22k_in1k_384",  # stretched
    ],
)
def test_pictures_are_prepared_as_timm_prepares_them(timm, name):
    assert_prepares_as(untrained(f"timm/{name}"), timms_transform(timm, timm.create_model(name)))


def test_a_fine_tuned_checkpoint_of_timm_keeps_its_classes_and_compiles(timm, tmp_path):
    theirs = with_statistics(timm.create_model("test_efficientnet", num_classes=7))
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "best.pt")
    model = load_model("timm/test_efficientnet", weights=tmp_path / "best.pt")
    assert (describe(model).classes, describe(model).class_names) == (7, None)
    assert_matches(cocolab.compile(model, X)(X), theirs(X))


@pytest.mark.parametrize("architecture", ["resnet18", "test_byobnet"])
def test_a_folder_that_timm_saved_is_built_as_it_was(timm, tmp_path, architecture):
    theirs = with_statistics(timm.create_model(architecture, num_classes=2, global_pool="max"))
    names = {"label_names": ["cat", "dog"]}
    timm.models.save_for_hf(
        theirs, tmp_path, names, {"global_pool": "max"}, safe_serialization=True
    )
    model = load_model(tmp_path)
    assert torch.equal(model(X), theirs(X))
    assert describe(model).class_names == ("cat", "dog")
    assert_prepares_as(model, timms_transform(timm, theirs))


def test_a_transform_that_cannot_be_followed_is_not_known(timm, tmp_path):
    timm.models.save_for_hf(timm.create_model("test_byobnet"), tmp_path, safe_serialization=True)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["pretrained_cfg"]["crop_mode"] = "border"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    card = describe(load_model(tmp_path))
    assert (card.preprocessing, card.input_shape) == (None, (3, 160, 160))


def test_random_weights_repeat_and_leave_the_global_generator_alone(timm, models):
    before = torch.get_rng_state()
    for name in ("timm/test_resnet", "torchvision/squeezenet1_1"):
        assert torch.equal(untrained(name)(X), untrained(name)(X))
    assert torch.equal(torch.get_rng_state(), before)


def published(models, architecture, tag="DEFAULT", **options):
    """Puts random weights where torchvision keeps its download, and gives its network and file."""
    weights = models.get_model_weights(architecture)[tag]
    path = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    path.parent.mkdir(parents=True)
    torch.save(with_statistics(models.get_model(architecture, **options)).state_dict(), path)
    return models.get_model(architecture, weights=weights).eval(), weights, path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shufflenet_v2_x0_5", {}),
        ("mobilenet_v2", {}),
        ("mobilenet_v2.IMAGENET1K_V1", {}),
        ("efficientnet_b0", {}),
        ("googlenet", {"init_weights": False}),
    ],
)
def test_torchvisions_weights_give_its_answers_by_name_or_as_a_file(models, name, options):
    theirs, weights, path = published(models, *name.split("."), **options)
    by_name, by_file = (load_model(f"torchvision/{name}", weights=each) for each in (None, path))
    for model in (by_name, by_file):
        assert torch.equal(model(X), theirs(X))
        assert_prepares_as(model, weights.transforms())
    assert describe(by_name).class_names[1] == "goldfish"
    assert describe(by_file).class_names is None


def test_a_fine_tuned_segmenter_downloads_nothing_and_states_no_preprocessing(
    models, tmp_path, monkeypatch
):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", None)
    name = "lraspp_mobilenet_v3_large"
    theirs = with_statistics(models.get_model(name, weights_backbone=None, num_classes=3))
    torch.save(theirs.state_dict(), tmp_path / "best.pt")
    model = load_model(f"torchvision/{name}", weights=tmp_path / "best.pt")
    assert torch.equal(model(X)["out"], theirs(X)["out"])
    assert (describe(model).classes, describe(model).preprocessing) == (3, None)


def test_a_failed_download_says_what_to_do(models, monkeypatch):
    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", fail)
    with pytest.raises(FileError, match=r"no route.*give a checkpoint"):
        load_model("torchvision/squeezenet1_1")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("timm/efficientnet_bo", "efficientnet_b"),
        ("timm/convnext_tiny.fb_in2k", "convnext_tiny.fb_in"),
        ("torchvision/resnet_34", "resnet34"),
        ("torchvision/resnet50.IMAGENET_V1", "IMAGENET1K_V1"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(timm, models, name, advice):
    with pytest.raises(InputError, match=f"has no .*Did you mean.*{advice}"):
        load_model(name)


def test_the_commands_take_such_a_name(timm, cli, tmp_path):
    warnings.filterwarnings("ignore", ".*random weights")
    code, _, said = cli("export", "timm/test_resnet.untrained", "--out", tmp_path / "out")
    assert code == 0, said
    assert (tmp_path / "out" / "network.h").is_file()
