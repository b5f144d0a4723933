"""The pictures that an application is trained on, and random crops of them."""

import contextlib
import hashlib
import os
import random
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cocolab.errors import CocolabWarning, FileError, InputError
from cocolab.zoo.data import listings, pictures

CACHE_BYTES = 2**31  # of decoded pictures; the rest are decoded each time
MOST_WARNINGS = 10


class PictureDataset:
    """All pictures under a folder or in a tar, in the order of their names."""

    def __init__(self, source: str | os.PathLike[str], *, hold_out: int = 0) -> None:
        """Lists the pictures. With `hold_out=10`, every tenth is in `held_out`, not in `names`."""
        path = Path(source).expanduser()
        if not path.exists():
            raise FileError(f"There is no folder or tar of pictures at {path}.")
        self._files = listings.of_folder(path) if path.is_dir() else listings.of_tar(path)
        names = sorted(filter(pictures.is_picture, self._files))
        self.held_out = names[::hold_out] if hold_out else []
        self.names = sorted(set(names) - set(self.held_out))
        if not names:
            raise InputError(f"{path} holds no pictures to train on, such as .jpg or .png files.")
        if not self.names:
            raise InputError(f"hold_out={hold_out} leaves no pictures to train on.")
        self._path, self._unreadable = path, set[str]()
        self._cache: dict[str, Image.Image] = {}
        self._cache_room = CACHE_BYTES

    def picture(self, name: str) -> Image.Image:
        if name in self._cache:
            return self._cache[name]
        picture = pictures.decode(self._files[name].read(), name)
        if (size := 4 * picture.width * picture.height) <= self._cache_room:
            self._cache[name], self._cache_room = picture, self._cache_room - size
        return picture

    def digest(self) -> str:
        """Hashes the files that are trained on, leaving out those that cannot be read."""
        hashed = hashlib.sha256()
        for name in self.names:
            with contextlib.suppress(FileError):
                hashed.update(self._files[name].read())
        return hashed.hexdigest()

    def _readable(self, name: str, rng: random.Random) -> Image.Image:
        """Decodes that picture, or else another: one bad file should not end a run of hours."""
        while True:
            if name not in self._unreadable:
                try:
                    return self.picture(name)
                except FileError as error:
                    self._leave_out(name, error)
            name = rng.choice(self.names)

    def _leave_out(self, name: str, error: FileError) -> None:
        self._unreadable.add(name)
        if len(self._unreadable) == len(self.names) or not self._path.exists():
            raise FileError(f"No picture in {self._path} can be read. {error}") from error
        if (count := len(self._unreadable)) <= MOST_WARNINGS:
            more = " So will any others, with no more warnings." * (count == MOST_WARNINGS)
            reason = str(error).rpartition(". ")[0] or str(error).rstrip(".")  # less the advice
            warnings.warn(f"{reason}. It will be left out.{more}", CocolabWarning, stacklevel=2)

    def crops(
        self, rng: random.Random, count: int, side: int, shorter: tuple[int, int] | None
    ) -> Tensor:
        """Draws random squares of RGB, half of them mirrored.

        Each picture is scaled so that its shorter side is in the range `shorter`.

        With no range, a picture is at 0.6 to 1 times its own size.
        """
        squares = []
        for name in rng.choices(self.names, k=count):
            picture = self._readable(name, rng)
            most = min(picture.size)
            zoom = rng.uniform(*shorter) / most if shorter else rng.choice([1, 1, 0.8, 0.6])
            span = min(max(round(side / zoom), 1), most)
            left, top = (rng.randint(0, length - span) for length in picture.size)
            box = left, top, left + span, top + span
            square = as_tensor(picture.resize((side, side), Image.Resampling.BICUBIC, box))
            squares.append(square.flip(3) if rng.random() < 0.5 else square)
        return torch.cat(squares).contiguous(memory_format=torch.channels_last)


def as_tensor(picture: Image.Image) -> Tensor:
    """A batch of one RGB picture, with white at 1."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
