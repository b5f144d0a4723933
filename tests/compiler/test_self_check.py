"""`compile` refuses an answer that is wrong, and never one that is only rounded otherwise."""

import copy

import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.cpu.operators import convolution
from cocolab.measure.agreement import TOLERANCE, relative_error
from tests.support import Lambda


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("example", [torch.randn, torch.zeros])
@pytest.mark.parametrize("last", [torch.relu, lambda y: y.argmax(1)], ids=["floats", "classes"])
def test_a_fault_in_the_compiler_is_an_error(example, last, monkeypatch):
    bias = convolution.bias_of
    monkeypatch.setattr(convolution, "bias_of", lambda *args: bias(*args)[::-1].copy())
    model = Lambda(lambda m, x: last(m.layer(x)), layer=nn.Conv2d(3, 4, 1))
    with pytest.raises(cocolab.Error, match="rounding does not explain"):
        cocolab.compile(model, example(1, 3, 4, 4))


def test_a_fault_in_a_graph_without_a_module_is_an_error(monkeypatch):
    graph = cocolab.simplify(nn.Linear(8, 4).eval(), x := torch.randn(1, 8))
    bias = convolution.bias_of
    monkeypatch.setattr(convolution, "bias_of", lambda *args: bias(*args) + 0.02)
    with pytest.raises(cocolab.Error, match="rounding does not explain"):
        cocolab.compile(graph, x)


def twins():
    """Two layers that give the same sums, added up in another order."""
    first, second = nn.Linear(64, 32), nn.Linear(64, 32)
    second.weight.data, second.bias.data = first.weight.data.flip(1), first.bias.data.clone()
    return {"first": first, "second": second}


@pytest.mark.parametrize(
    "combine",
    [
        torch.sub,
        lambda a, b: torch.stack([a, b]).argmax(0),
        lambda a, b: torch.where(a > b, a, 5),
        lambda a, b: (a > b).nonzero(),
    ],
    ids=["cancellation", "argmax", "selection", "shape"],
)
def test_rounding_that_changes_the_answer_is_no_error(combine):
    model = Lambda(lambda m, x: combine(m.first(x), m.second(x.flip(1))), **twins())
    fast = cocolab.compile(model, x := torch.randn(1, 64))
    assert relative_error(fast(x), model(x)) > TOLERANCE


def test_an_example_that_torch_cannot_run_or_turns_to_nan_is_no_error():
    table = nn.Embedding(4, 8).eval()
    fast = cocolab.compile(table, torch.full((1, 3), 99))
    assert torch.equal(fast(ids := torch.tensor([[0, 3, 1]])), table(ids))

    model = Lambda(lambda m, x: m.layer(x.log()).nan_to_num(7), layer=nn.Linear(64, 8))
    model.layer.weight.data[:, 1:] = 0
    x = torch.tensor([[1.0] + [-1.0] * 63])
    assert torch.equal(cocolab.compile(model, x, storage="csr")(x)[0], model.layer.bias)


def test_the_check_leaves_the_example_and_the_random_numbers_alone():
    model = Lambda(lambda m, x: m.layer(x.relu_()), layer=nn.Linear(8, 4))
    x = torch.randn(1, 8)
    before, state = x.clone(), torch.get_rng_state()
    cocolab.compile(model, x)
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_python_that_tells_a_free_size_from_a_number(dtype, tmp_path):
    model = Lambda(lambda m, x: x * (2 if isinstance(x.shape[0], int) else 3))
    fast = cocolab.compile(model, x := torch.ones(2, 3, dtype=dtype))
    assert torch.equal(fast(x), 2 * x)
    assert torch.equal(fast(later := torch.ones(5, 4, dtype=dtype)), 2 * later)
    fast.save(tmp_path / "net.coco")
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(x), 2 * x)


OUTSIDE = {}


@pytest.mark.parametrize(
    "change",
    [lambda: OUTSIDE["layer"].weight.data.mul_(3), lambda: OUTSIDE.update(factor=3)],
    ids=["layer", "number"],
)
def test_a_later_change_to_a_global_variable_is_never_followed(change, tmp_path):
    OUTSIDE.update(layer=nn.Linear(4, 4), factor=2)
    model = Lambda(lambda m, x: OUTSIDE["layer"](x).mean(1) * OUTSIDE["factor"])
    fast = cocolab.compile(model, x := torch.randn(1, 2, 4, 4))
    wanted = model(x)
    assert relative_error(fast(wider := torch.randn(1, 2, 5, 4)), model(wider)) < TOLERANCE

    change()
    assert relative_error(fast(x), wanted) < TOLERANCE
    with pytest.raises(cocolab.Error, match="changed since it was compiled"):
        copy.deepcopy(fast)(torch.randn(1, 2, 6, 4))
    with pytest.raises(cocolab.Error, match="changed since it was compiled"):
        fast.save(tmp_path / "net.coco")
