"""A `Preprocessing` that does what transformers' image processors, or another library, would."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from cocolab.zoo.preprocessing import Preprocessing

Transform = Callable[[Image.Image], Any]

MOST_GREY_LEVELS_OFF = 2.5  # on average. Libraries round a resized picture differently.


def equivalent(processor: Any) -> Preprocessing | None:
    """The processor as a `Preprocessing`, or None if it does more than resize, crop and normalise.

    Each class reads its settings in its own way, so the result is tried against it.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        preprocessing = _from_settings(processor.to_dict())
        if does_the_same(
            preprocessing, lambda x: processor(x, return_tensors="np").pixel_values[0]
        ):
            return preprocessing
    return None


def does_the_same(preprocessing: Preprocessing, transform: Transform) -> bool:
    """Whether it prepares a wide and a tall picture as another library's transform does."""
    return all(_agree(preprocessing, transform, sides) for sides in ((480, 360), (300, 500)))


def _from_settings(settings: dict[str, Any]) -> Preprocessing:
    resize = size = _sides(settings["size"])
    if settings.get("do_center_crop") and settings.get("crop_size"):
        size = _sides(settings["crop_size"])
    if (kept := settings.get("crop_pct")) and isinstance(resize, int):
        # ConvNeXt's and ResNet's stretch a large picture, and crop a small one.
        resize = (resize, resize) if resize >= 384 else int(resize / kept)
    normalises = settings.get("do_normalize")
    return Preprocessing(
        size=size,
        resize=resize,
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        channels="bgr" if settings.get("do_flip_channel_order") else "rgb",
        scale=round(255 * settings["rescale_factor"], 6) if settings.get("do_rescale") else 255,
        mean=settings["image_mean"] if normalises else 0,
        deviation=settings["image_std"] if normalises else 1,
    )


def _sides(size: dict[str, int]) -> int | tuple[int, int]:
    return size.get("shortest_edge") or (size["height"], size["width"])


def _agree(preprocessing: Preprocessing, transform: Transform, sides: tuple[int, int]) -> bool:
    """Whether the two agree on a smooth picture, where a crop one pixel off matters little."""
    corners = np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8)
    picture = Image.fromarray(corners).resize(
        [2 * side for side in sides], Image.Resampling.BILINEAR
    )
    ours = preprocessing(picture).numpy()
    theirs = np.asarray(transform(picture.convert("L") if len(ours) == 1 else picture))
    grey_level = preprocessing.scale / 255 / np.mean(preprocessing.deviation)
    return ours.shape == theirs.shape and bool(
        np.abs(ours - theirs).mean() < MOST_GREY_LEVELS_OFF * grey_level
    )
