"""Finds the weights in a module that can be pruned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from cocolab.graph.pytorch.modules import plain_copy, require_module
from cocolab.graph.to_module.tree import SOURCE_NAME
from cocolab.graph.winograd import TRANSFORMS, WinogradConv2d
from cocolab.support.torch_private import ConvNd


class Kind(Enum):
    KERNELS = auto()  # a 3x3 convolution
    PLACES = auto()  # a 3x3 convolution in the Winograd domain
    POINTWISE = auto()  # a 1x1 convolution, or a linear layer
    INNER = auto()  # a matrix inside attention or a recurrent layer, which is never a head
    DEPTHWISE = auto()
    WINDOW = auto()  # a convolution of another size, in any number of dimensions
    TRANSPOSED = auto()  # a transposed convolution


@dataclass(eq=False)
class PrunableLayer:
    """One weight that can be pruned. It has several `state_dict` keys if it is tied."""

    weight: Tensor
    kind: Kind
    keys: list[str] = field(default_factory=list)
    source_names: list[str] = field(default_factory=list)  # in an ONNX file, if they are no paths
    filters_last: bool = False  # it is stored as (channels, filters)
    is_embedding: bool = False  # an embedding reads it too

    @property
    def name(self) -> str:
        return self.keys[0].removesuffix(".weight")

    @property
    def shape(self) -> torch.Size:
        """The weight's shape, with the filters first."""
        return self.reoriented(self.weight).shape

    @property
    def square(self) -> int:
        """The side of the square of outputs that one multiplication by a weight serves."""
        return self.weight.shape[-1] - 2 if self.kind is Kind.PLACES else 1

    @property
    def multiplications(self) -> float:
        """For each output and pair of channels, were it dense."""
        return self.weight.shape[2:].numel() / self.square**2

    def weighted(self, values: Tensor, power: int = 1) -> Tensor:
        """Scales values by a power of each place's gain. At 1, weights' sizes can be compared."""
        return values * (_gains(self.square) ** power).to(values) if self.square > 1 else values

    def energy(self, values: Tensor | None = None) -> Tensor:
        """The squared size of each weight, which is its score under pruning by magnitude."""
        return self.weighted((self.weight.detach() if values is None else values).float()).square()

    def reoriented(self, values: Tensor) -> Tensor:
        """Converts from the stored order to that with the filters first, or back."""
        return values.T if self.filters_last else values

    def is_called(self, name: str) -> bool:
        """Whether `name` is exactly the weight's or its module's."""
        return name in (*self.keys, *self._module_names)

    def matches(self, name: str) -> bool:
        """Whether `name` is the layer's, is a glob that fits it, or names a module around it."""
        return (
            self.is_called(name)
            or any(fnmatchcase(own, name) for own in self._module_names)
            or any(key.startswith(f"{name}.") for key in self.keys)
        )

    @property
    def _module_names(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.keys] + self.source_names


def _gains(square: int) -> Tensor:
    """How much a weight at each place moves the outputs, against one at a corner.

    That is for uncorrelated pixels. It reaches 2 under F(2x2), and 20 under F(4x4).
    """
    inputs, _, outputs = (torch.tensor(each, dtype=torch.float32) for each in TRANSFORMS[square])
    along_one_axis = inputs.norm(dim=1) * outputs.norm(dim=0)
    return torch.outer(along_one_axis, along_one_axis) / along_one_axis[0] ** 2


def find_layers(model: nn.Module) -> list[PrunableLayer]:
    """The weights of convolutions and matrix products, in order of definition, each once."""
    layers: dict[int, PrunableLayer] = {}
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, kind in _weights_of(module):
            weight = getattr(module, name)
            layer = PrunableLayer(weight, kind, filters_last=_is_gpt_linear(module))
            layer = layers.setdefault(id(weight), layer)
            layer.is_embedding = id(weight) in tables
            layer.keys.append(f"{path}.{name}" if path else name)
            if hasattr(module, SOURCE_NAME):
                layer.source_names.append(getattr(module, SOURCE_NAME))
    return list(layers.values())


def sparsity(model: nn.Module) -> float:
    """The share of zeros among the weights of all convolutions and matrix products together."""
    require_module(model)
    weights = [layer.weight for layer in find_layers(model)]
    if not all(isinstance(weight, nn.Parameter) for weight in weights):
        # A weight that is computed from a mask may be stale.
        weights = [layer.weight for layer in find_layers(plain_copy(model))]
    total = sum(weight.numel() for weight in weights)
    return (total - sum(int(torch.count_nonzero(weight)) for weight in weights)) / max(total, 1)


def _weights_of(module: nn.Module) -> Iterator[tuple[str, Kind]]:
    if isinstance(module, ConvNd):
        yield "weight", _convolution_kind(module)
    elif isinstance(module, WinogradConv2d):
        yield "weight", Kind.PLACES
    elif isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        yield "weight", Kind.INNER  # torch's class for attention's output projection
    elif isinstance(module, nn.Linear) or _is_gpt_linear(module):
        yield "weight", Kind.POINTWISE
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.ndim == 2:
                yield name.removesuffix("_orig"), Kind.INNER


def _is_gpt_linear(module: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`, a linear layer.

    That is known by name, as `transformers` is optional.
    """
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def _convolution_kind(module: ConvNd) -> Kind:
    if module.transposed:
        return Kind.TRANSPOSED
    if module.groups == module.in_channels > 1:
        return Kind.DEPTHWISE
    if math.prod(module.kernel_size) == 1:
        return Kind.POINTWISE
    return Kind.KERNELS if tuple(module.kernel_size) == (3, 3) else Kind.WINDOW
