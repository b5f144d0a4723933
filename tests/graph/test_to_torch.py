"""A graph becomes a module again, with torch's own layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.graph import capture
from tests.support import Lambda


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.uneven = nn.Conv2d(4, 4, 2, padding="same")
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1, groups=2)
        self.line = nn.Conv1d(2, 6, 3, dilation=2)
        self.norm = nn.LayerNorm(6)
        self.memory = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(10, 3)
        self.register_buffer("order", torch.tensor([2, 0, 1]))

    def forward(self, x, *, shift):
        x = self.up(self.uneven(self.uneven(self.features(x + 0.5))))
        x = self.norm(self.line(x.flatten(2)[..., :12]).transpose(1, 2))
        scores = self.head(self.memory(x)[0][:, -1])
        return {"scores": scores[:, self.order] + shift, "both": (x, x.reshape(x.shape[0] * 2, -1))}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.inner, self.head = nn.Embedding(7, 4), nn.Linear(4, 6), nn.Linear(4, 7)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        hidden = self.inner(self.words(tokens)).relu()
        return self.head(functional.linear(hidden, self.inner.weight.T))


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    source = Mixed().eval()
    return source, capture(source, inputs(2))


def inputs(batch):
    return {"x": torch.randn(batch, 3, 5, 5), "shift": torch.randn(batch, 3)}


@pytest.mark.parametrize("batch", [2, 3])
def test_gives_the_graphs_bits_at_other_batches_too(mixed, batch):
    _, graph = mixed
    given = inputs(batch)
    with torch.no_grad():
        assert_same(graph.to_module()(**given), graph(**given))


def test_layers_keep_their_classes_paths_and_keys(mixed):
    source, graph = mixed
    module = graph.to_module()
    for path in ("features.0", "features.1", "uneven", "up", "line", "memory", "head"):
        assert isinstance(module.get_submodule(path), type(source.get_submodule(path)))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    assert parameters.keys() == dict(source.named_parameters()).keys()
    assert module.state_dict().keys() >= source.state_dict().keys()
    assert not any(part.training for part in module.modules())


def test_training_reaches_every_weight_and_spares_the_graph(mixed):
    _, graph = mixed
    module, given = graph.to_module().train(), inputs(4)
    before, state = graph(**given), copy.deepcopy(module.state_dict())
    module(**given)["scores"].square().sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    mean = "features.1.running_mean"
    assert not torch.equal(module.state_dict()[mean], state[mean])
    assert_same(graph(**given), before)
    module.load_state_dict(state)
    with torch.no_grad():
        assert_same(module.eval()(**given), before)


def test_copies_and_pickles(mixed):
    module, given = mixed[1].to_module(), inputs(2)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.head.weight is not module.head.weight
        assert_same(twin(**given), module(**given))
        assert capture(twin, given).flops == mixed[1].flops


def test_a_wrong_shape_is_refused(mixed):
    with pytest.raises(cocolab.Error, match=r"takes x: float32\[\*, 3, 5, 5\]"):
        mixed[1].to_module()(x=torch.zeros(2, 3, 6, 6), shift=torch.zeros(2, 3))


def test_tied_weights_stay_tied():
    source, tokens = Tied().eval(), torch.tensor([[1, 2], [6, 0]])
    graph = cocolab.simplify(source, tokens)
    module = graph.to_module()
    assert_same(module(tokens), graph(tokens))
    assert sorted(p.numel() for p in module.parameters()) == [6, 7, 24, 28]
    with torch.no_grad():
        for network in (source, module):
            network.head.weight.mul_(2)
            network.inner.weight.add_(1)
    torch.testing.assert_close(module(tokens), source(tokens))


def test_a_product_with_a_stack_of_matrices_is_no_layer():
    source = Lambda(lambda self, x: x @ self.stack, stack=nn.Parameter(torch.randn(2, 3, 4)))
    x = torch.randn(2, 5, 3)
    module = capture(source, x).to_module()
    assert list(module.state_dict()) == ["stack"]
    assert_same(module(x), source(x))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_torch_exports_it_with_a_free_batch(mixed):
    module, batch = mixed[1].to_module(), torch.export.Dim("batch", min=2)
    example, free = inputs(2), torch.export.ShapesCollection()
    for tensor in example.values():
        free[tensor] = {0: batch}
    program = torch.export.export(module, (), example, dynamic_shapes=free)
    given = inputs(5)
    torch.testing.assert_close(program.module()(**given), module(**given))
