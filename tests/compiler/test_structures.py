"""Networks that return a dataclass or a namespace."""

import dataclasses
import pickle
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import cocolab
from cocolab.errors import InputError
from tests.support import Lambda, assert_matches

X = torch.randn(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True, slots=True)
class Features:
    maps: list[Tensor]


@dataclasses.dataclass
class Found:
    logits: Tensor
    features: Features
    loss: Tensor | None = None
    kind: str = "classes"

    def __post_init__(self):
        self.logits = 2 * self.logits  # which must happen only once

    def best(self):
        return self.logits.argmax(1)


def network(wrap=lambda logits, maps: Found(logits, Features([maps]))):
    torch.manual_seed(0)
    return Lambda(
        lambda m, x: wrap(m.head((maps := m.body(x)).mean((2, 3))), maps),
        body=nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
        head=nn.Linear(16, 4),
    )


def assert_same(found, wanted):
    assert_matches(found.logits, wanted.logits)
    assert_matches(found.features.maps[0], wanted.features.maps[0])
    assert (found.loss, found.kind) == (None, "classes")


@pytest.fixture(scope="module")
def fast():
    return cocolab.compile(network(), X[:1])


@pytest.mark.parametrize("samples", [1, 3])
def test_the_answer_is_of_the_users_class(fast, samples):
    found, wanted = fast(X[:samples]), network()(X[:samples])
    assert_same(found, wanted)
    assert isinstance(found, Found) and torch.equal(found.best(), wanted.best())
    assert_same(pickle.loads(pickle.dumps(found)), wanted)
    assert pytree.tree_is_leaf(wanted)  # torch has not been told of the class itself


def test_a_file_gives_a_dataclass_with_the_same_fields(fast, tmp_path):
    fast.save(tmp_path / "net.coco")
    loaded = pickle.loads(pickle.dumps(cocolab.load(tmp_path / "net.coco")))
    assert_same(found := loaded(X[:1]), network()(X[:1]))
    assert type(found).__name__ == "Found"
    assert list(dataclasses.asdict(found)) == ["logits", "features", "loss", "kind"]


def test_exports_name_their_outputs_by_the_fields(fast, tmp_path):
    fast.export(tmp_path)
    assert "features_maps_0" in (tmp_path / "network.h").read_text()
    cocolab.simplify(network(), X[:1]).to_onnx(tmp_path / "net.onnx")
    names = [output.name for output in onnx.load(tmp_path / "net.onnx").graph.output]
    assert names == ["logits", "features.maps"]


@pytest.mark.parametrize("method", [{}, {"method": "admm", "epochs": 2}])
def test_it_is_pruned_as_if_it_gave_a_tuple(method):
    structure = network(lambda logits, maps: Features([logits, maps]))
    found, wanted = (
        cocolab.prune(model, cocolab.Recipe(connectivity=2), data=X, **method).state_dict()
        for model in (structure, network(lambda *both: both))
    )
    torch.testing.assert_close(found, wanted)


def test_it_is_rounded_and_scored():
    model = network(lambda logits, maps: SimpleNamespace(scores=logits, stride=8))
    fast, wanted = cocolab.compile(model, X[:1], precision="int8", data=X), model(X).scores
    assert (fast(X[:1]).scores - wanted[:1]).norm() < 0.02 * wanted[:1].norm()
    assert cocolab.evaluate(model, (X, wanted.argmax(1))) == 1


def test_any_other_object_is_refused_by_name():
    model = network(lambda logits, maps: torch.distributions.Normal(logits, 1, False))
    with pytest.raises(InputError, match="returns a Normal"):
        cocolab.compile(model, X[:1])
