"""An exported file is right for every size that it takes, and refuses the others."""

import onnx
import onnxruntime
import pytest
import torch

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.to_onnx.export import as_model
from tests.graph.onnx.models import left_of, parsed
from tests.support import Lambda, assert_matches


def run(model, *tensors):
    """With ONNX Runtime's optimiser on, which must not take a check out."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = {i.name: t.numpy() for i, t in zip(model.graph.input, tensors, strict=True)}
    return torch.from_numpy(session.run(None, inputs)[0])


@pytest.mark.parametrize(("axis", "shape"), [(1, (1, 6)), (0, (6, 2))], ids=["seq", "batch"])
def test_dimensions_of_one_name_may_differ(axis, shape):
    model = parsed(
        """(float[batch,seq] src, float[batch,seq] tgt) => (float[batch,seq] y) {
            total = ReduceSum(tgt, axes)
            shape = Shape(tgt)
            count = Gather(shape, axes)
            length = Cast<to=1>(count)
            mean = Div(total, length)
            y = Add(src, mean)
        }""",
        axes=[axis],
    )
    example = torch.zeros(1, 2), torch.ones(shape)
    left_of(model, example)
    simplified = as_model(cocolab.simplify(read_onnx(model)))
    assert simplified.graph.input == model.graph.input
    assert run(simplified, *example).tolist() == [[1, 1]]
    assert cocolab.compile(read_onnx(model), example)(*example).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("function", "special"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x * 2, 1),
        (lambda x: x.softmax(0) if x.shape[0] > 1 else x, 1),
        (lambda x: x.squeeze(), 1),
        (lambda x: x + 1 if x.shape[0] == 16 else x * 2, 16),
        (lambda x: x.softmax(1) if x.shape[0] % 5 else x, 10),
        (lambda x: x + 1 if x.shape[0] > 100_000 else x * 2, 100_001),
    ],
    ids=["one", "over one", "squeeze", "sixteen", "multiple", "many"],
)
def test_a_file_refuses_a_batch_that_takes_another_branch(function, special):
    model = as_model(cocolab.simplify(Lambda(lambda _, x: function(x)), torch.randn(3, 2)))
    onnx.checker.check_model(model, full_check=True)
    x = torch.randn(4, 2)
    for file in (model, as_model(cocolab.simplify(read_onnx(model), fast_math=True))):
        assert_matches(run(file, x), function(x))
        with pytest.raises(Exception, match=r"only for .*batch"):
            run(file, torch.randn(special, 2))
    graph = cocolab.simplify(read_onnx(model))
    assert_matches(graph.to_module()(x), function(x))
    with pytest.raises(cocolab.Error):
        graph(torch.randn(special, 2))


def test_nothing_is_left_of_the_check_once_the_batch_is_known():
    network = Lambda(lambda _, x: x + 1 if x.shape[0] == 1 else x * 2)
    model = as_model(cocolab.simplify(network, torch.ones(3, 2)))
    assert left_of(model, torch.randn(4, 2), shapes={"batch": 4}) == {"Mul": 1}


def test_a_file_refuses_batches_that_differ_where_the_trace_took_them_to_agree():
    network = Lambda(lambda _, x, y: x + y.sum(0) / y.shape[0] + y)
    model = as_model(cocolab.simplify(network, (torch.ones(3, 2), torch.ones(3, 2))))
    x, y = torch.randn(2, 5, 2)
    assert_matches(run(model, x, y), network(x, y))
    with pytest.raises(Exception, match="one batch in all inputs"):
        run(model, x, y[:1])


def test_a_condition_that_a_file_cannot_check_fixes_its_batch():
    network = Lambda(lambda _, x: x + 1 if x.shape[0] / 4 == 4 else x * 2)
    with pytest.warns(CocolabWarning, match="only the example's"):
        model = as_model(cocolab.simplify(network, torch.ones(3, 2)))
    assert run(model, torch.full((3, 2), 5.0)).unique().tolist() == [10]
    with pytest.raises(Exception, match="invalid dimensions"):
        run(model, torch.ones(16, 2))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_batch_that_python_turns_into_a_number_is_not_fixed_in_silence(batch):
    network = Lambda(lambda _, x: (rows := x.view(-1, 2)).view(int(rows.shape[0] / 4), -1) * 2)
    x = torch.randn(batch, 8)
    with pytest.warns(CocolabWarning, match="only the example's"):
        model = as_model(cocolab.simplify(network, x))
    assert_matches(run(model, x), network(x))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(model, torch.randn(3, 8))
