"""The int8 method whose slots hold neighbouring channels. Entries of all zeros are left out."""

import numpy as np

from cocolab.kernels.convolution.int8.direct import IntegerConvolution
from cocolab.kernels.convolution.int8.method import IntegerMethod
from cocolab.kernels.convolution.int8.packing import Block, in_cells
from cocolab.kernels.convolution.layer import Layer
from cocolab.storage import Storage
from cocolab.storage.rows import stack_filters


class ChannelsMethod(IntegerMethod):
    name = "channels"

    def suits(self, layer: Layer) -> bool:
        return not layer.is_dense

    def is_native(self, layer: Layer) -> bool:
        return not layer.patterns

    def entries(self, storage: Storage, filters: int, width: int) -> float:
        kept = storage.to_dense().reshape(*storage.shape[:2], -1) != 0
        words = np.ascontiguousarray(by_channels(kept, width)).view(f"int{8 * width}")
        return stack_filters(words, filters).any(axis=1).sum(axis=1).mean()

    def block(self, codes: np.ndarray, kernel: IntegerConvolution, lanes: int) -> Block:
        return in_cells(by_channels(codes, kernel.dot.width), np.arange(codes.shape[2]), kernel)


def by_channels(codes: np.ndarray, width: int) -> np.ndarray:
    """`[filter, channel, tap]` as `[filter, plane, tap, slot]`."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % width), (0, 0)))
    return padded.reshape(len(codes), -1, width, codes.shape[2]).transpose(0, 1, 3, 2)
