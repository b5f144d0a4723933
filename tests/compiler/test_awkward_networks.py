"""Networks and callers whose behaviour a trace does not show at first sight."""

import copy
import os
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cocolab
from tests.support import Lambda, assert_matches, in_new_process, small_network


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x * 2 if x.shape[0] / 2 > 1 else x,
        lambda m, x: x * int(x.shape[0] * 1.5),
        lambda m, x: (x + 1).sigmoid_() * float(x.shape[2] * 0.5),
        lambda m, x: F.interpolate(x, size=(int(x.shape[2] * 1.5), int(x.shape[3] * 0.7))),
    ],
)
def test_a_float_made_from_a_size_is_not_frozen(forward, tmp_path):
    model = Lambda(forward)
    fast = cocolab.compile(model, torch.zeros(1, 2, 8, 8))
    fast.save(tmp_path / "net.coco")
    x = torch.randn(3, 2, 7, 10)
    assert_matches(fast(x), model(x))
    with pytest.raises(cocolab.Error, match=r"cannot take float32\[3, 2, 7, 10\]"):
        cocolab.load(tmp_path / "net.coco")(x)


@pytest.mark.parametrize("traced_with", [1, 3])
@pytest.mark.parametrize("axes", [(), (0,), ((0, -1),)])
def test_python_sees_the_dimensions_that_a_squeeze_leaves(axes, traced_with):
    model = Lambda(lambda m, x: (y := x.squeeze(*axes)) * y.dim())
    fast = cocolab.compile(model, torch.zeros(traced_with, 4))
    for x in (torch.randn(batch, 4) for batch in (1, 2, 3)):
        assert_matches(fast(x), model(x))


def test_a_saved_network_that_squeezes_takes_any_batch(tmp_path):
    model = Lambda(lambda m, x: x.relu().squeeze())
    cocolab.compile(model, torch.zeros(1, 4)).save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    for x in (torch.randn(batch, 4) for batch in (1, 2, 5)):
        assert_matches(loaded(x), model(x))


def test_one_input_may_broadcast_over_the_batch_of_another():
    model, one, three = Lambda(lambda m, a, b: a - b), torch.randn(1, 4), torch.randn(3, 4)
    for example in ((one, three), (three, three)):
        assert_matches(cocolab.compile(model, example)(one, three), one - three)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(x).transpose(2, 3).contiguous().as_strided((4, 4), (8, 1)),
        lambda m, x: x.as_strided((2, 2), x.stride()[2:]),
        lambda m, x: torch.view_as_complex(m.conv(x).permute(0, 2, 3, 1).contiguous()).abs(),
        lambda m, x: x.transpose(2, 3).contiguous().view(torch.uint8).float(),
        lambda m, x: m.conv(x).permute(0, 2, 3, 1).contiguous(),
    ],
)
def test_the_order_in_memory_is_as_the_network_expects(forward):
    model, x = Lambda(forward, conv=nn.Conv2d(2, 2, 1)), torch.randn(1, 2, 8, 8)
    fast = cocolab.compile(model, x)
    for given in (x, x.mT.contiguous().mT):
        assert_matches(fast(given), model(x))
        assert fast(given).is_contiguous()


def test_a_result_built_in_empty_memory_can_be_saved(tmp_path):
    model, x = Lambda(lambda m, x: torch.empty_like(x).copy_(x)), torch.randn(3)
    cocolab.compile(model, x).save(tmp_path / "net.coco")
    assert_matches(cocolab.load(tmp_path / "net.coco")(x), x)


def test_state_in_an_attribute_is_refused_and_a_cache_is_not():
    def adds_up(m, x):
        m.kept = m.kept + x
        return m.kept

    def caches(m, x):
        m.kept = x * 2
        return m.kept

    x = torch.ones(2)
    with pytest.raises(cocolab.Error, match="pass state in"):
        cocolab.compile(Lambda(adds_up, kept=torch.zeros(2)), x)
    assert cocolab.compile(Lambda(caches, kept=torch.zeros(2)), x)(x).tolist() == [2, 2]


def test_a_closure_follows_the_copy_and_not_the_original():
    conv, x = nn.Conv2d(4, 4, 3, groups=2), torch.randn(1, 4, 6, 6)
    model = Lambda(lambda m, x: conv(x), conv=conv)
    pruned = cocolab.prune(model, cocolab.Recipe(), example=x)
    assert_matches(pruned(x), pruned.conv(x))
    fast, wanted = cocolab.compile(model, x), model(x)
    conv.weight.data.zero_()
    assert_matches(fast(x), wanted)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalised", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_a_hook_computes_becomes_a_plain_one(normalised):
    layer, x = normalised(nn.Conv2d(2, 3, 3)).eval(), torch.randn(1, 2, 5, 5)
    assert_matches(cocolab.compile(layer, x)(x), layer(x))
    pruned = cocolab.prune(layer, cocolab.Recipe())
    assert set(pruned.state_dict()) == {"weight", "bias"}
    pruned.load_state_dict(pruned.state_dict())
    assert_matches(pruned(x), F.conv2d(x, layer.weight * (pruned.weight != 0), layer.bias))


def test_a_compiled_network_can_be_copied_and_pickled():
    model, x = small_network(), torch.randn(1, 3, 8, 8)
    fast = cocolab.compile(model, x)
    twins = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    del fast
    for twin in twins:
        assert_matches(twin(x), model(x))


def test_the_callers_autocast_changes_nothing():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1))
    x = torch.randn(1, 4, 6, 6)
    with torch.autocast("cpu"):
        answer = cocolab.compile(model, x)(x)
    assert_matches(answer, model(x))


def test_calibration_ignores_the_default_type():
    model, data = small_network(), torch.randn(16, 3, 8, 8)
    wanted = cocolab.prune(model, cocolab.Recipe(connectivity=2), data=data)
    torch.set_default_dtype(torch.float64)
    try:
        found = cocolab.prune(model, cocolab.Recipe(connectivity=2), data=data)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_matches(found(data), wanted(data))


def test_a_long_average_does_not_drift():
    pool, x = nn.AdaptiveAvgPool2d(1), torch.full((1, 1, 1, 500_000), 0.1)
    assert_matches(cocolab.compile(pool, x)(x), pool(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 2, device="meta"), "no values yet"),
        (nn.LazyLinear(2), "no values yet"),
        (Lambda(lambda m, x: x.bfloat16()), "Pass tensors"),
    ],
)
def test_what_torch_or_numpy_cannot_do_is_a_clear_error(model, message):
    x = torch.ones(2).numpy()
    with pytest.raises(cocolab.Error, match=message):
        cocolab.compile(model, x)(x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_torchs_threads():
    program = """
        import os, signal, torch, cocolab
        torch.set_num_threads(2)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 1), torch.nn.GELU())
        x = torch.randn(2, 3, 64, 64)
        fast = cocolab.compile(model, x)
        wanted = fast(x)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(0 if torch.allclose(fast(x), wanted, atol=1e-6) else 1)
        print(os.wait()[1], torch.get_num_threads())
    """
    assert in_new_process(program) == "0 2"
