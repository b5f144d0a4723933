"""Faults that other simplifiers have had, each with its right answer."""

import pytest
import torch
from torch.nn import functional

import cocolab
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.to_onnx.export import as_model
from figures.simplifiers import by_onnxruntime
from tests.graph.onnx.models import parsed
from tests.support import Lambda

ZERO_PAD = parsed(
    """(float[1,1,1,2] x) => (float[1,1,1,2] y) {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape=[1,2], strides=[1,2]>(padded)
    }""",
    pads=[0, 0, 0, 1, 0, 0, 0, 1],
)
GEMM_AND_NORM = parsed(
    """(float[1,1] x) => (float[1,1] y) {
        product = Gemm<beta=2.0>(x, weight, bias)
        y = BatchNormalization<epsilon=1.0>(product, scale, shift, mean, variance)
    }""",
    **{"weight": [[3.0]], "bias": [5.0], "scale": [4.0]},
    **{"shift": [1.0], "mean": [1.0], "variance": [3.0]},
)
CASES = {
    "a zero pad before a maximum": (ZERO_PAD, [[[[-3, -1]]]], [[[[0, 0]]]]),
    "the same in torch": (
        lambda x: functional.max_pool2d(functional.pad(x, (1, 1)), (1, 2)),
        [[[[-3, -1]]]],
        [[[[0, 0]]]],
    ),
    "different constants": (lambda x: 3 * x - x / 5, [10], [28]),
    "a small constant": (lambda x: torch.log(x + 1e-9), [0], [-20.7233]),
    "the same after another": (lambda x: torch.log(x + 0.5 + 1e-9), [-0.5], [-20.7233]),
    "a negative scale": (lambda x: -2 * x.relu(), [-1, 2], [0, -4]),
    "the same after a layer": (
        lambda x: -2 * functional.linear(x, torch.tensor([[0.0, 1], [1, 0]])).relu(),
        [2, -1],
        [0, -4],
    ),
    "Gemm's beta": (GEMM_AND_NORM, [[1]], [[25]]),
}


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_right_when_simplified_compiled_and_exported(name, fast_math):
    source, given, wanted = CASES[name]
    x = torch.tensor(given, dtype=torch.float32)
    model = Lambda(lambda _, x: source(x)) if callable(source) else read_onnx(source)
    graph = cocolab.simplify(model, x, fast_math=fast_math)
    exported = as_model(graph)
    (by_runtime,) = by_onnxruntime(exported, {exported.graph.input[0].name: x.numpy()})
    compiled = cocolab.compile(model, x, fast_math=fast_math)
    for found in (graph(x), graph.to_module()(x), compiled(x), torch.from_numpy(by_runtime)):
        torch.testing.assert_close(found, torch.tensor(wanted).float(), rtol=0, atol=1e-4)


def test_gemm_really_takes_the_batch_norm_in():
    assert len(cocolab.simplify(read_onnx(GEMM_AND_NORM), fast_math=True).nodes) == 1
