"""A small file cannot ask for more memory than a machine has."""

import onnx
import pytest
import torch
from onnx import TensorProto, helper

import cocolab
from cocolab.graph.onnx.reading import read_onnx
from tests.graph.onnx.models import parsed

PRODUCT = """(float[n,100000] x) => (float[n,?] y) {{ w = {}  y = MatMul(x, w) }}"""


def sparse():
    model = parsed(PRODUCT.format("Identity(table)"))
    values = helper.make_tensor("table", TensorProto.FLOAT, [1], [1.0])
    places = helper.make_tensor("places", TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [10**5] * 2))
    return model


HUGE = {
    "weight": parsed(PRODUCT.format("ConstantOfShape(size)"), size=[10**5, 10**5]),
    "smaller weight": parsed(PRODUCT.format("Expand(one, size)"), one=1.0, size=[10**5, 10**4]),
    "range": parsed(PRODUCT.format("Range(one, end, one)"), one=1.0, end=1e10),
    "sparse": sparse(),
    "input": parsed("(float[1,3,100000,100000] x) => (float[1,3,?,?] y) { y = Relu(x) }"),
    "result": parsed("(float[n,100000] x) => (float[?,?] y) { y = Tile(x, k) }", k=[10**5, 1]),
}


@pytest.mark.parametrize("name", HUGE)
@pytest.mark.parametrize(
    "entry",
    [
        cocolab.simplify,
        cocolab.load_model,
        lambda path: cocolab.compile(path, torch.ones(1, 10**5)),
    ],
    ids=["simplify", "load_model", "compile"],
)
def test_a_file_that_asks_for_too_much_memory_is_refused(name, entry, tmp_path):
    onnx.save(HUGE[name], tmp_path / "huge.onnx")
    with pytest.raises(cocolab.Error, match=r"the limit is \d+ GiB"):
        entry(tmp_path / "huge.onnx")


def test_the_limit_is_for_one_sample():
    model = parsed("(float[n,3,1024,1024] x) => (float[n,3,1024,1024] y) { y = Relu(x) }")
    graph = cocolab.simplify(read_onnx(model), shapes={"n": 10_000})
    assert graph.input_types[0].shape == (10_000, 3, 1024, 1024)
