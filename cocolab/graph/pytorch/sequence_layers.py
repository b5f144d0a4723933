"""Has recurrent, attention and Winograd layers export as the compiler wants them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cocolab.errors import InputError
from cocolab.graph.calls.recurrences import STAND_INS
from cocolab.graph.node import TensorType
from cocolab.graph.winograd import output_size, winograd2d
from cocolab.support import torch_private

PACKED = (
    "A PackedSequence cannot be compiled, because its shapes depend on its values. Give a padded "
    "tensor and pick each sample's last step from the output, or give one sample at a time."
)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.Embedding, nn.MultiheadAttention, nn.Conv1d)


def reads_sequences(module: nn.Module) -> bool:
    return any(isinstance(part, _SEQUENCE_LAYERS) for part in module.modules())


def has_picture(types: Sequence[TensorType]) -> bool:
    return any(len(kind.shape) > 3 and kind.dtype.is_floating_point for kind in types)


@contextlib.contextmanager
def exportable_layers() -> Iterator[None]:
    with torch_private.masks_unread(), _Substitutions():
        yield


class _Substitutions(TorchFunctionMode):
    """Swaps torch's functions for ones that export well.

    While any such mode is on, torch's attention layers also keep off their fused fast path.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch_private.pack_padded_sequence:
            raise InputError(PACKED)
        if function in STAND_INS:
            return STAND_INS[function](*args, **kwargs)
        if function is winograd2d:
            return _whole_winograd(*args, **kwargs)
        if function is functional.multi_head_attention_forward and kwargs.get("need_weights"):
            fused, _ = function(*args, **kwargs | {"need_weights": False, "is_causal": False})
            return torch.ops.cocolab.either_attention(fused, *function(*args, **kwargs))
        if function is functional.interpolate and kwargs["mode"] == "area" and args[0].ndim == 4:
            return _resize_by_area(args[0], kwargs["size"], kwargs["scale_factor"])
        return function(*args, **kwargs)


def _resize_by_area(pictures: Tensor, size: Any, factor: Any) -> Tensor:
    """Resize as `interpolate(mode="area")` does.

    torch's own asks whether the result is one pixel, and the trace would hold to its answer.
    """
    if size is None:
        sides = zip(pictures.shape[2:], torch_private.pair(factor), strict=True)
        size = [torch.sym_int(side * share) for side, share in sides]
    return torch_private.adaptive_avg_pool2d(pictures, torch_private.pair(size))


# An export sees one opaque operator, which is imported as cocolab's own.
@torch.library.custom_op("cocolab::winograd2d", mutates_args=())
def _whole_winograd(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    top, left, bottom, right = padding
    return winograd2d(x, weight, bias, (top, left, bottom, right))


@_whole_winograd.register_fake
def _winograd_result(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], *output_size(x.shape, padding))


# MultiheadAttention spells its attention out so as to return the weights, which it does by default
# and which few networks read. So both spellings are traced, and one is chosen afterwards.
@torch.library.custom_op("cocolab::either_attention", mutates_args=())
def _either_attention(fused: Tensor, spelled: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return spelled.clone(), weights.clone()


_either_attention.register_fake(lambda fused, spelled, weights: (spelled.clone(), weights.clone()))


def choose_attention(program: Any) -> None:
    """Keep `scaled_dot_product_attention` wherever nothing reads the attention's weights."""
    marker = torch.ops.cocolab.either_attention.default
    for node in program.graph.find_nodes(op="call_function", target=marker):
        fused, spelled, weights = node.args
        needs_weights = any(item.args[1] == 1 and item.users for item in node.users)
        with torch_private.updating_signature(program):
            for item in list(node.users):
                chosen = (spelled if needs_weights else fused, weights)[item.args[1]]
                item.replace_all_uses_with(chosen)
                program.graph.erase_node(item)
        program.graph.erase_node(node)
