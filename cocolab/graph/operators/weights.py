"""Which inputs of a layer are its weights, for own operators and for calls alike."""

from typing import NamedTuple

from cocolab.graph.node import Node, Ref, leaves_of

# The axes of a weight that lie inside one filter. A transposed convolution's first does too.
ROWS, COLUMNS = slice(-1, None), slice(-2, -1)
FILTERS, TRANSPOSED_FILTERS = slice(1, None), slice(2, None)


class Weights(NamedTuple):
    """Where a layer has its weights, and what may be done with them."""

    places: tuple[int | str, ...] = ()  # an own operator's inputs, or the arguments of a call
    filter_axes: slice | None = None  # None if they are never rounded to int8
    may_be_sparse: bool = False  # whether a file may hold the first in a sparse format

    def names_in(self, node: Node) -> list[str]:
        given = [
            node.attrs.get(place) if isinstance(place, str) else Ref(node.inputs[place])
            for place in self.places
        ]
        return [ref.name for ref in leaves_of(given, Ref)]


def _each(prefix: str, names: str, weights: Weights) -> dict[str, Weights]:
    return {f"{prefix}.{name}": weights for name in names.split()}


# The calls that are layers. torch's are named without their overload.
WEIGHTS_OF_CALLS = {
    **_each("aten", "conv1d conv2d conv3d", Weights(("weight",), FILTERS, True)),
    **_each(
        "aten",
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        Weights(("weight",), TRANSPOSED_FILTERS, True),
    ),
    **_each("aten", "convolution conv_tbc", Weights(("weight",), None, True)),
    **_each("aten", "linear", Weights(("weight",), ROWS, True)),
    **_each("aten", "matmul mm addmm", Weights(("other", "mat2"), COLUMNS)),
    **_each("aten", "gru lstm rnn_tanh rnn_relu", Weights(("params",), ROWS)),
    **_each(
        "aten", "gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell", Weights(("w_ih", "w_hh"), ROWS)
    ),
    **_each("aten", "_convolution bilinear bmm addbmm baddbmm", Weights()),
    **_each("aten", "chain_matmul linalg_matmul", Weights()),
    **_each("onnx", "Conv", Weights(("W",), FILTERS, True)),
    **_each("onnx", "ConvTranspose", Weights(("W",), TRANSPOSED_FILTERS, True)),
    **_each("onnx", "Gemm MatMul", Weights(("B",), COLUMNS, True)),
    **_each("onnx", "MatMulInteger", Weights(("B",), None, True)),
    **_each("onnx", "GRU LSTM RNN", Weights(("W", "R"), ROWS)),
    **_each("onnx", "CausalConvWithState ConvInteger DeformConv QLinearConv", Weights()),
    **_each("onnx", "GroupedMatMul LinearAttention QLinearMatMul", Weights()),
}
