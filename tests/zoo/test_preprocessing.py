import io

import numpy as np
import pytest
import torch
from PIL import Image

from cocolab.errors import FormatError, InputError
from cocolab.zoo import Preprocessing
from cocolab.zoo.data import pictures
from cocolab.zoo.preprocessing import IMAGENET

RAW = {"mean": 0, "deviation": 1, "scale": 255}


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def planes(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1).float()


def encoded(picture, **options):
    file = io.BytesIO()
    picture.save(file, "PNG", **options)
    return file.getvalue()


def test_a_picture_of_the_right_size_is_only_cropped():
    picture = noise(256, 256)
    result = Preprocessing(size=224, resize=256, **RAW)(picture)
    torch.testing.assert_close(result, planes(picture)[:, 16:240, 16:240])


@pytest.mark.parametrize(
    ("options", "resized", "box"),
    [
        ({"size": 16, "resize": 20}, (30, 20), (7, 2, 23, 18)),
        ({"size": 16}, (24, 16), (4, 0, 20, 16)),
        ({"size": (10, 30)}, (30, 20), (0, 5, 30, 15)),
        ({"size": 16, "resize": (16, 16)}, (16, 16), (0, 0, 16, 16)),
    ],
)
def test_it_is_a_resize_and_then_a_centre_crop(options, resized, box):
    picture = noise(40, 60)
    wanted = planes(picture.resize(resized, Image.Resampling.BICUBIC).crop(box))
    torch.testing.assert_close(Preprocessing(**options, **RAW)(picture), wanted, rtol=0, atol=1.01)


def test_the_mean_follows_the_channel_order():
    caffe = Preprocessing(size=1, channels="bgr", scale=255, mean=[1, 2, 3], deviation=2)
    result = caffe(Image.new("RGB", (3, 3), (13, 22, 31)))
    assert result.flatten().tolist() == pytest.approx([15, 10, 5])


def test_gaps_are_filled_only_from_a_named_preprocessing():
    with pytest.raises(InputError, match="mean and deviation cannot be guessed"):
        Preprocessing.from_options(size=32)
    chosen = Preprocessing.from_options("imagenet", size=32, scale=255, channels="bgr", mean=None)
    assert (chosen.resize, chosen.mean) == (None, (103.53, 116.28, 123.675))


@pytest.mark.filterwarnings("error")
def test_options_change_a_known_preprocessing_quietly():
    assert Preprocessing.from_options(IMAGENET, size=None) == IMAGENET
    assert Preprocessing.from_options(IMAGENET, crop=0.95).resize == 235
    assert Preprocessing.from_options(IMAGENET, channels="grey").shape == (1, 224, 224)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"resize": 100}, "too small"),
        ({"mean": (1, 2)}, "one number or 3"),
        ({"mean": 120}, "scale=255"),
        ({"scale": 1 / 255}, "value of white"),
        ({"deviation": 0}, "above zero"),
        ({"deviation": float("nan")}, "finite"),
        ({"channels": "gray"}, "Did you mean 'grey'"),
        ({"crop": 224}, "fraction"),
        ({"crop": 0.9, "resize": 256}, "one of them"),
        ({"std": 1}, "Unknown preprocessing option"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Preprocessing.from_options(IMAGENET, **options)


@pytest.mark.parametrize(
    ("picture", "colour"),
    [
        (Image.new("L", (2, 2), 100), (100, 100, 100)),
        (Image.new("1", (2, 2), 1), (255, 255, 255)),
        (Image.new("I;16", (2, 2), 100 * 257), (100, 100, 100)),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), (255, 255, 255)),
        (Image.new("LA", (2, 2), (9, 255)), (9, 9, 9)),
        (Image.new("RGB", (2, 2), (1, 2, 3)).quantize(), (1, 2, 3)),
    ],
)
def test_every_mode_is_read_as_it_looks(picture, colour):
    assert pictures.decode(encoded(picture), "a.png").getpixel((0, 0)) == colour


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    assert pictures.decode(encoded(noise(2, 5), exif=exif), "a.png").size == (2, 5)


@pytest.mark.parametrize("content", [b"", b"text", encoded(noise(50, 50))[:200]], ids=len)
def test_a_damaged_picture_is_named(content):
    with pytest.raises(FormatError, match=r"cat\.png"):
        pictures.decode(content, "cat.png")
