"""The int8 method whose slots hold neighbouring channels, and which multiplies every weight."""

import math

from cocolab.kernels.convolution.int8.channels import ChannelsMethod
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.kernel import ceil_div
from cocolab.storage import Storage


class DenseMethod(ChannelsMethod):
    name, keeps_zeros = "dense", True

    def suits(self, layer: Layer) -> bool:
        return not layer.is_depthwise

    def is_native(self, layer: Layer) -> bool:
        return layer.is_dense

    def entries(self, storage: Storage, filters: int, width: int) -> float:
        return ceil_div(storage.shape[1], width) * math.prod(storage.shape[2:])
