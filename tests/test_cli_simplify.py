"""`cocolab simplify`."""

import io

import numpy as np
import onnx
import pytest

from tests.graph.onnx.models import parsed


@pytest.fixture
def source(tmp_path):
    model = parsed(
        """(float[batch,4] x) => (float[batch,3] y) {
            same = Mul(x, one)  product = MatMul(same, weight)  y = Div(product, three)
        }""",
        **{"one": 1.0, "three": 3.0, "weight": np.arange(12.0).reshape(4, 3)},
    )
    onnx.save(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def written(path):
    graph = onnx.load(path).graph
    batch = graph.input[0].type.tensor_type.shape.dim[0]
    return [node.op_type for node in graph.node], batch.dim_param or batch.dim_value


def test_it_is_exact_unless_asked(cli, source):
    target = source.with_name("out.onnx")
    code, out, _ = cli("simplify", source, target, "--explain")
    assert (code, written(target)) == (0, (["MatMul", "Div"], "batch"))
    assert "1. multiply_by_one (exact): x * 1 → x" in out
    assert "same bits" in out
    code, out, _ = cli("simplify", source, target, "--fast-math")
    assert (code, written(target)) == (0, (["MatMul"], "batch"))
    assert "fold_scale" in out


@pytest.mark.parametrize("shape", ["batch=2", "x=2,4", "x=2x4", "x=[2, -1]"])
def test_shape_binds_a_free_dimension(cli, source, shape):
    target = source.with_name("out.onnx")
    assert cli("simplify", source, target, "--shape", shape, "--no-check")[0] == 0
    assert written(target)[1] == 2


@pytest.fixture
def cancelling(tmp_path):
    """Float32 rounds x away, and fast math does not."""
    text = "(float[1,4] x) => (float[1,4] y) { a = Add(x, big)  b = Add(a, less)  y = Exp(b) }"
    onnx.save(parsed(text, big=1e9, less=-1e9), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("name", ["m.onnx", "earlier.onnx"])
def test_a_failed_check_leaves_every_file_as_it_was(cli, cancelling, name):
    cancelling.with_name("earlier.onnx").write_bytes(b"an earlier result")
    before = {path: path.read_bytes() for path in cancelling.parent.iterdir()}
    code, _, errors = cli("simplify", cancelling, cancelling.with_name(name), "--fast-math")
    assert code == 1
    assert ("is an input" if name == "m.onnx" else "more than rounding") in errors
    assert {path: path.read_bytes() for path in cancelling.parent.iterdir()} == before


@pytest.mark.parametrize("name", ["out.onnx", "out.onnx.data"])
def test_the_sources_external_weights_are_inputs_too(cli, source, name):
    beside = {"save_as_external_data": True, "location": "out.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load(source), source, **beside)
    code, _, errors = cli("simplify", source, source.with_name(name))
    assert (code, "is an input" in errors) == (1, True)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_is_written_in_an_encoding_with_no_arrows(cli, source, monkeypatch, encoding):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    assert cli("simplify", source, source.with_name("out.onnx"), "--explain")[0] == 0
    assert b"multiply_by_one" in stream.buffer.getvalue()
    assert b"Saved" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "x"], "NAME=1"),
        (["--shape", "x=2,four"], "NAME=1"),
        (["--shape", "y=1"], "named 'y'"),
        (["--shape", "x=1,4", "--shape", "x=2,4"], "twice"),
        (["--without", "fold"], "Unknown rule"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, source, options, message):
    code, _, errors = cli("simplify", source, source.with_name("out.onnx"), *options)
    assert code == 1
    assert message in errors
    assert not source.with_name("out.onnx").exists()


def test_all_unsupported_operators_are_named_at_once(cli, tmp_path):
    model = parsed("(float[1] x) => (float[1] y) { a = Foo(x)  y = my.Bar(a) }")
    onnx.save(model, tmp_path / "in.onnx")
    code, _, errors = cli("simplify", tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (code, "Foo" in errors, "Bar" in errors) == (1, True, True)
