"""Converts images and arrays to the bytes of RGB that a process takes, and back."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter, ImageOps, UnidentifiedImageError

from cocolab.apps.frames import Frame, Process, Yuv
from cocolab.errors import Error, FileError, FormatError, InputError
from cocolab.zoo.data.pictures import FORMATS, to_rgb

Size = tuple[int, int]  # width and height

MOST_PIXELS = 2**26
_WHITE = {"uint8": 255, "uint16": 65535}
_EDGE_PIXELS = 4


@dataclass(frozen=True, eq=False)
class PictureExtras:
    """What a picture has besides its colours."""

    alpha: np.ndarray | None = None  # from 0 to 1
    profile: bytes | None = None  # ICC
    dtype: np.dtype | None = None  # if it came as an array

    def image(self, rgb: np.ndarray) -> Image.Image:
        image = Image.fromarray(self._array(rgb, np.dtype(np.uint8)))
        if self.profile:
            image.info["icc_profile"] = self.profile
        return image

    def as_it_came(self, rgb: np.ndarray) -> Image.Image | np.ndarray:
        return self.image(rgb) if self.dtype is None else self._array(rgb, self.dtype)

    def _array(self, rgb: np.ndarray, dtype: np.dtype) -> np.ndarray:
        colours = rgb if dtype == np.uint8 else _from_unit(rgb / 255, dtype)
        if self.alpha is None:
            return colours
        size = rgb.shape[1], rgb.shape[0]
        alpha = np.asarray(Image.fromarray(self.alpha).resize(size, Image.Resampling.BICUBIC))
        return np.dstack([colours, _from_unit(alpha, dtype)]).astype(dtype, copy=False)


def process_picture(process: Process, picture: Any) -> Any:
    """Processes one picture: an image or a path gives an image, and an array one of its type.

    The result is upright and in colour, and has alpha if the picture has.
    """
    if isinstance(picture, Yuv):
        return process(picture)
    if isinstance(picture, str | os.PathLike):
        picture = only_page(Path(picture))
    rgb, extras = split_picture(picture)
    return extras.as_it_came(checked_rgb(process(rgb)))


def split_picture(picture: Any, size: Size | None = None) -> tuple[np.ndarray, PictureExtras]:
    """Splits a picture into its extras and an upright copy of its RGB, scaled to fit `size`."""
    if isinstance(picture, Image.Image):
        with _decoding(getattr(picture, "filename", "") or "the picture"):
            check_size(picture.size, "The picture")
            array, profile = _array_of(ImageOps.exif_transpose(picture))
        dtype = None
    elif isinstance(picture, np.ndarray):
        array, profile, dtype = picture, None, picture.dtype
    else:
        raise InputError(f"A picture is a Pillow image or a NumPy array, not {type(picture)}.")
    rgb, alpha = _split(array)
    if size is not None:
        fitting = fitted((rgb.shape[1], rgb.shape[0]), size)
        rgb = np.array(Image.fromarray(rgb).resize(fitting, Image.Resampling.BICUBIC))
    return rgb, PictureExtras(alpha, profile, dtype)


def checked_rgb(result: Frame) -> np.ndarray:
    if not isinstance(result, np.ndarray) or result.dtype != np.uint8 or result.shape[2:] != (3,):
        raise InputError("Given bytes of RGB as [height, width, 3], a process must give the same.")
    return result


def fitted(shape: tuple[float, float], box: Size) -> Size:
    """The largest size of that shape in the box."""
    scale = min(box[0] / shape[0], box[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def check_size(size: Size, name: object) -> None:
    width, height = size
    if not 0 < width * height <= MOST_PIXELS:
        raise InputError(f"{name} is {width}x{height}. It must have 1 to {MOST_PIXELS:,} pixels.")


def pages(path: Path) -> Iterator[Image.Image]:
    """Yields a file's picture, or each of an animation's. One lasts until the next is asked for."""
    Image.init()
    formats = [name for name in (*FORMATS, "AVIF") if name in Image.OPEN]
    with _decoding(path), Image.open(path, formats=formats) as image:
        for page in range(page_count(image)):
            image.seek(page)
            check_size(image.size, path)
            image.load()
            yield image


def page_count(image: Image.Image) -> int:
    """Counts an image's pages. The depth or gain map in a phone's JPEG is not one."""
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def only_page(path: Path) -> Image.Image:
    images = (ImageOps.exif_transpose(image) for image in pages(path))
    first = next(images)
    if next(images, None) is not None:
        raise InputError(f"{path} holds several pictures. Convert it as a file, on its own.")
    return first


def in_srgb(image: Image.Image) -> Image.Image:
    """Applies the image's ICC profile. Like a viewer, this ignores one that is damaged."""
    if profile := image.info.get("icc_profile"):
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode)
            if converted is not None:
                converted.info = {}
                return converted
    return image


def flattened(image: Image.Image) -> Image.Image:
    """Converts to sRGB on white, for formats that have neither alpha nor a profile."""
    return to_rgb(in_srgb(image))


def letterboxed(image: Image.Image, size: Size) -> Image.Image:
    """Scales an image to fit, with black or transparent borders."""
    if image.size == size:
        return image
    inner, canvas = image.resize(fitted(image.size, size)), Image.new(image.mode, size)
    canvas.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
    return canvas


@contextlib.contextmanager
def _decoding(name: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except UnidentifiedImageError as error:
        raise FormatError(
            f"{name} is not a picture in one of {', '.join(FORMATS)} or AVIF. Convert it to one."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} is too large. It must have 1 to {MOST_PIXELS:,} pixels."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, IndexError) as error:
        if reason := getattr(error, "strerror", None):
            raise FileError(f"Cannot read {name}: {reason}.") from error
        raise FormatError(
            f"Cannot decode {name}, which is damaged or cut short: {error}"
        ) from error


def _array_of(image: Image.Image) -> tuple[np.ndarray, bytes | None]:
    """The pixels, and their profile if it is one for RGB. Any other is applied here."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        deep = np.asarray(image)
        return deep if image.mode == "F" else deep.clip(0, 65535).astype(np.uint16), None
    profile = image.info.get("icc_profile") or b""
    is_for_rgb = profile[16:20] == b"RGB "
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    else:
        image = (image if is_for_rgb else in_srgb(image)).convert("RGB")
    return np.asarray(image), profile if is_for_rgb else None


def _split(array: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    if array.ndim not in (2, 3) or not 1 <= np.atleast_3d(array).shape[2] <= 4:
        raise InputError(
            f"A picture is [height, width], or [height, width, 1 to 4 channels], not {array.shape}."
        )
    check_size((array.shape[1], array.shape[0]), "The picture")
    array = np.atleast_3d(array)
    channels = array.shape[2]
    colours = array[..., :3] if channels > 2 else array[..., :1]
    if array.dtype != np.uint8:
        colours = _from_unit(_to_unit(colours), np.dtype(np.uint8))
    rgb = np.broadcast_to(colours, (*array.shape[:2], 3)).copy()
    if channels in (1, 3):
        return rgb, None
    alpha = _to_unit(array[..., -1])
    _paint_hidden(rgb, alpha)
    return rgb, alpha


def _paint_hidden(rgb: np.ndarray, alpha: np.ndarray) -> None:
    """Gives transparent pixels their neighbours' colours.

    Their own are arbitrary, and a network would smear them into the edges.
    """
    if (hidden := alpha == 0).any():
        visible = Image.fromarray(np.dstack([rgb, ~hidden * np.uint8(255)])).convert("RGBa")
        nearby = visible.filter(ImageFilter.BoxBlur(_EDGE_PIXELS)).convert("RGBA")
        rgb[hidden] = np.asarray(nearby)[hidden, :3]


def _to_unit(array: np.ndarray) -> np.ndarray:
    if array.dtype.name in _WHITE:
        return array / np.float32(_WHITE[array.dtype.name])
    if array.dtype.kind != "f":
        raise InputError(f"A picture holds uint8, uint16 or floats from 0 to 1, not {array.dtype}.")
    low, high = array.min(), array.max()
    if not -0.5 <= low <= high <= 1.5:  # a resampling filter overshoots a little
        raise InputError(f"A picture's floats run from 0 to 1, and these from {low:g} to {high:g}.")
    return np.ascontiguousarray(array.clip(0, 1), np.float32)


def _from_unit(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    array = array.clip(0, 1)
    return (np.rint(array * _WHITE[dtype.name]) if dtype.name in _WHITE else array).astype(dtype)
