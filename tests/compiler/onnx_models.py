"""Small ONNX models, written as text."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape, dtype=np.float32)


def written(folder, text, opset=20, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net {text}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def by_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def classifier(folder):
    """On NHWC pictures, with unnamed layers and every activation that a loop knows."""
    text = """(float[batch, 9, 10, 3] picture) => (float[batch, 5] scores) {
        x = Transpose<perm = [0, 3, 1, 2]>(picture)
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        b = PRelu(a, slopes)
        c = LeakyRelu<alpha = 0.2>(b)
        d = HardSwish(c)
        e = HardSigmoid<alpha = 0.3, beta = 0.4>(a)
        f = Gelu<approximate = "tanh">(d)
        g = Mul(e, f)
        h = Gelu(g)
        i = Conv<strides = [2, 2]>(h, second)
        j = Flatten(i)
        k = Gemm(j, hidden)
        l = Relu(k)
        m = MatMul(l, head)
        scores = Softmax(m)
    }"""
    shapes = {"first": (4, 3, 3, 3), "slopes": (4, 1, 1), "second": (2, 4, 3, 3)}
    shapes |= {"hidden": (32, 6), "head": (6, 5)}
    return written(folder, text, **{name: 0.4 * normal(*shape) for name, shape in shapes.items()})


def awkward(folder):
    """With a loop around a branch, formulas in the sizes, and shapes that depend on the data."""
    text = """(float[n, m] x, int64 turns) => (float[?, ?] y, int64[2, ?] places, float[?] z) {
        size = Shape(x)
        two = Constant<value = int64[2] {1, 2}>()
        half = Div(size, two)
        ones = ConstantOfShape<value = float[1] {1.5}>(half)
        weighted = MatMul(x, weight)
        rectified = Relu(weighted)
        places = NonZero(rectified)
        found = Shape(places)
        filled = ConstantOfShape<value = float[1] {0.5}>(found)
        all = Constant<value = int64[1] {-1}>()
        flat = Reshape(filled, all)
        doubled = Add(flat, flat)
        z = Tanh(doubled)
        y = Loop(turns, , ones) <body = turn (int64 i, bool go, float[?, ?] s)
                                             => (bool on, float[?, ?] next) {
            on = Identity(go)
            first = Constant<value = int64 {1}>()
            early = Less(i, first)
            next = If(early) <
                then_branch = yes () => (float[?, ?] p) { p = Add(s, s) },
                else_branch = no () => (float[?, ?] q) {
                    top = ReduceMax<keepdims = 0>(x)
                    q = Mul(s, top)
                }>
        }>
    }"""
    return written(folder, text, weight=normal(6, 3))
