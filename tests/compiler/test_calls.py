"""What a compiled network takes, gives and refuses."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.kernels.targets import TARGET_NAMES, target_named
from tests.support import Lambda, assert_matches, in_new_process, small_network


@pytest.fixture(scope="module")
def pair():
    model = small_network()
    return model, cocolab.compile(model, torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (5, 3, 8, 8), (37, 3, 8, 8), (2, 3, 5, 70)])
def test_any_batch_and_size(pair, shape):
    model, fast = pair
    x = torch.randn(shape)
    assert_matches(fast(x), model(x))


def test_arrays_in_any_memory_order_give_arrays(pair):
    model, fast = pair
    x = torch.randn(1, 3, 8, 8)
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    for given in (frozen, np.asfortranarray(x), x.flip(3).numpy()[..., ::-1], frozen.astype(">f4")):
        assert_matches(torch.from_numpy(fast(given)), model(x))


def test_views_and_tensors_with_gradients(pair):
    model, fast = pair
    wide = torch.randn(1, 3, 16, 16, requires_grad=True)
    for x in (wide[..., ::2, 1::2], wide[:, :1, :8, :8].expand(1, 3, 8, 8)):
        assert_matches(fast(x), model(x))
    with torch.inference_mode():
        x = torch.randn(1, 3, 8, 8)
        assert_matches(cocolab.compile(model, x)(x), model(x))


def test_results_are_fresh_and_in_the_models_structure():
    Both = collections.namedtuple("Both", "same again")

    def forward(m, x):
        y = x.relu()
        return {"both": Both(y, y), "rest": [x, m.table, None, 3, x.shape[0]]}

    model, x = Lambda(forward, table=nn.Buffer(torch.ones(2))), torch.ones(4)
    fast = cocolab.compile(model, x)
    first = fast(x)
    assert first["rest"][2:] == [None, 3, 4]
    for tensor in (first["both"].same, *first["rest"][:2]):
        tensor.zero_()
    fast(-x)
    assert first["both"].again.tolist() == x.tolist() == [1] * 4
    assert fast(x)["rest"][1].tolist() == [1, 1]


def test_keyword_inputs_in_any_order():
    class Difference(nn.Module):
        def forward(self, a, b, twice):
            return (a - b) * (2 if twice else 1)

    one, five = torch.ones(2), torch.full((2,), 5.0)
    fast = cocolab.compile(Difference().eval(), {"b": one, "a": one, "twice": True})
    assert fast(a=five, twice=True, b=one).tolist() == [8, 8]
    with pytest.raises(cocolab.Error, match="cannot change"):
        fast(a=five, b=one, twice=False)
    with pytest.raises(cocolab.Error, match="input"):
        fast(five, one)


def test_it_has_its_own_weights():
    model, x = small_network(), torch.randn(1, 3, 8, 8)
    fast, wanted, larger = cocolab.compile(model, x), model(x), model(x.repeat(1, 1, 2, 2))
    for weight in model.parameters():
        weight.data.zero_()
    assert_matches(fast(x), wanted)
    assert_matches(fast(x.repeat(1, 1, 2, 2)), larger)


@pytest.mark.parametrize("traced_with", [1, 2, 4])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.layer(x) * 2 if len(x) == 1 else m.layer(x),
        lambda m, x: m.layer(x).relu() if x.shape[0] % 2 else m.layer(x),
        lambda m, x: m.layer(x) / x.shape[0],
        lambda m, x: m.layer(x).squeeze(),
    ],
)
def test_a_network_that_looks_at_its_batch_size(forward, traced_with, tmp_path):
    model = Lambda(forward, layer=nn.Linear(3, 2))
    fast = cocolab.compile(model, torch.zeros(traced_with, 3))
    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    for x in (torch.randn(batch, 3) for batch in (1, 2, 3, 4)):
        assert_matches(fast(x), model(x))
        try:
            answer = loaded(x)
        except cocolab.Error as refusal:
            assert len(x) != traced_with
            assert f"float32[{len(x)}, 3]" in str(refusal)
        else:
            assert_matches(answer, model(x))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((torch.zeros(1, 4, 8, 8),), r"\[1, 4, 8, 8\]"),
        ((torch.zeros(1, 3, 1, 1),), r"\[1, 3, 1, 1\]"),
        ((torch.zeros(3, 8),), r"\[3, 8\]"),
        ((torch.zeros(1, 3, 8, 8).double(),), "float64"),
        ((np.zeros((1, 3, 8, 8), np.uint8),), "uint8"),
        ((np.array(["a"]),), "cannot be an input"),
        ((torch.zeros(1, 3, 8, 8, device="meta"),), "CPU"),
        (([1.0],), "tensor or an array"),
        ((), "1 input"),
    ],
)
def test_a_wrong_input_is_named(pair, given, message):
    with pytest.raises(cocolab.Error, match=message):
        pair[1](*given)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"thread": 2}, "Did you mean 'threads'"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"storage": "fwk"}, "fkw"),
        ({"target": "sse"}, "target"),
        ({"precision": "float16"}, "precision"),
        ({"fuse": "no"}, "True or False"),
        ({"tune": -5}, "tune"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(ValueError, match=message) as caught:
        cocolab.compile(nn.ReLU(), torch.ones(1), **flags)
    assert isinstance(caught.value, cocolab.Error)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.Sequential(nn.BatchNorm1d(2)), torch.ones(3, 2), "'0' is in training mode"),
        (nn.Dropout(), torch.ones(2), "training mode"),
        (nn.Linear(3, 2), torch.ones(1, 4), r"shape \[\[1, 4\]\]"),
        (nn.Linear(3, 2), np.ones((1, 3)), "float64"),
        (nn.Conv2d(3, 2, 1), np.ones((1, 3, 2, 2)), "float64|[Dd]ouble"),
        (nn.ReLU(), "picture.png", "example"),
        (torch.relu, torch.ones(1), "nn.Module"),
        (Lambda(lambda m, x: x if x.sum() > 0 else -x), torch.ones(2), "tensor's values"),
        (
            Lambda(lambda m, x: x + m.seen.add_(1), seen=nn.Buffer(torch.zeros(1))),
            torch.ones(2),
            "changes 'seen'",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused(model, example, message):
    with pytest.raises(cocolab.Error, match=message):
        cocolab.compile(model, example)


def test_code_for_another_machine_is_not_run():
    foreign = next(name for name in TARGET_NAMES if not target_named(name).runs_here)
    fast = cocolab.compile(nn.ReLU(), torch.ones(2), target=foreign)
    with pytest.raises(cocolab.Error, match=foreign):
        fast(torch.ones(2))


def test_importing_loads_no_plotting_notebook_or_rival():
    loaded = in_new_process("import cocolab, sys; cocolab.compile; print(*sys.modules)").split()
    heavy = {"matplotlib", "IPython", "ipywidgets", "dask", "onnxruntime", "openvino", "pandas"}
    assert "torch" in loaded
    assert not heavy & set(loaded)
