"""What the reader makes of a model, and what it says about a bad one."""

import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, parser

from cocolab.errors import FileError, FormatError, InputError
from cocolab.graph.calls import onnx_calls
from cocolab.graph.calls.onnx_protos import node_proto, tensor_of, tensor_proto
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.onnx.survey import MAX_NESTING
from tests.graph.onnx.node_cases import rewritten, run_model
from tests.graph.onnx.test_old_opsets import assert_agrees, floats, one_node, real


def model_of(nodes, header="(float[2] x) => (float[2] y)", opset=17, functions=""):
    preamble = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>'
    return parser.parse_model(f"{preamble} graph_name {header} {{ {nodes} }} {functions}")


def weighted():
    return model_of("y = Mul(x, w)", "(float[2] x) => (float[2] y) <float[2] w = {2, 3}>")


def test_a_node_has_the_names_and_defaults_of_its_opset():
    old = read_onnx(model_of("[total] y = ReduceSum<axes = [0]>(x)", opset=11))
    attrs = {"data": Ref("%x"), "axes": [0], "keepdims": 1, "opset": 11, "outputs": 1}
    assert old.nodes == [Node.call("%y", "onnx.ReduceSum", attrs, "total")]
    assert (old.opset, old.signature, old.result) == (11, ((Ref("%x"),), {}), Ref("%y"))
    assert [a.name for a in node_proto(old.nodes[0], str, ["y"]).attribute] == ["axes"]

    new = read_onnx(model_of("a = Constant<value_ints = [0]>() y = ReduceSum(x, a)"))
    assert [node.attrs["axes"] for node in new.nodes] == [Ref("a")]
    assert new.constants["a"].tolist() == [0]


def test_several_outputs_are_picked_from_a_list_whose_name_is_free():
    model = model_of("a, b = Split(x) c = Neg(a) y = Concat<axis = 0>(b, c)")
    model.graph.node[1].output[0] = model.graph.node[2].input[1] = "a#"
    split, first, *_ = read_onnx(model).nodes
    assert first == Node.call("%a", "operator.getitem", {"args": [Ref(split.name), 0]})
    assert run_model(model, [floats(1, 2)])[0].tolist() == [2, -1]


def test_only_named_dimensions_claim_to_be_equal():
    model = model_of("y = Add(x, z)", "(float[n, 3, ?] x, float[] z) => (float[n, 3, ?] y)")
    for side in ({"dim_param": "None"}, {"dim_param": "None"}, {"dim_value": -1}):
        model.graph.input[0].type.tensor_type.shape.dim.add(**side)
    graph = read_onnx(model)
    unnamed = [Free(f"?{number}") for number in range(5)]
    assert [source.shape for source in graph.inputs] == [(Free("n"), 3, *unnamed[:4]), None]
    assert graph.outputs == (Input("y", (Free("n"), 3, unnamed[4]), torch.float32),)


def test_initialisers_are_constants_even_if_sparse_listed_as_inputs_or_oddly_named():
    model = model_of("a = Mul(x, w) y = Add(a, s)", "(float[2] x, float[2] w) => (float[2] y)")
    model.graph.input[1].name = model.graph.node[0].input[1] = "%x"
    model.graph.initializer.append(numpy_helper.from_array(floats(2, 3), "%x"))
    parts = numpy_helper.from_array(floats(10), "s"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    assert run_model(model, [floats(1, 2)])[0].tolist() == [2, 16]


def test_nodes_are_sorted_and_functions_inlined():
    function = """<domain: "own", opset_import: ["" : 17]>
        Leak<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    model = model_of("y = Neg(b) b = own.Leak<slope = 0.25>(a) a = own.Leak(x)", functions=function)
    assert run_model(model, [floats(-8, 1)])[0].tolist() == [1, -1]
    assert not model.graph.node[2].attribute

    outer = """<domain: "own", opset_import: ["own" : 1]>
        Outer<tilt>(a) => (b) { b = own.Leak<slope: float = @tilt>(a) }"""
    with pytest.raises(InputError, match="left out, 'tilt'"):
        read_onnx(model_of("y = own.Outer(x)", functions=function + outer))


BODIES = """
    zero = Constant<value = float {0}>()
    empty = SequenceEmpty()
    last, kept, trail = Loop(count, "", x, empty) <
        body = step (int64 i, bool go, float[2] v, seq(float[2]) s)
            => (bool go, float[2] next, seq(float[2]) longer, float[2] next) {
        factors = Constant<value = float[2] {2, 3}>()
        total = ReduceSum<keepdims = 0>(v)
        positive = Greater(total, zero)
        next = If(positive) <
            then_branch = a () => (float[2] out) <float k = {4}> { out = Sub(v, k) },
            else_branch = b () => (float[2] out) {
                k = Constant<value = float {2}>()
                unused, second = Split(x)
                out = Sum(second, factors, k)
            }>
        longer = SequenceInsert(s, next)
    }>
    length = SequenceLength(kept)
"""


@pytest.mark.parametrize("count", [4, 0])
def test_bodies_capture_what_they_need_and_are_written_back(count):
    header = "(float[2] x, int64 count) => (float[2] last, int64 length, float[?, 2] trail)"
    model = model_of(BODIES, header)
    loop = next(node for node in read_onnx(model).nodes if node.op == "onnx.Loop")
    assert {"%x", "zero", "factors", "k"} < set(loop.attrs["captured"])
    assert loop == Node.call(loop.name, loop.op, loop.attrs)
    assert_agrees(model, [floats(1, 2), np.array(count)])
    onnx.checker.check_model(rewritten(model))


def nested(depth):
    nodes = "y0 = RandomUniformLike(x)"
    for level in range(depth):
        nodes = f"""y{level + 1} = If(c) <then_branch = a () => (float[2] y{level}) {{ {nodes} }},
            else_branch = b () => (float[2] other) {{ other = Neg(x) }}>"""
    return model_of(nodes, f"(float[2] x, bool c) => (float[2] y{depth})")


def test_bodies_nest_up_to_a_limit():
    assert onnx_calls.is_random(read_onnx(nested(MAX_NESTING)).nodes[0])
    with pytest.raises(InputError, match=f"more than {MAX_NESTING} deep"):
        read_onnx(nested(MAX_NESTING + 1))


def test_all_missing_operators_are_named_at_once():
    model = model_of("""a = own.Fused(x) b = own.Fused(a)
        y = If(b) <then_branch = t () => (float[2] c) { c = StringSplit(x) }>""")
    with pytest.raises(InputError, match=r"StringSplit \(1\), own.Fused \(2\)\."):
        read_onnx(model)


ENDLESS = '<domain: "own", opset_import: ["own" : 1]> F(a) => (b) { b = own.F(a) }'


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (b"bytes", InputError, "not bytes"),
        (model_of("y = Neg(x)", opset=6), InputError, "opset 6"),
        (model_of("y = Neg(x)", opset=999), InputError, "opset 999"),
        (model_of("y = Gelu(x)"), FormatError, "Gelu.*not exist in opset 17"),
        (model_of("y = Neg(a) a = Neg(y)"), FormatError, "cycle"),
        (model_of("y = Neg(ghost)"), FormatError, "'ghost'.*never defined"),
        (model_of("y = Neg(x) y = Abs(x)"), FormatError, "'y' is defined twice"),
        (model_of("y = Add(x)"), FormatError, "Add.*1 inputs, but takes at least 2"),
        (model_of("y, z = Neg(x)"), FormatError, "2 outputs, but takes at most 1"),
        (model_of('y = Add("", x)'), FormatError, "lacks 'A'"),
        (model_of("y = Concat(x)"), FormatError, "lacks 'axis'"),
        (model_of("y = Elu<beta = 1.0>(x)"), FormatError, "attribute 'beta'"),
        (model_of("y = own.F(x)", functions=ENDLESS), FormatError, "'F' calls itself"),
        (model_of("y = Size(x)", "(string[2] x) => (int64 y)"), InputError, "'x'.*string"),
        (model_of("y = Identity(x)", "(seq(float) x) => (float y)"), InputError, "'x'.*sequence"),
        (model_of("y = Neg(x)", "(float[2] x) => ()"), FormatError, "no outputs"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(model, error, message):
    with pytest.raises(error, match=message):
        read_onnx(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git-LFS"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (weighted().SerializeToString()[:40], "cut short"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_onnx(tmp_path / "model.onnx")


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileError, match="is a directory"):
        read_onnx(tmp_path)
    with pytest.raises(FileError, match="does not exist"):
        read_onnx(str(tmp_path / "missing.onnx"))


def with_external_data(folder, **entries):
    """The path of a model whose weight, [2, 3], is 4 bytes into "data" beside it."""
    folder.mkdir()
    (folder / "data").write_bytes(floats(1, 2, 3).tobytes())
    model = weighted()
    weight = model.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "data", "offset": 4} | entries).items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_found_beside_the_model_also_in_a_hub_cache(tmp_path):
    path = with_external_data(tmp_path / "snapshot")
    assert read_onnx(path).constants["w"].tolist() == [2, 3]
    with pytest.raises(InputError, match="give the model's path"):
        read_onnx(onnx.load(path, load_external_data=False))

    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert read_onnx(path).constants["w"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "not inside"),
        ({"location": "{tmp_path}/outside"}, "not inside"),
        ({"location": "link"}, "not inside"),
        ({"location": "missing"}, "does not exist"),
        ({"offset": "8"}, "cut short"),
        ({"offset": "-4"}, "offset -4"),
        ({"length": "4"}, "needs 8 bytes"),
        ({"length": "many"}, "not a number"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    (tmp_path / "outside").write_bytes(bytes(12))
    entries = {key: value.format(tmp_path=tmp_path) for key, value in entries.items()}
    path = with_external_data(tmp_path / "model", **entries)
    (path.parent / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(FileError, match=message):
        read_onnx(path)


@pytest.mark.parametrize("dtype", onnx_calls.DTYPES.values())
def test_tensors_of_each_type_are_written_and_read(dtype):
    table = torch.arange(6).reshape(2, 3).to(dtype)
    for tensor in (table.T, table[1, 1], table[:0]):
        proto = tensor_proto("t", tensor)
        assert numpy_helper.to_array(proto).astype(float).tolist() == tensor.tolist()
        torch.testing.assert_close(tensor_of(proto), tensor)
    proto.dims[:] = [2]
    with pytest.raises(FormatError, match="does not fit"):
        tensor_of(proto)


def test_reading_ten_thousand_nodes_is_quick():
    chain = " ".join(f"v{i + 1} = Add(v{i}, v0)" for i in range(10_000))
    model = model_of(chain, "(float[2] v0) => (float[2] v10000)")
    start = time.process_time()
    assert len(read_onnx(model).nodes) == 10_000
    assert time.process_time() - start < 1.5


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "result", "multiply_adds"),
    [
        ("Conv", [(1, 4, 5), (6, 2, 3)], {"group": 2}, (1, 6, 3), 18 * 6),
        ("ConvTranspose", [(1, 4, 5), (4, 2, 3)], {}, (1, 2, 7), 20 * 6),
        ("MatMul", [(7, 2, 3), (3, 4)], {}, (7, 2, 4), 56 * 3),
        ("Gemm", [(3, 2), (4, 3)], {"transA": 1, "transB": 1}, (2, 4), 8 * 3),
        ("Einsum", [(2, 3), (4, 3)], {"equation": "ik,jk->ij"}, (2, 4), 8 * 3),
        ("RNN", [(5, 2, 3), (1, 4, 3), (1, 4, 4)], {}, (5, 1, 2, 4), 10 * 28),
    ],
)
def test_flops_leave_out_the_zeros_of_a_weight(op_type, shapes, attributes, result, multiply_adds):
    model, _ = one_node(op_type, 17, [real(*shape) for shape in shapes], 1, attributes)
    (node,) = read_onnx(model).nodes
    types = dict(zip((*node.inputs, node.name), map(TensorType, (*shapes, result)), strict=True))
    assert onnx_calls.flops(node, types, {}) == 2 * multiply_adds
    halved = {name: torch.ones(types[name].shape) for name in node.inputs[1:]}
    for weight in halved.values():
        weight.view(-1)[::2] = 0
    assert onnx_calls.flops(node, types, halved) == multiply_adds
    assert onnx_calls.flops(node, types | {"%x0": None}, {}) == 0


def test_the_references_do_not_need_the_onnx_package():
    script = "import sys, cocolab.graph.calls.onnx_calls; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
