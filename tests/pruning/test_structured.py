"""Whole filters, channels and residual branches."""

import pytest
import torch
from torch import nn

from cocolab.errors import CocolabWarning, InputError
from cocolab.pruning import Recipe, prune, sparsity
from cocolab.zoo.networks.resnet import BasicBlock, Bottleneck
from tests.support import Lambda

HALF = Recipe(patterns=None, connectivity=2)
X = torch.randn(16, 4, 6, 6, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")


def conv(channels=4, filters=4):
    return nn.Conv2d(channels, filters, 3, padding=1)


def emptied(model):
    return [key[:-7] for key, w in model.named_parameters() if w.ndim > 1 and not w.any()]


@pytest.mark.parametrize("method", ["magnitude", "calibrate"])
@pytest.mark.parametrize(("scheme", "axis", "spared"), [("filter", 0, 2), ("channel", 1, 0)])
def test_the_recipes_share_stays_in_whole_slices_but_for_the_ends(method, scheme, axis, spared):
    model = nn.Sequential(conv(4, 18), conv(18, 18), conv(18, 4)).eval()
    model[1].weight.data.transpose(0, axis)[:14] *= 0.1
    pruned = prune(model, Recipe(connectivity=2), scheme=scheme, data=X, method=method)
    shares = (pruned[1].weight != 0).transpose(0, axis).flatten(1).float().mean(1)
    assert shares.tolist() == [0] * 14 + [1] * 4
    assert torch.equal(pruned[spared].weight, model[spared].weight)
    assert not pruned[2 - spared].weight.all()

    named = Recipe(patterns=None, layers={str(spared): {"connectivity": 2}})
    assert sparsity(prune(model, named, scheme=scheme)[spared]) == 0.5


@pytest.mark.parametrize("method", ["magnitude", "calibrate"])
def test_the_weakest_branches_go_and_shortcuts_stay(method):
    blocks = [BasicBlock(4, 4, stride) for stride in (1, 2, 1, 1)]
    model = nn.Sequential(conv(), *blocks, nn.Flatten(), nn.Linear(36, 2)).eval()
    for block, scale in zip(blocks, (0.5, 0.1, 1, 0.3), strict=True):
        block.conv1.weight.data *= scale
    pruned = prune(model, HALF, scheme="residual", data=X, method=method)
    assert emptied(pruned) == ["1.conv1", "1.conv2", "4.conv1", "4.conv2"]
    assert torch.equal(pruned[3].conv1.weight, model[3].conv1.weight)

    scores = {"2.conv1": torch.zeros(4, 4, 3, 3), "2.conv2": torch.zeros(4, 4, 3, 3)}
    recipe = Recipe(patterns=None, connectivity=4, layers={"4.conv1": None, "1": None})
    pruned = prune(model, recipe, scheme="residual", scores=scores, data=X, method=method)
    assert emptied(pruned) == ["2.conv1", "2.conv2", "3.conv1", "3.conv2"]


def test_a_bottleneck_goes_whole_and_a_missed_share_is_said():
    model = nn.Sequential(conv(4, 8), Bottleneck(8, 2, 1), conv(8, 4)).eval()
    with pytest.warns(CocolabWarning, match="162 weights, but whole residual blocks come to 68"):
        pruned = prune(model, HALF, scheme="residual")
    assert emptied(pruned) == ["1.conv1", "1.conv2", "1.conv3"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.c(net.b(net.a(x))),
        lambda net, x: x + net.c(net.b(net.a(x))),  # the branch is the whole network
        lambda net, x: net.c(net.a(x + net.b(net.a(x)))),  # it shares a layer
        lambda net, x: net.d(x + net.b(inner := net.a(x))) * net.c(inner),
    ],
)
def test_a_branch_that_others_need_is_no_residual_block(forward):
    model = Lambda(forward, **{name: conv() for name in "abcd"})
    with pytest.raises(InputError, match="no residual block"):
        prune(model, HALF, scheme="residual", example=X)


def test_many_constant_channels_go_first_and_join_the_bias():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 256, 1), nn.ReLU(), nn.Conv2d(256, 8, 1)).eval()
    with torch.no_grad():
        model[0].weight[64:], model[0].bias[64:] = 0, 1 + 5 * torch.rand(192)
    data = torch.randn(64, 8, 24, 24)
    recipe = Recipe(layers={"0": None, "2": {"pointwise": 4}})
    pruned = prune(model, recipe, scheme="channel", data=data)
    assert not pruned[2].weight[:, 64:].any()
    assert torch.allclose(pruned(data), model(data), atol=0.02)
