"""What a folder or a hub repository says of its network."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import cocolab
from cocolab.data_defaults import for_network
from cocolab.errors import InputError
from cocolab.zoo import describe, load_dataset, load_model
from cocolab.zoo.cards import attach
from cocolab.zoo.networks.architectures import ARCHITECTURES
from tests.language import save_gpt2

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture(scope="module")
def timm(tmp_path_factory):
    """Writes a config.json beside one set of weights, and gives the folder."""
    folder = tmp_path_factory.mktemp("private") / "my-net"
    folder.mkdir()
    save_file(ARCHITECTURES["resnet18"].build(3).state_dict(), folder / "model.safetensors")
    usual = {"input_size": [3, 32, 32], "mean": 0.5, "std": 0.5, "interpolation": "bicubic"}

    def write(stated=(), **more):
        settings = {"architecture": "resnet18", "pretrained_cfg": usual | dict(stated), **more}
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return write


@pytest.fixture
def vit(tmp_path):
    """Saves a tiny ViT with the given preprocessor_config.json, and gives the folder."""
    transformers = pytest.importorskip("transformers")

    def write(settings):
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
        configuration = transformers.ViTConfig(**sizes, id2label={0: "dog, hound", 1: "cat"})
        transformers.ViTForImageClassification(configuration).save_pretrained(tmp_path / "vit")
        if settings:
            (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(settings))
        return tmp_path / "vit"

    return write


@pytest.mark.parametrize(
    "more",
    [
        {"model_args": {"global_pool": "max"}},
        {"model_args": {"act_layer": "gelu"}},
        {"global_pool": "avgmax"},
    ],
)
def test_a_timm_network_that_is_built_otherwise_needs_timm(timm, more, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"resnet18 with (global_pool|act_layer)=.*`timm` extra"):
        load_model(timm(**more))


def test_a_timm_folder_gives_its_own_crop_and_names(timm):
    arguments = {"global_pool": "avg", "drop_rate": 0.1}
    stated = {"crop_pct": 1.0, "crop_mode": "squash"}
    card = describe(load_model(timm(stated, model_args=arguments, label_names=["c", "a", "b"])))
    assert (card.preprocessing.resize, card.class_names) == ((32, 32), ("c", "a", "b"))


def test_a_saved_timm_network_has_its_name_and_no_path(timm, tmp_path):
    folder = timm()
    head = attach((model := load_model(folder)).fc, describe(model))  # quicker than all of it
    cocolab.compile(head, torch.zeros(1, 512)).save(tmp_path / "net.coco")
    assert describe(cocolab.load(tmp_path / "net.coco")).name == "my-net"
    assert folder.parent.name.encode() not in (tmp_path / "net.coco").read_bytes()


def test_a_saved_language_model_does_not_name_its_tokenizers_folder(tmp_path):
    card = describe(load_model(save_gpt2(tmp_path / "private" / "my-gpt2")))
    model, x = attach(torch.nn.Linear(4, 4).eval(), card), torch.zeros(1, 4)
    cocolab.simplify(model, x).to_onnx(tmp_path / "net.onnx")
    assert describe(load_model(tmp_path / "net.onnx")).causal
    assert b"private" not in (tmp_path / "net.onnx").read_bytes()
    cocolab.compile(model, x).save(tmp_path / "net.coco")
    assert b"private" not in (tmp_path / "net.coco").read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        {"do_normalize": True, "do_resize": True, "size": 224, **HALVES},  # google's ViT
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}},
        {"image_processor_type": "MobileViTImageProcessor", "size": 288, "crop_size": 256},
    ],
)
def test_pictures_are_prepared_as_transformers_prepares_them(vit, settings):
    from transformers import AutoImageProcessor

    folder = vit(settings)
    noise = np.random.default_rng(1).integers(0, 256, (12, 18, 3), np.uint8)
    picture = Image.fromarray(noise).resize((480, 320))
    wanted = AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="np").pixel_values
    found = describe(load_model(folder)).preprocessing(picture)
    torch.testing.assert_close(found.numpy(), wanted[0], atol=0.04, rtol=0)


@pytest.mark.parametrize("settings", [None, {"image_processor_type": "DetrImageProcessor"}])
def test_a_processor_that_cannot_be_followed_is_not_known(vit, settings):
    assert describe(load_model(vit(settings))).preprocessing is None


def test_class_folders_follow_the_configurations_labels(vit, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / "pets" / name / "a.png")
    model = load_model(vit({"size": 224}))
    assert for_network(load_dataset(tmp_path / "pets"), model).labels == [1, 0]
