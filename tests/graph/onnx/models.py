"""Small ONNX models, written as text, and ONNX Runtime's word on them."""

import numpy as np
import onnx
import torch

import cocolab
from cocolab.explore.rewrites.report import operators_in
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.to_onnx.export import as_model
from figures.simplifiers import by_onnxruntime


def parsed(text, opset=17, **tensors):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> net {text}')
    for name, values in tensors.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def left_of(model, *examples, **options):
    """The operators left in the export, once it and the graph have matched ONNX Runtime."""
    graph = cocolab.simplify(read_onnx(model), **options)
    exported = as_model(graph)
    onnx.checker.check_model(exported, full_check=True)
    for example in examples:
        tensors = example if isinstance(example, tuple) else (example,)
        inputs = {i.name: t.numpy() for i, t in zip(model.graph.input, tensors, strict=False)}
        wanted, found = by_onnxruntime(model, inputs), graph(**inputs)
        torch.testing.assert_close(by_onnxruntime(exported, inputs), wanted, rtol=1e-4, atol=1e-4)
        found = list(found) if isinstance(found, tuple) else [found]
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    return dict(operators_in(exported))
