"""Old forms of operators, and awkward attributes, against onnxruntime.

ONNX's node tests cover only each operator's newest form.
"""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

from cocolab.errors import InputError
from cocolab.graph.calls import onnx_calls
from cocolab.graph.onnx.reading import read_onnx
from tests.graph.onnx.node_cases import as_tensor, rewritten, run_model

RNG = np.random.default_rng(0)
LAST = np.iinfo(np.int64).max


def real(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def longs(*values):
    return np.array(values, np.int64)


def octets(*shape):
    return RNG.integers(0, 100, shape).astype(np.uint8)


def form(op_type, opset, *inputs, outputs=1, **attributes):
    return pytest.param(op_type, opset, inputs, outputs, attributes, id=f"{op_type}-{opset}")


def one_node(op_type, opset, inputs, outputs, attributes):
    """The model, and the arrays that it takes."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    fed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in fed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model, list(fed.values())


def by_onnxruntime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [source.name for source in session.get_inputs()]
    return list(map(as_tensor, session.run(None, dict(zip(names, arrays, strict=True)))))


def assert_agrees(model, arrays):
    expected = by_onnxruntime(model, arrays)
    torch.testing.assert_close(run_model(model, arrays), expected, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(by_onnxruntime(rewritten(model), arrays), expected, rtol=0, atol=0)


CUBE, IMAGE, FILTERS = real(2, 3, 4), real(2, 4, 7, 6), real(4, 2, 3, 2)
ATTRIBUTES_THAT_BECAME_INPUTS = [
    *(form(name, 11, CUBE) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    form("Softmax", 7, CUBE, axis=0),
    form("Clip", 7, CUBE, min=-0.5),
    form("Clip", 11, CUBE, None, np.float32(0.25)),
    form("Pad", 7, CUBE, pads=[0, 1, -1, 1, 0, 2], value=1.5),
    form("Pad", 7, CUBE, pads=[0, 2, 1, 0, 1, 3], mode="reflect"),
    form("Pad", 11, CUBE, longs(0, -1, 2, 1, 2, -1), mode="edge"),
    form("Pad", 19, CUBE, longs(3, 2), None, longs(-1), mode="wrap"),
    form("Slice", 9, CUBE, starts=[1, -3], ends=[100, -1], axes=[0, 2]),
    form("Slice", 10, CUBE, longs(-1, -9), longs(-LAST, -LAST), longs(2, 1), longs(-2, -1)),
    form("Slice", 13, CUBE, longs(1), longs(LAST), longs(-1), longs(LAST)),
    form("Squeeze", 11, real(1, 3, 1), axes=[-1]),
    form("Squeeze", 13, real(1, 3, 1)),
    form("Unsqueeze", 11, CUBE, axes=[-1, 0]),
    form("Split", 11, CUBE, outputs=2, axis=-1, split=[1, 3]),
    form("Split", 13, CUBE, outputs=3, axis=1),
    form("Split", 13, CUBE),
    form("ReduceSum", 11, CUBE, axes=[0, -1], keepdims=0),
    form("ReduceMean", 13, longs(-7, 2, 1)),
    form("ReduceProd", 7, CUBE, axes=[2, 0]),
    form("ReduceSumSquare", 18, CUBE, noop_with_empty_axes=1),
    form("TopK", 9, longs(1, 3, 3, 0, 3).astype(np.float32), outputs=2, k=2),
    form("Dropout", 7, CUBE, ratio=0.3),
    form("Scatter", 9, real(2, 3), longs([2], [0]), real(2, 1), axis=1),
    form("BatchNormalization", 7, CUBE, *(abs(real(3, 4)) for _ in range(4)), spatial=0),
    form("BatchNormalization", 9, CUBE, *(abs(real(3)) for _ in range(4))),
    form("Gemm", 7, real(3, 2), real(3, 4), real(2, 1), transA=1, alpha=0.5, beta=2.0),
]
ARITHMETIC = [
    form("Div", 7, longs(-7, 7, -7), longs(2, -2, -2)),
    form("Mod", 10, longs(-7, 7, -7), longs(2, -2, -2)),
    form("Mod", 10, longs(-7, 7, -7), longs(2, -2, -2), fmod=1),
    form("Pow", 12, longs(2, 9), floats(3, 0.5)),
    form("Sub", 14, np.array([1, 2**64 - 1], np.uint64), np.array([2, 5], np.uint64)),
    form("Cast", 9, floats(-1.9, 1.9, 0), to=onnx.TensorProto.INT32),
    form("Expand", 8, real(3, 1), longs(2, 1, 0)),
    form("Gather", 7, CUBE, np.int32(-1), axis=-2),
    form("Range", 11, np.float32(0), np.float32(0.3), np.float32(0.1)),
    form("Range", 11, np.int64(5), np.int64(1), np.int64(1)),
    form("LayerNormalization", 17, CUBE, real(4), outputs=3, axis=1),
    form("STFT", 17, real(2, 40, 1), np.int64(5), real(10), np.int64(10)),
]
WINDOWS = [
    *(
        form(name, 11, IMAGE, *weights, auto_pad=auto_pad, strides=[2, 1], **attributes)
        for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
        for name, weights, attributes in [
            ("Conv", [FILTERS], {"group": 2}),
            ("ConvTranspose", [FILTERS, real(2)], {}),
            ("MaxPool", [], {"kernel_shape": [2, 4]}),
            ("AveragePool", [], {"kernel_shape": [2, 4], "count_include_pad": 1}),
        ]
    ),
    *(
        form(name, 19, IMAGE, kernel_shape=[3, 2], strides=[3, 2], pads=pads, ceil_mode=1, **more)
        for pads in ([1, 1, 1, 1], [0, 1, 2, 0])
        for name, more in [
            ("MaxPool", {"dilations": [1, 2]}),
            ("MaxPool", {"outputs": 2, "storage_order": 1}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
            ("LpPool", {"p": 3}),
        ]
    ),
    form("Conv", 7, IMAGE, FILTERS, real(4), group=2, pads=[0, 3, 2, 1], dilations=[2, 1]),
    form("ConvTranspose", 11, IMAGE, FILTERS, strides=[3, 3], auto_pad="SAME_UPPER"),
    form("ConvTranspose", 7, IMAGE, FILTERS, real(4), group=2, pads=[0, 2, 3, 0]),
    form("ConvTranspose", 11, IMAGE, FILTERS, strides=[3, 2], output_shape=[20, 11]),
    form("ConvTranspose", 11, CUBE, real(3, 2, 4), strides=[3], pads=[1, 2], output_padding=[2]),
    form("ConvInteger", 10, octets(1, 2, 5, 5), octets(3, 2, 2, 2), np.uint8(9), pads=[1, 0, 0, 1]),
    form("MatMulInteger", 10, octets(2, 3, 4), octets(4, 5), np.uint8(9), octets(5)),
]
RESIZING = [
    *(
        form(name, opset, IMAGE, floats(1, 1, *scales), mode=mode)
        for mode in ("nearest", "linear")
        for name, opset, scales in [("Upsample", 9, (1.5, 3)), ("Resize", 10, (0.6, 1.7))]
    ),
    form("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 2.5], mode="linear"),
    *(
        form(
            "Resize",
            11,
            *(IMAGE, floats(), floats(), longs(2, 4, *sides)),
            mode=mode,
            coordinate_transformation_mode=transformation,
        )
        for mode, sides, transformation in itertools.product(
            ("nearest", "linear", "cubic"),
            ((14, 4), (1, 9)),
            ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        )
    ),
    form("Resize", 18, IMAGE, None, floats(1, 1, 0.6, 0.5), mode="linear", antialias=1),
    form("RoiAlign", 10, IMAGE, floats([-2, 1, 4, 9], [3, 3, 3, 3]), longs(1, 0), output_height=2),
    form("GridSample", 16, IMAGE, real(2, 3, 3, 2), mode="bilinear", padding_mode="reflection"),
]


def recurrent(op_type, ways=2, lengths=None, peepholes=None, **attributes):
    rows, parts = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type], 2 if op_type == "LSTM" else 1
    inputs = [real(4, 3, 2), real(ways, rows, 2), real(ways, rows, 3), real(ways, 2 * rows)]
    inputs += [lengths, *(real(ways, 3, 3) for _ in range(parts)), *[peepholes] * (parts - 1)]
    direction = "bidirectional" if ways == 2 else "reverse"
    return form(
        op_type, 7, *inputs, outputs=1 + parts, hidden_size=3, direction=direction, **attributes
    )


RECURRENT = [
    *(
        recurrent(op_type, **options)
        for op_type in ("RNN", "GRU", "LSTM")
        for options in ({}, {"ways": 1}, {"lengths": np.array([2, 4, 0], np.int32)}, {"clip": 0.7})
    ),
    recurrent("GRU", linear_before_reset=1),
    recurrent("GRU", linear_before_reset=1, lengths=np.array([2, 4, 1], np.int32)),
    recurrent("LSTM", peepholes=real(2, 9), input_forget=1),
    recurrent(
        "LSTM",
        ways=1,
        activations=["HardSigmoid", "Softsign", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
]
FORMS = [*ATTRIBUTES_THAT_BECAME_INPUTS, *ARITHMETIC, *WINDOWS, *RESIZING, *RECURRENT]
FIELDS = ("op_type", "opset", "inputs", "outputs", "attributes")


@pytest.mark.parametrize(FIELDS, FORMS)
def test_agrees_with_onnxruntime(op_type, opset, inputs, outputs, attributes):
    assert_agrees(*one_node(op_type, opset, inputs, outputs, attributes))


@pytest.mark.parametrize(FIELDS, [*WINDOWS[:-2:3], *RESIZING[::5], *RECURRENT[::3]])
def test_gradients_reach_the_input(op_type, opset, inputs, outputs, attributes):
    model, arrays = one_node(op_type, opset, inputs, outputs, attributes)
    node = read_onnx(model).nodes[0]
    first, *others = (x.double() if x.is_floating_point() else x for x in map(as_tensor, arrays))

    def result(x):
        results = onnx_calls.run(node, [x, *others])
        return results if outputs == 1 else results[0]

    assert torch.autograd.gradcheck(result, first.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (form("Resize", 13, IMAGE, None, floats(1, 1, 2, 2), mode="area"), "Resize.*mode='area'"),
        (recurrent("RNN", activations=["Gelu", "Gelu"]), "RNN.*activations='gelu'"),
        (form("Cast", 13, CUBE, to=onnx.TensorProto.STRING), "Cast.*to=string"),
        (form("Less", 13, *[np.array([2**63], np.uint64)] * 2), "Less.*uint64"),
        (form("Conv", 11, real(1, 1, 2, 2, 2, 2), real(1, 1, 1, 1, 1, 1)), "Conv.*4 spatial"),
        (form("Gather", 13, CUBE, longs(2)), r"'y0' \(Gather\) cannot take float32\[2, 3, 4\]"),
        (form("Squeeze", 11, CUBE, axes=[0]), "not all of size 1"),
    ],
)
def test_what_has_no_answer_is_refused_by_name(case, message):
    model, arrays = one_node(*case.values)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with pytest.raises(InputError, match=message):
        run_model(model, arrays)


def test_the_spectrum_of_a_steady_signal_has_a_phase_in_every_bin():
    """As in onnxruntime. Kokoro's vocoder would divide 0 by 0, and give only NaN."""
    signal = np.linspace(0.01, 0.1, 50, dtype=np.float32).repeat(20).reshape(50, 20, 1)
    inputs = signal, np.int64(5), torch.hann_window(20).numpy()
    (spectrum,) = run_model(*one_node("STFT", 17, inputs, 1, {}))
    assert not (spectrum[..., 1] / spectrum[..., 0]).isnan().any()
