"""From ONNX, or torch, through the simplifier and out to ONNX again."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.graph.onnx import writing
from cocolab.graph.onnx.export import as_model
from cocolab.graph.onnx.reading import read_onnx
from figures.simplifiers import by_onnxruntime, encoder
from tests.graph.onnx.models import left_of, parsed
from tests.support import Lambda, assert_matches

FLATTEN = """(float[batch,rows,4] x) => (float[batch,?] y) {
    shape = Shape(x)
    n = Gather(shape, zero)
    row = Unsqueeze(n, zeros)
    target = Concat<axis=0>(row, rest)
    y = Reshape(x, target)
}"""
BRANCH = """(float[batch,4] x) => (float[batch,4] y) {
    shape = Shape(x)
    n = Gather(shape, zero)
    single = Equal(n, one)
    y = If(single) <
        then_branch = a () => (float[batch,4] t) { t = Neg(x) },
        else_branch = b () => (float[batch,4] e) { r = Relu(x)  e = Relu(r) }
    >
}"""


def sides(value):
    return [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]


def test_shape_arithmetic_folds_though_the_sizes_stay_free():
    model = parsed(FLATTEN, zero=0, zeros=[0], rest=[-1])
    assert left_of(model, torch.randn(1, 2, 4), torch.randn(3, 5, 4)) == {"Reshape": 1}


@pytest.mark.parametrize("opset", [11, 17])
def test_sizes_that_are_needed_as_numbers_are_computed(opset):
    model = parsed(
        """(float[a,b] x) => (int64[2] sizes, float[?] part) {
            shape = Shape(x)
            less = Sub(shape, three)
            squares = Mul(less, less)
            halves = Div(shape, two)
            sizes = Add(squares, halves)
            flat = Reshape(x, all)
            end = Slice(halves, zero, one)
            part = Slice(flat, one, end)
        }""",
        opset,
        **{"three": 3, "two": 2, "all": [-1], "zero": [0], "one": [1]},
    )
    left_of(model, torch.randn(1, 1), torch.randn(7, 2), torch.randn(0, 5))


def test_if_folds_once_its_condition_is_known():
    model, one, three = parsed(BRANCH, zero=0, one=1), torch.randn(1, 4), torch.randn(3, 4)
    assert "If" in left_of(model, one, three)
    assert left_of(model, one, shapes={"batch": 1}) == {"Neg": 1}
    assert left_of(model, three, shapes={"x": (3, 4)}) == {"Relu": 1}


def test_if_folds_on_a_large_constant_too():
    text = BRANCH.replace("shape = Shape(x)", "").replace("Gather(shape, zero)", "ReduceMax(table)")
    assert left_of(parsed(text, table=[1] * 1000, one=1), torch.randn(2, 4)) == {"Neg": 1}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"bach": 1}, "Did you mean 'batch'"),
        ({"x": (1, 5)}, "cannot be"),
        ({"x": (1, 4), "batch": 2}, "both 1 and 2"),
        ({"batch": -2}, "whole number"),
    ],
)
def test_a_shape_that_misfits_is_refused(shapes, message):
    with pytest.raises(cocolab.Error, match=message):
        cocolab.simplify(read_onnx(parsed(BRANCH, zero=0, one=1)), shapes=shapes)


def test_shapes_that_depend_on_the_data_survive():
    model = parsed(
        """(float[n] x) => (float[?,1] y) {
            kept = NonZero(x)
            flat = Reshape(kept, all)
            values = Gather(x, flat)
            scaled = Mul(values, one)
            shape = Shape(scaled)
            target = Concat<axis=0>(shape, ones)
            y = Reshape(scaled, target)
        }""",
        **{"all": [-1], "one": 1.0, "ones": [1]},
    )
    assert "Mul" not in left_of(model, torch.tensor([0.0, 2, 3]), torch.tensor([5.0, 0]))


def test_names_free_sizes_and_metadata_are_kept(tmp_path):
    model = parsed(
        """(float[batch,2] "in:0", float[1] idle) => (float[batch,2] a, float[batch,2] b,
            float[batch,2] c, float[1] d) {
            a = Identity("in:0")  b = Exp("in:0")  c = Exp("in:0")  d = Neg(weight)
        }""",
        weight=[1.0],
    )
    onnx.helper.set_model_props(model, {"classes": "cat,dog"})
    example = torch.randn(5, 2), torch.ones(1)
    assert left_of(model, example) == {"Exp": 1, "Identity": 3}
    cocolab.simplify(read_onnx(model), example).to_onnx(tmp_path / "out.onnx")
    written = onnx.load(tmp_path / "out.onnx")
    assert written.metadata_props == model.metadata_props
    assert written.graph.input == model.graph.input
    assert written.graph.output == model.graph.output


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_an_old_opset_gets_its_own_spelling(opset):
    model = parsed(
        """(float[n,3] x, float[n,2] z) => (float[3,2] y) {
            t = Transpose(x)  y = MatMul(t, z)
        }""",
        opset,
    )
    assert left_of(model, (torch.randn(4, 3), torch.randn(4, 2))) == {"Gemm": 1}


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    random = np.random.default_rng(0)
    model = parsed(
        """(float[1,4,3] x) => (float[1,6,4] y) {
            c = ConvTranspose<group=2>(x, w)  y = BatchNormalization(c, a, b, m, v)
        }""",
        w=random.standard_normal((4, 3, 2)),
        **{name: random.random(6) + 0.5 for name in "abmv"},
    )
    assert left_of(model, torch.randn(1, 4, 3), fast_math=True) == {"ConvTranspose": 1}


def test_a_large_model_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INNER_BYTES", 1000)
    network, x = nn.Linear(40, 30).eval(), torch.randn(2, 40)
    cocolab.simplify(network, x).to_onnx(tmp_path / "big.onnx")
    assert (tmp_path / "big.onnx.data").stat().st_size == 4 * 40 * 30
    onnx.checker.check_model(tmp_path / "big.onnx")
    assert_matches(cocolab.simplify(tmp_path / "big.onnx")(x), network(x))


def test_a_module_traced_on_one_sample_exports_with_a_free_batch():
    network = Lambda(lambda m, x: {"low": m.encoder(x).chunk(2, -1)[0]}, encoder=encoder(1, 8))
    model = as_model(cocolab.simplify(network, torch.randn(1, 3, 8), fast_math=True))
    onnx.checker.check_model(model, full_check=True)
    (source,), (result,) = model.graph.input, model.graph.output
    assert (result.name, sides(source), sides(result)) == ("low", ["batch", 3, 8], ["batch", 3, 4])
    for x in (torch.randn(1, 3, 8), torch.randn(4, 3, 8)):
        (found,) = by_onnxruntime(model, {source.name: x.numpy()})
        assert_matches(torch.from_numpy(found), network(x)["low"])


def test_inputs_that_must_agree_share_one_batch():
    network = Lambda(lambda _, x, y, table: (x + y) @ table)
    model = as_model(cocolab.simplify(network, (*torch.ones(2, 3, 4), torch.ones(4, 5))))
    assert list(map(sides, model.graph.input)) == [["batch", 4], ["batch", 4], [4, 5]]


def test_a_module_that_branches_on_the_batch_exports_for_the_example_and_says_so():
    graph = cocolab.simplify(Lambda(lambda _, x: x + 1 if x.shape[0] > 4 else x), torch.ones(6, 2))
    with pytest.warns(CocolabWarning, match="only the example's"):
        assert sides(as_model(graph).graph.input[0]) == [6, 2]
