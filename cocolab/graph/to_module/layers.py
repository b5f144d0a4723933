"""Convolutions, matrix products and BatchNorm as torch's own layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from cocolab.graph.graph import Graph
from cocolab.graph.node import Node, TensorType, leaves_of
from cocolab.graph.operators import run_node
from cocolab.graph.sizes import Size
from cocolab.graph.to_module.blueprint import Blueprint, Call, Keys, reading
from cocolab.graph.winograd import SQUARES, WinogradConv2d

Tensors = dict[str, Tensor]
Maker = Callable[[Node, Tensors, int | None], nn.Module | None]


class PaddedAsItsNode(nn.Module):
    """A convolution whose padding torch's class cannot state: uneven, or set by the input."""

    node: Node  # which reads "input", "weight" and perhaps "bias"

    def forward(self, x: Tensor) -> Tensor:
        values = (x if name == "input" else getattr(self, name) for name in self.node.inputs)
        return run_node(self.node, list(values))


class PaddedConv1d(PaddedAsItsNode, nn.Conv1d): ...


class PaddedConv2d(PaddedAsItsNode, nn.Conv2d): ...


class PaddedConv3d(PaddedAsItsNode, nn.Conv3d): ...


class PaddedConvTranspose1d(PaddedAsItsNode, nn.ConvTranspose1d): ...  # type: ignore[misc]


class PaddedConvTranspose2d(PaddedAsItsNode, nn.ConvTranspose2d): ...  # type: ignore[misc]


class PaddedConvTranspose3d(PaddedAsItsNode, nn.ConvTranspose3d): ...  # type: ignore[misc]


_PADDED = {kind.__bases__[1]: kind for kind in PaddedAsItsNode.__subclasses__()}


def blueprint_of(node: Node, graph: Graph) -> Blueprint | None:
    """Describe the node as a torch layer. None unless it is one, with constant weights."""
    if node.op in ("matmul", "onnx.MatMul"):
        return _product(node, graph)
    kind = node.op.rpartition(".")[0] if node.op.startswith("aten.") else node.op
    if kind not in _LAYERS or leaves_of(dict(node.attrs), Size) or _EPILOGUE & set(node.attrs):
        return None
    make, arguments = _LAYERS[kind]
    roles = dict(zip(_ROLES, arguments.split(), strict=False))
    if "." in node.op:
        names = {role: ref.name for role, key in roles.items() if (ref := node.attrs[key])}
    else:
        names = dict(zip(roles, node.inputs, strict=False))
    x = names.pop("input")
    if not names or not all(_is_weight(graph.constants.get(name)) for name in names.values()):
        return None
    tensors = {role: graph.constants[name] for role, name in names.items()}

    def rewired(keys: Keys) -> Node:
        if "." in node.op:
            return reading(node, **{roles[role]: key for role, key in keys.items()})
        return replace(node, inputs=(keys.get("input", x), *(keys[role] for role in names)))

    given = graph.types.get(x)
    rank = len(given.shape) if isinstance(given, TensorType) else None
    if (layer := make(node, tensors, rank)) is None:
        return None
    weight = next(iter(names.values()))
    if isinstance(layer, PaddedAsItsNode):  # two calls of one layer must come out equal
        layer.node = replace(rewired({role: role for role in ("input", *names)}), name=weight)
    return Blueprint(layer, weight, tensors, Call((x,)), lambda keys: [rewired(keys)])


def _is_weight(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.numel() > 0


def _convolution(node: Node, tensors: Tensors, rank: int | None) -> nn.Module | None:
    weight, attrs = tensors["weight"], node.attrs
    axes, transposed = weight.ndim - 2, "ranspose" in node.op or bool(attrs.get("transposed"))
    options, plain = (_onnx_geometry if node.op.startswith("onnx.") else _geometry)(attrs, axes)
    groups = options["groups"]
    if not 1 <= axes <= 3 or groups < 1 or len(weight) % groups:
        return None
    if not transposed:
        options.pop("output_padding", None)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    channels = (weight.shape[1] * groups, len(weight))[:: -1 if transposed else 1]
    return (kind if plain else _PADDED[kind])(
        *channels, tuple(weight.shape[2:]), **options, bias="bias" in tensors, device="meta"
    )


def _geometry(attrs: Mapping[str, Any], axes: int) -> tuple[dict[str, Any], bool]:
    """The options of torch's class, and whether they say it all."""

    def for_each_axis(value: Any) -> Any:
        if isinstance(value, int | str):
            return value
        return tuple(value) * (axes if len(value) == 1 else 1)

    names = ("stride", "padding", "dilation", "output_padding", "groups")
    options = {name: for_each_axis(attrs[name]) for name in names if name in attrs}
    padding = options["padding"]
    if isinstance(padding, tuple) and len(padding) == 2 * axes:
        return options | {"padding": padding[:axes]}, padding[:axes] == padding[axes:]
    return options, True


def _onnx_geometry(attrs: Mapping[str, Any], axes: int) -> tuple[dict[str, Any], bool]:
    stated = {
        "stride": attrs["strides"] or [1] * axes,
        "padding": attrs["pads"] or [0] * 2 * axes,
        "dilation": attrs["dilations"] or [1] * axes,
        "output_padding": attrs.get("output_padding") or [0] * axes,
        "groups": attrs["group"],
    }
    options, even = _geometry(stated, axes)
    extras = zip(stated["output_padding"], stated["stride"], strict=False)
    usual = all(extra < stride for extra, stride in extras) and not attrs.get("output_shape")
    return options, even and usual and attrs["auto_pad"] == "NOTSET"


def _winograd(node: Node, tensors: Tensors, rank: int | None) -> nn.Module | None:
    filters, channels, *places = tensors["weight"].shape
    square, padding = SQUARES[places[0], places[1]], node.attrs["padding"]
    return WinogradConv2d(channels, filters, square, padding, "bias" in tensors, device="meta")


def _linear(node: Node, tensors: Tensors, rank: int | None) -> nn.Module | None:
    weight, bias = tensors["weight"], tensors.get("bias")
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")


def _gemm(node: Node, tensors: Tensors, rank: int | None) -> nn.Module | None:
    options = [node.attrs[name] for name in ("transA", "transB", "alpha", "beta")]
    return _linear(node, tensors, rank) if options == [0, 1, 1, 1] else None


def _product(node: Node, graph: Graph) -> Blueprint | None:
    """`x @ matrix` is a linear layer whose weight is the matrix, transposed."""
    x, name = node.inputs
    if not _is_weight(graph.constants.get(name)) or any(node.attrs.get("flipped", ())):
        return None
    matrix = graph.constants[name]
    if matrix.ndim != 2 or x == name:
        return None
    layer = nn.Linear(len(matrix), matrix.shape[1], bias=False, device="meta")

    def nodes(keys: Keys) -> list[Node]:
        flip = Node(f"{node.name}:matrix", "transpose", (keys["weight"],), {"order": (1, 0)})
        return [flip, node.reading({name: flip.name})]

    return Blueprint(layer, name, {"weight": matrix.T}, Call((x,)), nodes)


def _batch_norm(node: Node, tensors: Tensors, rank: int | None) -> nn.Module | None:
    kinds = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
    affine = {"weight", "bias"} & set(tensors)
    if rank not in kinds or node.attrs.get("training") or len(affine) == 1:
        return None
    channels = len(tensors["running_mean"])
    return kinds[rank](channels, node.attrs["eps"], affine=bool(affine), device="meta")


_EPILOGUE = {"residual", "clamp", "pool"}
_ROLES = ("input", "weight", "bias", "running_mean", "running_var")
_AS_IN_TORCH = "input weight bias"
# How to make each kind of layer, and what its node calls the tensors that have those roles.
_LAYERS: dict[str, tuple[Maker, str]] = {
    **dict.fromkeys(("conv2d", "aten.convolution"), (_convolution, _AS_IN_TORCH)),
    **{
        f"aten.conv{kind}{axes}d": (_convolution, _AS_IN_TORCH)
        for kind in ("", "_transpose")
        for axes in (1, 2, 3)
    },
    **dict.fromkeys(("onnx.Conv", "onnx.ConvTranspose"), (_convolution, "X W B")),
    "winograd2d": (_winograd, _AS_IN_TORCH),
    **dict.fromkeys(("linear", "aten.linear"), (_linear, _AS_IN_TORCH)),
    "onnx.Gemm": (_gemm, "A B C"),
    **dict.fromkeys(("batch_norm", "aten.batch_norm"), (_batch_norm, " ".join(_ROLES))),
}
