"""Data that states no preprocessing or classes takes the network's, or is refused."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset

import cocolab
from cocolab.data_defaults import for_network
from cocolab.errors import FormatError, InputError
from cocolab.explore.study.splits import calibration_data
from cocolab.zoo import describe, load_dataset, load_model
from cocolab.zoo.cards import samples_trained_on
from cocolab.zoo.preprocessing import IMAGENET

COUNT = 100
CLOTHES = [
    "T-shirt_top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "ankle_boot",
]


@pytest.fixture(scope="module")
def vgg():
    return load_model("fashion-vgg")


@pytest.fixture(scope="module")
def sample():
    data = load_dataset("fashion-mnist-sample")
    return data.stored[:COUNT], data.labels[:COUNT]


@pytest.fixture(scope="module")
def right(vgg, sample):
    """fashion-vgg's accuracy on the sample, in plain torch."""
    pixels, labels = map(torch.tensor, sample)
    guesses = vgg((pixels[:, None] / 255 - 0.2860) / 0.3530).argmax(1)
    return pytest.approx(float((guesses == labels).double().mean()))


def saved(folder, pixels, names):
    for number, (picture, name) in enumerate(zip(pixels, names, strict=True)):
        (folder / str(name)).mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / str(name) / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sample):
    return saved(tmp_path_factory.mktemp("clothes"), *sample)


def own_network(classes=10):
    return nn.Sequential(nn.Conv2d(3, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def test_cifar_resnet_reads_a_folder_as_it_reads_cifar10(real_data, tmp_path):
    real_data("cifar10")
    model = load_model("cifar-resnet")
    test = load_dataset("cifar10", transform=describe(model).preprocessing)
    wanted = cocolab.evaluate(model, Subset(test, range(COUNT)))
    folder = saved(tmp_path, test.stored[:COUNT], test.labels[:COUNT])
    assert cocolab.evaluate(model, load_dataset(folder)) == wanted > 0.8


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(COUNT)), DataLoader, lambda d: d + d]
)
def test_a_folder_takes_the_networks_preprocessing(vgg, folder, right, wrap):
    data = pickle.loads(pickle.dumps(load_dataset(folder)))
    assert cocolab.evaluate(vgg, wrap(data)) == right


def test_a_stated_transform_is_kept(vgg, folder):
    data = for_network(load_dataset(folder, transform="imagenet"), vgg)
    assert data.transform == IMAGENET


def test_preprocessing_is_never_guessed(folder):
    data = load_dataset(folder)
    with pytest.raises(InputError, match=r"preprocessing of Sequential is not known.*imagenet"):
        cocolab.evaluate(own_network(), data)
    with pytest.raises(InputError, match="no preprocessing yet"):
        data[0]


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("form", [lambda x: x / 255, lambda x: (x[:, None] / 255 - 0.286) / 0.353])
def test_floats_are_normalised_once(vgg, sample, right, tmp_path, form, stated):
    np.savez(tmp_path / "a.npz", inputs=form(sample[0]), labels=sample[1])
    transform = describe(vgg).preprocessing if stated else None
    assert cocolab.evaluate(vgg, load_dataset(tmp_path / "a.npz", transform=transform)) == right


def test_an_onnx_file_keeps_the_card(vgg, folder, right, tmp_path):
    cocolab.simplify(vgg, torch.zeros(1, 1, 28, 28)).to_onnx(path := tmp_path / "net.onnx")
    model = load_model(path)
    assert cocolab.evaluate(model, load_dataset(folder)) == right
    assert samples_trained_on(model, load_dataset("fashion-mnist-sample", "train")) >= 2000
    assert samples_trained_on(model, load_dataset("fashion-mnist-sample", "test")) == 0

    damaged = onnx.load(path)
    onnx.helper.set_model_props(damaged, {"cocolab.card": '{"name": "a", "class_names": [1]}'})
    onnx.save(damaged, path)
    with pytest.raises(FormatError, match=r"cocolab\.card is damaged"):
        load_model(path)


def test_class_folders_are_matched_to_the_networks_own_names(vgg, sample, right, tmp_path):
    data = load_dataset(saved(tmp_path, sample[0], [CLOTHES[label] for label in sample[1]]))
    assert cocolab.evaluate(vgg, data) == right
    (tmp_path / "Bag").rename(tmp_path / "Handbag")
    with pytest.raises(InputError, match="'Handbag', and fashion-vgg has no one output"):
        cocolab.evaluate(vgg, load_dataset(tmp_path))


def test_a_new_head_has_none_of_the_old_names(sample, tmp_path):
    model = load_model("fashion-vgg")
    model.head = nn.Linear(128, 2)
    data = load_dataset(saved(tmp_path, sample[0][:2], ["bag", "coat"]))
    assert for_network(data, model).labels == [0, 1]


def test_numbered_folders_are_scored_only_in_a_known_order(sample, tmp_path):
    data = load_dataset(saved(tmp_path, sample[0][:12], range(12)), transform="cifar10")
    with pytest.raises(InputError, match="torchvision sorts as text"):
        cocolab.evaluate(own_network(12), data)
    assert for_network(data, own_network(12), labelled=False)[0].shape == (3, 32, 32)


def test_calibration_data_has_the_stated_classes_or_no_labels(vgg, sample, tmp_path):
    saved(tmp_path, sample[0][:2], ["cat", "dog"])
    assert calibration_data(tmp_path, vgg, classes=["dog", "cat"]).labels == [1, 0]
    assert calibration_data(tmp_path, vgg, classes=["emu", "yak"]).labels is None
    assert calibration_data(tmp_path, vgg)[0].shape == (1, 28, 28)


def test_resized_grey_levels_are_not_taken_for_ready_inputs(tmp_path):
    levels = np.random.default_rng(0).uniform(0, 255, (4, 1, 28, 28))
    np.savez(tmp_path / "a.npz", inputs=levels, labels=np.arange(4))
    with pytest.raises(cocolab.Error, match="never gives"):
        cocolab.evaluate(
            cocolab.load_model("fashion-vgg"), cocolab.load_dataset(tmp_path / "a.npz")
        )
