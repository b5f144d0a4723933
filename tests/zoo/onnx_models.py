"""Small ONNX files for tests, written as text, with random weights."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from onnx import numpy_helper

CLASSIFIER = """(float[{batch}, 3, {side}, {side}] picture) => (float[{batch}, 2] scores) {{
    ["/stem/0:Conv"] a = Conv<pads = [1, 1, 1, 1]>(picture, w0)
    [norm] b = BatchNormalization(a, scale, shift, mean, variance)
    c = Relu(b)
    d = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(c, "body.weight", bias)
    axes = Constant<value = int64[2] {{2, 3}}>()
    e = ReduceMean<keepdims = 0>(d, axes)
    [head] f = MatMul(e, matrix)
    scores = Add(offset, f)
}}"""
CLASSIFIER_WEIGHTS = {
    "w0": (8, 3, 3, 3),
    **dict.fromkeys(("scale", "shift", "mean", "variance", "bias"), (8,)),
    "body.weight": (8, 8, 3, 3),
    "matrix": (8, 2),
    "offset": (2,),
}


def write(path, text, weights, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.normal(scale=0.5, size=shape).astype(np.float32)
        values = abs(values) + 0.5 if name == "variance" else values
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, path, format="protobuf")
    return path


def classifier(path, batch=1, side=8):
    return write(path, CLASSIFIER.format(batch=batch, side=side), CLASSIFIER_WEIGHTS)


def session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def by_onnxruntime(path, x):
    runtime = session(path)
    results = tuple(map(torch.tensor, runtime.run(None, {runtime.get_inputs()[0].name: x.numpy()})))
    return results if len(results) > 1 else results[0]


def sample_by_sample(path, x, size=1):
    return torch.cat([by_onnxruntime(path, part) for part in x.split(size)])
