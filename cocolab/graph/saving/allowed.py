"""The operators that a `.coco` file may name, and the attributes that it may give them.

They compute a result from their arguments and do nothing else. The list only ever grows, so that
every saved file keeps opening.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch

from cocolab.errors import InputError
from cocolab.graph.calls import onnx_calls, torch_calls
from cocolab.graph.node import Node
from cocolab.graph.operators import ELEMENTWISE
from cocolab.graph.sizes import Size
from cocolab.support.torch_private import schema_of

_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip copysign cos cosh div elu eq erf
    erfc exp exp2 expm1 floor floor_divide fmod frac ge gelu glu gt hardshrink hardsigmoid hardswish
    hardtanh hypot isfinite isinf isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid
    logaddexp logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mish mul nan_to_num ne neg pow prelu reciprocal relu relu6 remainder round rrelu rsqrt rsub selu
    sigmoid sign silu sin sinh softplus softshrink sqrt square sub tan tanh threshold true_divide
    trunc where __and__ __or__ __xor__
"""
_REDUCTIONS = """
    _log_softmax _softmax all amax amin any argmax argmin argsort cdist cosine_similarity
    count_nonzero cumprod cumsum diff linalg_norm linalg_vector_norm log_softmax logsumexp max mean
    median min norm pairwise_distance prod softmax sort std std_mean sum topk var var_mean
"""
_LAYERS = """
    _adaptive_avg_pool2d _native_batch_norm_legit adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d addmm
    affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bilinear
    bmm channel_shuffle col2im conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution dot dropout einsum embedding feature_alpha_dropout feature_dropout
    grid_sampler group_norm gru gru_cell im2col instance_norm layer_norm linear lstm lstm_cell
    matmul max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_unpool2d mm mv native_dropout native_group_norm native_layer_norm outer pixel_shuffle
    pixel_unshuffle rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention tensordot upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d _weight_norm
"""
_MOVEMENT = """
    _to_copy alias broadcast_tensors broadcast_to cat chunk clone concat concatenate
    constant_pad_nd contiguous copy detach diagonal expand expand_as flatten flip gather hstack
    index index_add index_put index_select lift_fresh_copy masked_select meshgrid movedim mT narrow
    nonzero numpy_T one_hot pad permute reflection_pad1d reflection_pad2d repeat repeat_interleave
    replication_pad1d replication_pad2d reshape reshape_as roll rot90 scatter scatter_add select
    select_scatter slice slice_scatter split split_with_sizes squeeze stack swapaxes t
    take_along_dim tensor_split tile to transpose tril triu type_as unbind unflatten unfold
    unsafe_chunk unsafe_split unsqueeze vstack
"""
_MAKERS = """
    arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like rand
    rand_like randn randn_like scalar_tensor zeros zeros_like
"""
_SIZES = "_assert_scalar _local_scalar_dense item sym_numel sym_size"
_SIGNALS = """
    complex fft_fft fft_fft2 fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2 imag real
    view_as_complex view_as_real
"""

STORABLE = frozenset(
    " ".join((_ELEMENTWISE, _REDUCTIONS, _LAYERS, _MOVEMENT, _MAKERS, _SIZES, _SIGNALS)).split()
)


Check = Callable[[Any], bool]
_MOST_OUTPUTS = 2**16


class Form(NamedTuple):
    """How many inputs one of cocolab's own operators has, and what each attribute must be."""

    inputs: Container[int]
    attrs: dict[str, Check]


def _a(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _some(check: Check, count: int | None = None) -> Check:
    return lambda xs: type(xs) is tuple and count in (None, len(xs)) and all(map(check, xs))


def _are_bounds(pair: Any) -> bool:
    return _some(_a(int, float), 2)(pair) and pair[0] <= pair[1]


def _is_undilated(pair: Any) -> bool:
    return _some(_WHOLE, 2)(pair) and pair == (1, 1)


def _is_position_or_span(entry: Any) -> bool:
    return _SIZE(entry) or _some(_a(int, Size, type(None)), 3)(entry)


_WHOLE, _SIZE, _TRUTH, _TYPE = _a(int), _a(int, Size), _a(bool), _a(torch.dtype)
_SLIDING = {"stride": _some(_WHOLE, 2), "padding": _some(_WHOLE, 4), "dilation": _some(_WHOLE, 2)}
_POOLING = {**_SLIDING, "taps": _some(_WHOLE, 2), "ceil_mode": _TRUTH}

# What only fusion makes is not here: a loop, and a layer's "residual", "clamp" and "pool".
_OWN = {
    **{op: Form([operator.arity], {}) for op, operator in ELEMENTWISE.items()},
    "pow": Form([1], {"exponent": _a(int, float)}),
    "clamp": Form([1], {"clamp": _are_bounds}),
    "cast": Form([1], {"dtype": _TYPE}),
    "conv2d": Form([2, 3], {**_SLIDING, "groups": _WHOLE}),
    "linear": Form([2, 3], {}),
    "matmul": Form([2], {"flipped": _some(_TRUTH, 2)}),
    "batch_norm": Form([5], {"eps": _a(float)}),
    "max_pool2d": Form([1], _POOLING),
    "avg_pool2d": Form([1], {**_POOLING, "dilation": _is_undilated, "count_padding": _TRUTH}),
    "adaptive_avg_pool2d": Form([1], {"size": _some(_WHOLE, 2)}),
    "reshape": Form([1], {"shape": _some(_SIZE), "contiguous": _a(bool, type(None))}),
    "transpose": Form([1], {"order": _some(_WHOLE)}),
    "slice": Form([1], {"index": _some(_is_position_or_span)}),
    "concat": Form(range(1, 2**31), {"axis": _WHOLE}),
    "expand": Form([1], {"shape": _some(_SIZE)}),
    "pad": Form([1], {"widths": _some(_some(_SIZE, 2)), "value": _a(int, float, bool)}),
    "sizes": Form([0], {"values": _some(_SIZE), "shape": _some(_WHOLE), "dtype": _TYPE}),
}


def check_node(node: Node) -> None:
    """Refuse a node from a file, unless an importer or a rule could have made one like it.

    What depends on shapes is checked later, by each operator's shape rule.
    """
    if not is_storable(node.op):
        raise InputError(f"{node.op!r} is not one of cocolab's operators")
    if node.op in _OWN:
        inputs, checks = _OWN[node.op]
        if len(node.inputs) not in inputs:
            raise InputError(f"the {node.op} {node.label!r} has {len(node.inputs)} inputs")
    elif node.op.startswith(onnx_calls.PREFIX):
        checks = _onnx_checks(node)
    else:  # torch checks a call against its own schema
        return
    for name in {**checks, **node.attrs}:
        if name not in checks or not checks[name](node.attrs.get(name)):
            raise InputError(
                f"the {node.op} {node.label!r} cannot have {name}={node.attrs.get(name)!r}"
            )


def _onnx_checks(node: Node) -> dict[str, Check]:
    from cocolab.graph.calls.onnx_schemas import schema_of  # `onnx` is slow to import

    opset = node.attrs.get("opset")
    schema = schema_of(node.op.removeprefix(onnx_calls.PREFIX), opset) if _WHOLE(opset) else None
    if schema is None:
        raise InputError(f"{node.op!r} does not exist in opset {opset!r}")
    names = (*schema.inputs, *schema.kinds, "opset", "captured", "declared")
    return {
        **dict.fromkeys(names, lambda _: True),
        **dict.fromkeys(schema.required, lambda value: value is not None),
        "outputs": lambda count: _WHOLE(count) and 0 < count <= _MOST_OUTPUTS,
    }


def is_storable(op: str) -> bool:
    if op in torch_calls.PYTHON_FUNCTIONS or op in _OWN:
        return True
    if op.startswith(onnx_calls.PREFIX):
        return op.removeprefix(onnx_calls.PREFIX) in onnx_calls.REFERENCES
    listed = op.startswith("aten.") and op.split(".")[1] in STORABLE
    return listed and not schema_of(torch_calls.overload(op)).is_mutable
