import gzip
import hashlib
import io
import struct
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch

from cocolab.errors import Error, FileError, FormatError
from cocolab.zoo import Preprocessing, load_dataset
from cocolab.zoo.data import cifar10, fashion_mnist
from cocolab.zoo.networks import fashion_vgg

HALVES = Preprocessing(size=4, mean=0.5, deviation=0.5)


@pytest.fixture
def no_debian(tmp_path, monkeypatch):
    monkeypatch.setattr(fashion_mnist, "DEBIAN", tmp_path / "absent")


@pytest.fixture
def tiny_fashion(official_site, no_debian, monkeypatch):
    """Two pictures at the stand-in for the official address."""
    contents = {
        "pictures.gz": gzip.compress(struct.pack(">4I", 0x803, 2, 28, 28) + bytes(2 * 784)),
        "labels.gz": gzip.compress(struct.pack(">2I", 0x801, 2) + bytes([7, 3])),
    }
    for name, content in contents.items():
        (official_site / name).write_bytes(content)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    monkeypatch.setitem(fashion_mnist.FILES, "test", checksums)
    return official_site


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("split", ["train", "test"])
def test_the_sample_is_normalised_as_the_network_was_trained(split):
    data = load_dataset("fashion-mnist-sample", split)
    assert (len(data), set(data.labels)) == (2000, set(range(10)))
    wanted = (torch.tensor(data.stored[:1]) / 255 - fashion_vgg.MEAN) / fashion_vgg.DEVIATION
    torch.testing.assert_close(data[0], (wanted, 9))


@pytest.mark.skipif(not fashion_mnist.DEBIAN.is_dir(), reason="needs dataset-fashion-mnist")
def test_debians_copy_begins_with_the_sample():
    whole, sample = load_dataset("fashion-mnist"), load_dataset("fashion-mnist-sample")
    assert (len(whole), whole.labels[:2000]) == (10_000, sample.labels)
    assert np.array_equal(whole.stored[:2000], sample.stored)


def test_a_download_is_kept_for_next_time(tiny_fashion):
    assert load_dataset("fashion-mnist").labels == [7, 3]
    (tiny_fashion / "labels.gz").unlink()
    assert load_dataset("fashion-mnist").labels == [7, 3]


def test_a_download_with_the_wrong_checksum_is_not_used(tiny_fashion):
    (tiny_fashion / "labels.gz").write_bytes(b"Sign in to use this network")
    with pytest.raises(FormatError, match=r"wrong checksum.*fashion-mnist-sample"):
        load_dataset("fashion-mnist")


def test_with_nothing_to_download_the_error_names_the_sample(no_debian):
    with pytest.raises(FileError, match=r"Cannot download.*fashion-mnist-sample"):
        load_dataset("fashion-mnist", "train")


def test_a_damaged_copy_is_refused_and_not_replaced_by_the_sample(tiny_fashion):
    pictures, _ = fashion_mnist.locate("test")
    pictures.write_bytes(pictures.read_bytes()[:-5])
    with pytest.raises(FormatError, match=r"pictures\.gz"):
        load_dataset("fashion-mnist")


def test_cifar10_is_downloaded_and_read_in_planes(official_site, monkeypatch):
    with pytest.raises(Error, match="Cannot download"):
        load_dataset("cifar10")
    record = bytes([6, *[10] * 1024, *[20] * 1024, *[30] * 1024])
    member = tarfile.TarInfo("cifar-10-batches-bin/test_batch.bin")
    member.size = len(record)
    path = official_site / "cifar-10-binary.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO(record))
    monkeypatch.setattr(cifar10, "CHECKSUM", hashlib.sha256(path.read_bytes()).hexdigest())
    assert list(load_dataset("cifar10", transform=lambda p: p.getpixel((5, 5)))) == [
        ((10, 20, 30), 6)
    ]


def test_the_real_cifar10_has_a_thousand_test_pictures_a_class(real_data):
    real_data("cifar10")
    data = load_dataset("cifar10", transform="cifar10")
    assert Counter(data.labels) == dict.fromkeys(range(10), 1000)
    assert data[0][0].shape == (3, 32, 32)


def test_an_npz_gives_its_inputs_as_float32(tmp_path):
    np.savez(tmp_path / "bare.npz", np.ones((3, 5)))
    np.savez(tmp_path / "pairs.npz", inputs=np.ones((2, 5)), labels=[4, 1])
    torch.testing.assert_close(list(load_dataset(tmp_path / "bare.npz")), [torch.ones(5)] * 3)
    torch.testing.assert_close(load_dataset(tmp_path / "pairs.npz")[1], (torch.ones(5), 1))


@pytest.mark.parametrize("shape", [(2, 8, 8), (2, 8, 8, 3), (2, 1, 8, 8)])
@pytest.mark.parametrize(
    ("dtype", "white"), [(np.uint8, 255), (float, 1), (float, 255), (int, 255)]
)
def test_pictures_in_an_npz_are_preprocessed(tmp_path, shape, dtype, white):
    pixels = np.stack([np.full(shape[1:], 0.2 * white), np.full(shape[1:], white)])
    np.savez(tmp_path / "a.npz", pixels.astype(dtype))
    data = load_dataset(tmp_path / "a.npz", transform=HALVES)
    torch.testing.assert_close(list(data), [torch.full((3, 4, 4), v) for v in (-0.6, 1.0)])


def test_other_arrays_must_be_what_the_stated_preprocessing_gives(tmp_path):
    ready = torch.rand(2, 3, 4, 4) * 2 - 1
    np.savez(tmp_path / "a.npz", ready)
    torch.testing.assert_close(load_dataset(tmp_path / "a.npz", transform=HALVES)[1], ready[1])
    np.savez(tmp_path / "a.npz", ready * 3)
    with pytest.raises(FormatError, match="neither pictures nor"):
        load_dataset(tmp_path / "a.npz", transform=HALVES)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1], "b": [2]}, "holds a, b"),
        ({"a": np.array([{}])}, "objects"),
        ({"a": ["text"]}, "must be numbers"),
        ({"inputs": [1, 2], "labels": [1]}, "one label for each"),
    ],
)
def test_a_faulty_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(FormatError, match=message):
        load_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("cifar-10", {}, "Did you mean 'cifar10'"),
        ("cifar10", {"split": "tset"}, "Unknown split"),
        ("cifar10", {"transform": 224}, "must be a function"),
        ("cifar10", {"classes": ["a"]}, "for folders"),
        (__file__, {}, "not a folder"),
        (None, {}, "name or a path"),
    ],
)
def test_wrong_arguments_are_refused(source, options, message):
    with pytest.raises(Error, match=message):
        load_dataset(source, **options)
