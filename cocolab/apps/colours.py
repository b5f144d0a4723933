"""Converts between RGB, and luma with chroma, by 1x1 convolutions, so that it compiles."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cocolab.apps.frames import MATRICES


def from_rgb(matrix: str = "bt601") -> np.ndarray:
    """The matrix from RGB to luma, from 0 to 1, and to Cb and Cr, from -0.5 to 0.5."""
    red, blue = MATRICES[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    cb, cr = (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)
    return np.stack([luma, cb, cr])


def to_rgb(matrix: str = "bt601") -> np.ndarray:
    return np.linalg.inv(from_rgb(matrix))


def mixed(pictures: Tensor, rows: np.ndarray, offset: float = 0.0) -> Tensor:
    """Makes a channel for each row: the old ones summed by that row's weights, plus `offset`."""
    weight = torch.tensor(rows.tolist(), dtype=torch.float32, device=pictures.device)
    return functional.conv2d(
        pictures, weight[..., None, None], weight.new_full([len(rows)], offset)
    )


def luma_and_chroma(rgb: Tensor, matrix: str = "bt601") -> tuple[Tensor, Tensor]:
    return mixed(rgb, from_rgb(matrix)[:1]), mixed(rgb, from_rgb(matrix)[1:])
