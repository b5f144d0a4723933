"""`compile` on ONNX files and on graphs."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.variants import InParts
from cocolab.graph import TensorType
from tests.compiler.onnx_models import awkward, by_onnxruntime, classifier, normal, written
from tests.support import Lambda, assert_matches, small_network, with_patterns


def assert_as_onnxruntime(network, path, **inputs):
    found = network(**inputs)
    found = found if isinstance(found, tuple) else (found,)
    for ours, theirs in zip(found, by_onnxruntime(path, inputs), strict=True):
        assert_matches(torch.from_numpy(ours), torch.from_numpy(theirs))


def reloaded(network, folder):
    network.save(folder / "net.coco")
    return cocolab.load(folder / "net.coco")


def runs_in_parts(network, *inputs):
    types = tuple(TensorType.of(torch.as_tensor(x)) for x in inputs)
    return isinstance(network._variants.runner(types), InParts)


@pytest.fixture(params=["file", "simplified"])
def prepared(request):
    return lambda path: path if request.param == "file" else cocolab.simplify(path, fast_math=True)


def test_a_classifier_stays_in_the_plan_and_takes_any_batch_after_any_copy(prepared, tmp_path):
    path = classifier(tmp_path)
    fast = cocolab.compile(prepared(path), {"picture": normal(1, 9, 10, 3)})
    rows = fast.explain()
    assert "torch" not in set(rows.kernel)
    assert list(rows[rows.flops > 0].name) == ["first", "second", "hidden", "head"]
    loaded = reloaded(fast, tmp_path)
    assert loaded.explain().equals(rows)
    assert runs_in_parts(loaded, normal(19, 9, 10, 3))
    for network in (fast, loaded, copy.deepcopy(fast), pickle.loads(pickle.dumps(loaded))):
        for batch in (1, 19):
            assert_as_onnxruntime(network, path, picture=normal(batch, 9, 10, 3))
    assert fast(normal(0, 9, 10, 3)).shape == (0, 5)
    with pytest.raises(cocolab.Error, match="picture"):
        loaded(image=normal(1, 9, 10, 3))


def test_bodies_formulas_and_shapes_that_depend_on_data_are_saved(prepared, tmp_path):
    path = awkward(tmp_path)
    fast = cocolab.compile(prepared(path), {"x": normal(2, 6), "turns": np.array(3)})
    for network in (fast, reloaded(fast, tmp_path), pickle.loads(pickle.dumps(fast))):
        for rows, turns in ((2, 3), (5, 0)):
            assert_as_onnxruntime(network, path, x=normal(rows, 6), turns=np.array(turns))


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8"), ("int32", "i4")])
def test_an_input_of_unknown_rank_takes_any(name, dtype, tmp_path):
    text = f"({name}[] x) => ({name}[] y) {{ a = Mul(x, x) b = Sub(a, x) c = Abs(b) y = Neg(c) }}"
    path = written(tmp_path, text)
    loaded = reloaded(cocolab.compile(path, np.ones((2, 3), dtype)), tmp_path)
    assert set(loaded.explain().kernel) == {"torch" if name == "double" else "loop"}
    for shape in ((), (7,), (2, 0), (3, 1, 2, 1, 5)):
        assert_as_onnxruntime(loaded, path, x=np.array(9 * normal(*shape), dtype))


@pytest.mark.parametrize(
    "mixing",
    [
        "y = Softmax<axis = 0>(a)",
        "t = Transpose(a) g = MatMul(t, a) y = MatMul(a, g)",
        "n = Size(a) count = Cast<to = 1>(n) y = Div(a, count)",
        "zero = Constant<value = int64 {0}>() y = CumSum(a, zero)",
    ],
)
def test_samples_that_meet_are_run_together(mixing, tmp_path):
    text = f"(float[batch, 4] x) => (float[batch, 4] y) {{ a = MatMul(x, w) {mixing} }}"
    path = written(tmp_path, text, w=normal(4, 4))
    fast = cocolab.compile(path, normal(1, 4))
    assert not runs_in_parts(fast, normal(4, 4))
    assert_as_onnxruntime(fast, path, x=normal(4, 4))


def test_the_places_of_maxima_count_through_the_batch(tmp_path):
    text = """(float[batch, 3, 4, 4] x) => (float[batch, 2, 3, 3] y, int64[batch, 2, 3, 3] places) {
        a = Conv(x, w)
        y, places = MaxPool<kernel_shape = [2, 2]>(a)
    }"""
    path = written(tmp_path, text, w=normal(2, 3, 1, 1))
    assert_as_onnxruntime(cocolab.compile(path, normal(1, 3, 4, 4)), path, x=normal(3, 3, 4, 4))


def test_a_batch_runs_whole_if_parts_would_gain_nothing_or_change_bits():
    x = torch.randn(40, 5)
    assert not runs_in_parts(cocolab.compile(Lambda(lambda m, x: x * 2 + 1), x), x)
    model = Lambda(lambda m, x: (m.linear(x), x.sigmoid()), linear=nn.Linear(5, 2))
    assert runs_in_parts(cocolab.compile(model, x), x)
    assert torch.equal(cocolab.compile(model, x, fast_math=False)(x)[1], x.sigmoid())


def test_weights_are_stored_compressed(prepared, tmp_path):
    kernels = with_patterns(nn.Conv2d(64, 64, 3), keep=0.3).weight.detach().numpy()
    matrix = normal(64, 1024) * (normal(64, 256) > 1.3).repeat(4, axis=1)
    text = """(float[1, 64, 3, 3] x) => (float[1, 1024] y)
        { a = Conv(x, kernels) b = Flatten(a) y = MatMul(b, matrix) }"""
    path = written(tmp_path, text, kernels=kernels, matrix=matrix)
    fast = cocolab.compile(prepared(path), normal(1, 64, 3, 3))
    assert_as_onnxruntime(reloaded(fast, tmp_path), path, x=normal(1, 64, 3, 3))
    stored = fast.explain()["bytes"].sum()
    assert (tmp_path / "net.coco").stat().st_size < 1.06 * stored < path.stat().st_size / 6


def test_simplify_false_fires_no_rule(tmp_path):
    text = "(float[3] x) => (float[3] y) { a = Neg(x) b = Neg(a) y = Sin(b) }"
    path = written(tmp_path, text)
    for simplify, ops in ((True, ["sin"]), (False, ["neg", "neg", "sin"])):
        fast = cocolab.compile(path, normal(3), simplify=simplify, fuse=False)
        assert list(fast.explain().op) == ops
    assert "net.onnx" in repr(fast)


def test_a_layer_may_be_read_beside_a_sequence(tmp_path):
    text = """(float[1, 4] x) => (float[2, 4] y) {
        start = SequenceConstruct(x)
        a = Gemm(x, w)
        both = SequenceInsert(start, a)
        y = ConcatFromSequence<axis = 0>(both)
    }"""
    path = written(tmp_path, text, w=normal(4, 4))
    assert_as_onnxruntime(cocolab.compile(path, normal(1, 4)), path, x=normal(1, 4))


def test_a_simplified_module_is_compiled_with_weights_of_its_own(tmp_path):
    model = Lambda(lambda m, x: m.net(x).view(-1)[1:].sin() * m.gain, net=small_network())
    model.gain = nn.Buffer(torch.tensor(3.0))
    graph = cocolab.simplify(model, torch.zeros(2, 3, 8, 8))
    fast = cocolab.compile(graph, torch.zeros(2, 3, 8, 8))
    for tensor in graph.general.constants.values():
        tensor.zero_()
    for network in (fast, reloaded(fast, tmp_path)):
        for x in (torch.randn(2, 3, 8, 8), torch.randn(5, 3, 8, 8)):
            assert_matches(network(x), model(x))
