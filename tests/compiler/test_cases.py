"""Small inputs of kinds that pruning tools and compilers have got wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import cocolab
from tests.support import Lambda, assert_matches, small_network


def with_weight(layer, values):
    layer.weight.data = torch.tensor(values, dtype=torch.float32).view_as(layer.weight)
    return layer


def halving_norm(scale):
    norm = nn.BatchNorm2d(len(scale), eps=1.0)
    norm.running_var.fill_(3)
    return with_weight(norm, scale)


@pytest.mark.parametrize("storage", ["auto", "fkw", "csr", "dense"])
def test_the_operation_count_leaves_zeros_out(storage):
    x, dense = torch.ones(1, 2, 6, 6), nn.Conv2d(2, 2, 3, bias=False)
    kernel = [0, 1, 0, 1, 1, 1, 0, 0, 0]
    pruned = with_weight(copy.deepcopy(dense), [kernel, [0] * 9, kernel, kernel])
    assert (cocolab.flops(pruned, x), cocolab.flops(dense, x)) == (384, 1152)
    fast = cocolab.compile(pruned, x, storage=storage)
    assert fast.explain()["flops"].sum() == 384
    assert [channel.unique().tolist() for channel in fast(x)[0]] == [[4], [8]]


def test_the_pruned_file_is_smaller(tmp_path):
    layer, x = nn.Linear(100, 100, bias=False), torch.randn(1, 100)
    layer.weight.data *= (torch.randperm(10_000) < 1000).view(100, 100)
    fast = cocolab.compile(layer, x)
    fast.save(tmp_path / "net.coco")
    assert fast.explain()["bytes"].sum() == 4000 + 1000 + 202
    assert (tmp_path / "net.coco").stat().st_size < 7000
    assert_matches(cocolab.load(tmp_path / "net.coco")(x), layer(x))


def test_a_model_that_torch_pruned_can_be_compiled_and_pruned():
    layer, x = with_weight(nn.Linear(4, 1, bias=False), [1, -4, 2, 3]), torch.ones(1, 4)
    prune.l1_unstructured(layer, "weight", 2)
    assert cocolab.compile(layer, x)(x).item() == -1
    assert prune.is_pruned(layer)
    assert layer(x).item() == -1


def test_folding_does_not_overwrite_a_shared_weight():
    first, second = (with_weight(nn.Conv2d(1, 1, 1, bias=False), [3]) for _ in range(2))
    second.weight = first.weight
    model = Lambda(
        lambda m, x: (m.one(x), m.two(x)),
        one=nn.Sequential(first, halving_norm([4])),
        two=nn.Sequential(second, halving_norm([10])),
    )
    x = torch.ones(1, 1, 1, 1)
    assert [answer.item() for answer in cocolab.compile(model, x)(x)] == [6, 15]
    assert first.weight.item() == 3


def test_one_output_channel_is_not_taken_for_depthwise():
    layer = with_weight(nn.Conv2d(3, 1, 1, bias=False), [4, 0, 6])
    x = torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1)
    assert cocolab.compile(layer, x)(x).item() == 22


def test_a_filter_of_zeros_keeps_its_shift():
    norm = halving_norm([2, 2])
    norm.bias.data = torch.tensor([0.0, 3])
    first, last = nn.Conv2d(1, 2, 1, bias=False), nn.Conv2d(2, 1, 1, bias=False)
    model = nn.Sequential(with_weight(first, [2, 0]), norm, nn.ReLU(), with_weight(last, [1, 1]))
    x = torch.ones(1, 1, 1, 1)
    assert cocolab.compile(model.eval(), x)(x).item() == 5


def test_masks_compile_exactly_as_after_their_removal():
    x, masked, removed = torch.randn(1, 3, 12, 12), small_network(), small_network()
    removed.load_state_dict(masked.state_dict())
    for model in (masked, removed):
        for layer in (model[3], model[8]):
            mask = (layer.weight != 0) & (torch.arange(layer.weight.shape[1]) % 7 == 0).view(
                -1, *[1] * (layer.weight.ndim - 2)
            )
            prune.custom_from_mask(layer, "weight", mask)
            layer.weight_orig.data *= 2  # as a training step would, leaving `weight` stale
            if model is removed:
                prune.remove(layer, "weight")
    one, other = cocolab.compile(masked, x), cocolab.compile(removed, x)
    assert one.explain().equals(other.explain())
    assert one.layers == other.layers
    assert torch.equal(one(x), other(x))
    assert_matches(one(x), masked(x))


def test_a_mask_in_the_forward_pass_is_folded_before_zeros_are_read():
    model = Lambda(
        lambda m, x: nn.functional.linear(x, m.weight * m.mask),
        weight=nn.Parameter(torch.randn(40, 40)),
        mask=nn.Buffer(torch.eye(40)),
    )
    x = torch.randn(1, 40)
    fast = cocolab.compile(model, x)
    assert list(fast.explain()["kernel"]) == ["csr"]
    assert cocolab.flops(model, x) == 80
    assert_matches(fast(x), model(x))


def test_a_parametrised_layer_compiles_and_still_works():
    layer, x = parametrizations.weight_norm(nn.Conv2d(2, 3, 3)).eval(), torch.randn(1, 2, 5, 5)
    fast = cocolab.compile(layer, x)
    assert list(fast.explain()["kernel"]) == ["dense"]
    assert_matches(fast(x), layer(x))
