"""The operators that a `.coco` file may name, and the attributes that it may give them.

They compute a result from their arguments and do nothing else. The list only ever grows, so that
every saved file keeps opening.
"""

from cocolab.errors import InputError
from cocolab.graph.calls import onnx_calls, torch_calls
from cocolab.graph.node import Node
from cocolab.graph.operators import OPERATORS
from cocolab.graph.operators.base import INT, Check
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

_MOST_OUTPUTS = 2**16


def check_node(node: Node) -> None:
    """Refuse a node from a file, unless an importer or a rule could have made one like it.

    What depends on shapes is checked later, by each operator's shape rule.
    """
    if not is_storable(node.op):
        raise InputError(f"{node.op!r} is not one of cocolab's operators")
    if operator := OPERATORS.get(node.op):
        checks = operator.attrs or {}
        if not 0 <= len(node.inputs) - operator.arity <= operator.optional_inputs:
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
    schema = schema_of(node.op.removeprefix(onnx_calls.PREFIX), opset) if INT(opset) else None
    if schema is None:
        raise InputError(f"{node.op!r} does not exist in opset {opset!r}")
    names = (*schema.inputs, *schema.kinds, "opset", "captured", "declared")
    return {
        **dict.fromkeys(names, lambda _: True),
        **dict.fromkeys(schema.required, lambda value: value is not None),
        "outputs": lambda count: INT(count) and 0 < count <= _MOST_OUTPUTS,
    }


def is_storable(op: str) -> bool:
    if op in OPERATORS:
        return OPERATORS[op].attrs is not None
    if op in torch_calls.PYTHON_FUNCTIONS:
        return True
    if op.startswith(onnx_calls.PREFIX):
        return op.removeprefix(onnx_calls.PREFIX) in onnx_calls.REFERENCES
    listed = op.startswith("aten.") and op.split(".")[1] in STORABLE
    return listed and not schema_of(torch_calls.overload(op)).is_mutable
