"""A trace gives its module's answer, and leaves torch as it found it."""

import onnx
import pytest
import torch
from torch import nn

import cocolab
from cocolab.graph.metadata import annotate, metadata_of
from cocolab.graph.pytorch.tracing import Freedom, trace
from figures.simplifiers import by_onnxruntime
from tests.support import Lambda, assert_matches


def by_type_of_size(axis):
    return Lambda(lambda _, x: x * (2 if isinstance(x.shape[axis], int) else 3))


def test_python_that_tells_a_free_size_from_a_number_gets_numbers(tmp_path):
    network, x = by_type_of_size(0), torch.ones(2, 3)
    compiled, graph = cocolab.compile(network, x), cocolab.simplify(network, x)
    compiled.save(tmp_path / "net.coco")
    with pytest.warns(cocolab.errors.CocolabWarning, match="only the example's"):
        graph.to_onnx(tmp_path / "net.onnx")
    model = onnx.load(tmp_path / "net.onnx")
    (exported,) = by_onnxruntime(model, {model.graph.input[0].name: x.numpy()})
    for found in (compiled(x), graph(x), cocolab.load(tmp_path / "net.coco")(x), exported):
        assert found.tolist() == (2 * x).tolist()
    assert_matches(compiled(torch.ones(5, 3)), torch.full((5, 3), 2.0))


def test_an_example_of_zeros_hides_nothing_and_other_sizes_stay_free():
    graph = trace(by_type_of_size(1), ((torch.zeros(2, 3),), {}), Freedom.ALL)
    assert_matches(graph(torch.ones(5, 3)), torch.full((5, 3), 2.0))


def test_a_network_that_acts_otherwise_when_it_is_traced_is_refused():
    network = Lambda(lambda _, x: x * (3 if torch.compiler.is_exporting() else 2))
    with pytest.raises(cocolab.Error, match="another answer"):
        cocolab.simplify(network, torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("layer", "shape", "cause"),
    [
        (nn.Conv2d(3, 3, 1), (2, 5, 8, 8), r"input\.shape\[1\] must be 3"),
        (nn.PixelUnshuffle(2), (2, 3, 8, 9), r"cannot take .* only where .*input\.shape\[3\] // 2"),
    ],
)
def test_a_refusal_names_the_size_and_what_is_wrong_with_it(layer, shape, cause):
    graph = trace(layer.eval(), ((torch.ones(2, 3, 8, 8),), {}), Freedom.ALL)
    with pytest.raises(cocolab.Error, match=cause):
        graph(torch.ones(shape))


def test_a_random_network_keeps_its_free_batch():
    graph = cocolab.simplify(Lambda(lambda _, x: x + torch.rand_like(x)), torch.ones(2, 3))
    assert graph(torch.ones(5, 3)).shape == (5, 3)


@pytest.mark.parametrize("entry", [cocolab.compile, cocolab.simplify])
def test_tracing_inside_a_backend_of_torch_compile_is_refused_and_spoils_nothing(entry):
    network, x = nn.Linear(3, 4).eval(), torch.randn(2, 3)
    with pytest.raises(Exception, match=r"backend='cocolab'"):
        torch.compile(network, backend=lambda graph, inputs: entry(graph.eval(), inputs))(x)
    assert_matches(entry(network, x)(x), network(x))


def test_metadata_follows_a_network_to_a_file_and_back(tmp_path):
    network = annotate(nn.Sequential(nn.Linear(3, 4)).eval(), {"classes": "cat, dög"})
    cocolab.simplify(network, torch.ones(1, 3)).to_onnx(tmp_path / "a.onnx")
    again = annotate(cocolab.simplify(tmp_path / "a.onnx").to_module(), {"pruned": "yes"})
    cocolab.simplify(again).to_onnx(tmp_path / "b.onnx")
    written = {entry.key: entry.value for entry in onnx.load(tmp_path / "b.onnx").metadata_props}
    assert written == metadata_of(again) == {"classes": "cat, dög", "pruned": "yes"}
