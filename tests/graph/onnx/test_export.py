"""From ONNX, or torch, through the simplifier and out to ONNX again."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.to_onnx import writing
from cocolab.graph.to_onnx.export import as_model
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
    assert left_of(model, torch.randn(1, 2, 4), torch.randn(3, 5, 4)) == {"Flatten": 1}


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


SHAPE_OF = "(float[{}] x) => (int64[?] y) {{ r = {}  y = Shape(r) }}"


@pytest.mark.parametrize(
    ("sides", "node", "opset", "tensors", "shape"),
    [
        ("1,1,10,10", 'Resize(x, "", s)', 13, {"s": [1, 1, 0.7, 0.9]}, (1, 1, 10, 10)),
        ("n", "Slice(x, a, b, z, a)", 10, {"a": [-1], "b": [-4], "z": [0]}, (8,)),
        ("1,3", 'Einsum<equation="ij,ij->i">(x, w)', 12, {"w": np.ones((2, 3))}, (1, 3)),
        (
            "1,1,n",
            'ConvTranspose<auto_pad="SAME_UPPER", strides=[2], output_padding=[1]>(x, w)',
            13,
            {"w": np.ones((1, 1, 3))},
            (1, 1, 5),
        ),
        (
            "1,1,5",
            'MaxPool<auto_pad="VALID", ceil_mode=1, kernel_shape=[2], strides=[2]>(x)',
            13,
            {},
            (1, 1, 5),
        ),
        ("s,s", "Transpose(x)", 13, {}, (4, 6)),
        ("1,3", "Squeeze(x, none)", 13, {"none": np.zeros(0, np.int64)}, (1, 3)),
    ],
)
def test_a_shape_is_foreseen_as_the_runtime_makes_it(sides, node, opset, tensors, shape):
    left_of(parsed(SHAPE_OF.format(sides, node), opset, **tensors), torch.ones(shape))


@pytest.mark.parametrize("opset", [11, 17])
def test_empty_tensors_are_reshaped_as_before(opset):
    model = parsed(
        """(float[n,2,past,4] x, float[found,m,4] boxes) => (float[?,?,4] y, float[?,?] flat) {
            shape = Shape(x)
            batch = Slice(shape, zero, one)
            heads = Mul(batch, two)
            target = Concat<axis=0>(heads, rest)
            y = Reshape(x, target)
            flat = Flatten(boxes)
        }""",
        opset,
        **{"zero": [0], "one": [1], "two": [2], "rest": [-1, 4]},
    )
    left_of(model, *((torch.ones(3, 2, n, 4), torch.ones(n, 5, 4)) for n in (0, 2)))


def test_a_computed_size_may_be_a_remainder_a_crop_or_minus_one():
    model = parsed(
        """(float[n] x, float[m] z) => (float[?] padded, float[?] same, int64[1] rest) {
            length = Shape(x)
            rest = Mod(seven, length)
            lacking = Sub(seven, length)
            pads = Concat<axis=0>(zero, lacking)
            padded = Pad(x, pads)
            other = Shape(z)
            less = Sub(other, one)
            same = Reshape(x, less)
        }""",
        **{"seven": [7], "zero": [0], "one": [1]},
    )
    left_of(model, (torch.ones(4), torch.ones(5)), (torch.ones(9), torch.ones(0)))


@pytest.mark.parametrize(
    ("opset", "left"), [(16, 14), (17, 6), (20, 2)], ids=["neither", "LayerNorm", "both"]
)
def test_long_spellings_fuse_where_the_opset_has_the_operator(opset, left):
    mean = "ReduceMean({}, last)" if opset >= 18 else "ReduceMean<axes=[-1]>({})"
    model = parsed(
        f"""(float[n,3] x) => (float[n,3] y) {{
            m = {mean.format("x")}  d = Sub(x, m)  p = Pow(d, two)  v = {mean.format("p")}
            a = Add(v, eps)  s = Sqrt(a)  q = Div(d, s)  u = Mul(q, gain)  z = Add(u, gain)
            t = Div(z, root)  e = Erf(t)  g = Add(e, one)  h = Mul(z, g)  y = Mul(h, half)
        }}""",
        opset,
        **{"two": 2.0, "eps": 1e-5, "gain": [1.0, -2, 3], "last": [-1]},
        **{"root": 2**0.5, "one": 1.0, "half": 0.5},
    )
    assert sum(left_of(model, torch.randn(4, 3), fast_math=True).values()) == left


def test_zeros_for_a_first_state_and_a_pad_before_a_convolution_go():
    model = parsed(
        """(float[5,2,3] x) => (float[5,1,2,4] y) {
            p = Pad(x, pads)  c = Conv(p, kernel)
            state = ConstantOfShape(size)
            y = LSTM<hidden_size=4>(c, w, r, "", "", state, state)
        }""",
        **{"pads": [0, 0, 1, 0, 0, 1], "kernel": np.ones((2, 2, 3)), "size": [1, 2, 4]},
        **{"w": np.full((1, 16, 3), 0.1), "r": np.full((1, 16, 4), 0.1)},
    )
    assert left_of(model, torch.randn(5, 2, 3), fast_math=True) == {"Conv": 1, "LSTM": 1}
    assert len(cocolab.simplify(read_onnx(model)).constants) == 3


@pytest.mark.parametrize("name", ["program", "forward", "runs_samples_apart"])
def test_a_weight_may_have_the_name_of_a_modules_attribute(name, tmp_path):
    model = parsed(f"(float[2] x) => (float[2] y) {{ y = Mul(x, {name}) }}", **{name: [2.0, 3]})
    onnx.save(model, tmp_path / "named.onnx")
    assert cocolab.load_model(tmp_path / "named.onnx")(torch.ones(2)).tolist() == [2, 3]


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


def test_a_model_and_its_weights_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INNER_BYTES", 1000)
    path, weights, x = tmp_path / "big.onnx", tmp_path / "big.onnx.data", torch.randn(2, 40)
    weights.write_bytes(b"earlier")
    path.mkdir()  # so that the model cannot be written
    with pytest.raises(cocolab.Error, match="Cannot write"):
        cocolab.simplify(nn.Linear(40, 30).eval(), x).to_onnx(path)
    assert weights.read_bytes() == b"earlier"
    assert set(tmp_path.iterdir()) == {path, weights}
