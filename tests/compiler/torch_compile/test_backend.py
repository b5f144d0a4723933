"""`torch.compile(model, backend="cocolab")` answers as the model does now."""

import copy
import gc
import os
import weakref
from importlib.metadata import entry_points

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

import cocolab
from cocolab.compiler.dynamo.snapshot import Snapshot
from cocolab.errors import CocolabWarning
from tests.support import assert_all_match, assert_matches

X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")


class Net(nn.Module):
    def __init__(self, body=lambda net, x: net.norm(net.conv(x)).relu() * net.gain):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), body
        self.gain = torch.ones(4, 1, 1)
        self.eval()

    def forward(self, *args):
        return self.body(self, *args)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def fused_step(net):
    net.conv.weight.grad = torch.ones(4, 4, 1, 1)
    torch.optim.Adam([net.conv.weight], lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda net: net.conv.weight.mul_(2),
    "one weight, through data": lambda net: net.conv.weight.data[1, 2].add_(1),
    "through numpy": lambda net: net.conv.bias.detach().numpy().fill(1),
    "transposed": lambda net: setattr(net.conv.weight, "data", net.conv.weight.transpose(0, 1)),
    "new data": lambda net: setattr(net.conv.weight, "data", torch.randn(4, 4, 1, 1)),
    "fused optimiser": fused_step,
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "new parameter": lambda net: setattr(net.conv, "bias", nn.Parameter(torch.randn(4))),
    "statistics": lambda net: (net.norm.train()(X + 3), net.eval()),
    "plain attribute": lambda net: net.gain.data.mul_(3),
    "mask": lambda net: prune.l1_unstructured(net.conv, "weight", 0.5),
}


def test_kernels_follow_every_kind_of_change(backend, plans):
    fast = torch.compile(net := Net(), backend=backend, options={"threads": 1})
    before = fast(X)
    for name, change in CHANGES.items():
        for _ in range(10):  # so that compiling has paid
            fast(X)
        old = plans[-1]
        change(net)
        assert_matches(found := fast(X), net(X))
        assert not torch.allclose(found, before) and plans[-1] is not old, name
        before = found
    assert {plan.threads for plan in plans} == {1}


def from_numpy():
    array = torch.ones(3).numpy().copy()
    return nn.Parameter(torch.from_numpy(array)), array


def with_an_array(export):
    weight = nn.Parameter(torch.ones(3))
    return weight, export(weight.detach())


@pytest.mark.parametrize(
    "make",
    [
        from_numpy,
        lambda: with_an_array(torch.Tensor.numpy),
        lambda: with_an_array(torch.from_dlpack),
        lambda: with_an_array(lambda weight: weight.share_memory_()),
    ],
)
def test_a_write_that_torch_does_not_see_is_noticed(make):
    weight, alias = make()
    snapshot = Snapshot([weight])
    assert snapshot.matches([weight])
    alias[1] = 2
    assert not snapshot.matches([weight])


def test_unchanged_parameters_are_not_read_and_each_watcher_sees_a_change():
    weight = nn.Parameter(torch.tensor([1, torch.nan]))
    first, second = Snapshot([weight]), Snapshot([weight])
    weight.data.mul_(1)
    assert first.matches([weight])
    first.copies = None
    assert first.matches([weight])
    weight.data.mul_(2)
    Snapshot([weight])
    assert not second.matches([weight])


def test_modules_of_one_class_have_their_own_kernels_which_end_with_them(backend, plans):
    nets = [Net(), Net()]
    compiled = [torch.compile(net, backend=backend, options={"threads": 1}) for net in nets]
    for number in (0, 1, 0, 1):
        with torch.inference_mode():
            assert_matches(compiled[number](X), nets[number](X))
    assert len(set(plans)) == 2
    kernels = weakref.ref(plans[-1])
    plans.clear(), nets.clear(), compiled.clear()
    gc.collect(), gc.collect()
    assert kernels() is None


def test_weights_that_change_at_every_call_are_compiled_only_when_they_settle(backend, plans):
    fast = torch.compile(net := Net(), backend=backend)
    for _ in range(5):
        net.conv.bias.add_(1)
        assert_matches(fast(X), net(X))
    assert len(set(plans)) == 1
    assert_matches(fast(X), net(X))
    assert len(set(plans)) == 2


def test_dynamic_shapes_and_numbers(backend, plans):
    net = Net(lambda net, x, n: (net.norm(net.conv(x)).view(x.shape[0], -1) * n, x.shape[2] * 2))
    fast = torch.compile(net, backend=backend, dynamic=True, fullgraph=True)
    for x, number in [(X, 3), (torch.randn(3, 4, 5, 5), 3), (X, 4), (X, 4)]:
        plans.clear()
        (found, size), (wanted, _) = fast(x, number), net(x, number)
        assert_matches(found, wanted)
        assert size == 2 * x.shape[2]
    assert plans


def test_the_code_after_a_graph_break_finds_torchs_strides_and_views(backend, plans):
    def body(net, x):
        y = net.conv(x)
        turned, row, wide = y.transpose(1, 3), y[:, 0], y.mean(1, True).expand(-1, 4, -1, -1)
        torch._dynamo.graph_break()
        row.zero_()
        return turned.transpose(1, 3).view(-1) + 1, wide + 1

    net = Net(body)
    assert_all_match(torch.compile(net, backend=backend)(X), net(X))
    assert len(set(plans)) == 1
    assert_matches(cocolab.compile(net := Net(), X)(X), net(X))


@pytest.mark.parametrize("is_padded", [False, True])
def test_torchs_fused_encoder_layer_gets_kernels(backend, plans, is_padded):
    settings = {"activation": "gelu", "norm_first": True} if is_padded else {}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()
    for parameter in layer.parameters():
        parameter.normal_()
    x, later = torch.randn(2, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1)
    masks = (None, later[2:4]) if is_padded else (later, None)
    assert_matches(torch.compile(layer, backend=backend)(x, *masks), layer(x, *masks))
    assert len(plans[-1].plan.steps) > 4


def asserting(net, x):
    torch._assert_async((x < 100).all())  # as Dynamo writes `assert`
    return net.conv(x)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda net, x: net.conv(x.abs_()), "changes an input"),
        (lambda net, x: net.conv(x) * net.gain.add_(1), "changes an input or a buffer"),
        (lambda net, x: nn.functional.dropout(net.conv(x)), "random numbers"),
        (lambda net, x: (net.conv(x), x[0]), "view of an input"),
        (asserting, "for an effect"),
    ],
)
def test_effects_are_left_to_torch(backend, body, cause):
    net, x, same = Net(body), X.clone(), X.clone()
    twin = copy.deepcopy(net)
    with torch.random.fork_rng(), pytest.warns(CocolabWarning, match=cause):
        found = torch.compile(net, backend=backend)(x)
    assert_all_match([found, x, net.gain], [twin(same), same, twin.gain])


def test_training_gets_torchs_gradients_and_statistics(backend, plans):
    twin = copy.deepcopy(net := Net().train())
    fast = torch.compile(net, backend=backend)
    with torch.enable_grad(), pytest.warns(CocolabWarning, match=r"torch\.no_grad"):
        fast(X).square().sum().backward(), twin(X).square().sum().backward()
    assert_matches(net.conv.weight.grad, twin.conv.weight.grad)
    with pytest.warns(CocolabWarning, match="eval mode"):
        assert_matches(fast(X), twin(X))
    assert not plans
    assert_matches(fast.eval()(X), twin.eval()(X))
    assert plans


def test_autocast_and_tangents_are_left_to_torch(backend):
    fast = torch.compile(net := Net(), backend=backend)
    fast(X)
    with torch.autocast("cpu"), pytest.warns(CocolabWarning, match="autocast"):
        assert torch.equal(fast(X), net(X))
    with forward_ad.dual_level(), pytest.warns(CocolabWarning, match="forward-mode"):
        dual = forward_ad.make_dual(X, torch.ones_like(X))
        assert_matches(*(forward_ad.unpack_dual(each(dual)).tangent for each in (fast, net)))


@pytest.mark.skipif(
    not (entry_points(group="torch_dynamo_backends", name="cocolab") or os.environ.get("CI")),
    reason="needs cocolab to be installed again",
)
def test_torch_finds_the_backend_by_its_name(plans):
    assert_matches(torch.compile(net := Net(), backend="cocolab")(X), net(X))
    assert plans


def test_a_graph_without_layers_is_not_compiled(backend, plans):
    assert_matches(torch.compile(lambda x: x.sin() + 1, backend=backend)(X), X.sin() + 1)
    assert not plans


def test_a_bad_index_gets_torchs_error_and_spoils_nothing(backend, plans):
    net = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8)).eval()
    fast, ids = torch.compile(net, backend=backend), torch.tensor([[1, 4]])
    fast(ids)
    with pytest.raises(IndexError):
        fast(ids + 1)
    plans.clear()
    assert_matches(fast(ids), net(ids))
    assert plans


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"options": {"thread": 1}}, "Did you mean 'threads'"),
        ({"options": {"precision": "int8"}}, "no data to calibrate"),
        ({"mode": "max-autotune"}, "no mode='max-autotune'"),
    ],
)
def test_wrong_options_are_refused(backend, keywords, cause):
    with pytest.raises(Exception, match=cause):
        torch.compile(Net(), backend=backend, **keywords)(X)
