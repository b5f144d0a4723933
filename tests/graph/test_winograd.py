"""The layer whose weights live in the Winograd domain, and its operator."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.nn import functional

import cocolab
from cocolab import WinogradConv2d
from cocolab.graph import capture
from cocolab.graph.winograd import TRANSFORMS

SQUARES = pytest.mark.parametrize("square", [2, 4])


def pruned(channels, filters, square, padding=1, *, bias=True):
    layer = WinogradConv2d(channels, filters, square, padding, bias)
    layer.weight.data *= torch.rand_like(layer.weight) < 0.4
    return layer.eval()


def square_by_square(layer, x):
    """The definition, with a loop."""
    square, (top, left, bottom, right) = layer.square, layer.padding
    bt, _, at = (torch.tensor(matrix, dtype=x.dtype) for matrix in TRANSFORMS[square])
    rows, columns = x.shape[2] + top + bottom - 2, x.shape[3] + left + right - 2
    x = functional.pad(x, (left, right + square, top, bottom + square))
    result = x.new_zeros(len(x), len(layer.weight), rows + square, columns + square)
    for r, c in itertools.product(range(0, rows, square), range(0, columns, square)):
        patch = x[:, None, :, r : r + square + 2, c : c + square + 2]
        sums = (layer.weight * (bt @ patch @ bt.T)).sum(2)
        result[:, :, r : r + square, c : c + square] = at @ sums @ at.T
    return result[:, :, :rows, :columns] + layer.bias[:, None, None]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@SQUARES
@pytest.mark.parametrize("padding", [0, 1, (2, 0), "same", "valid"])
def test_unpruned_it_answers_as_its_convolution(square, padding):
    conv = nn.Conv2d(3, 5, 3, padding=padding).double()
    layer = WinogradConv2d.from_conv(conv, square)
    assert type(conv) is nn.Conv2d
    for shape in [(2, 3, 8, 8), (1, 3, 3, 13), (3, 7, 5), (0, 3, 5, 5), (40, 3, 21, 21)]:
        x = torch.randn(shape).double()
        torch.testing.assert_close(layer(x), conv(x))
        assert layer(x).is_contiguous()


@SQUARES
@pytest.mark.parametrize("padding", [0, 1, (0, 3, 2, 1)])
def test_pruned_it_has_the_answers_and_gradients_of_the_definition(square, padding):
    layer = pruned(3, 4, square, padding).double()
    x = torch.randn(2, 3, 7, 9).double().requires_grad_()
    found, expected = layer(x), square_by_square(layer, x)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_it_copies_pickles_and_traces():
    layer, x = WinogradConv2d.from_conv(nn.Conv2d(2, 2, 3), 4), torch.randn(1, 2, 6, 6)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), symbolic_trace(layer)):
        assert torch.equal(twin(x), layer(x))


def test_under_autocast_it_keeps_its_precision():
    layer, x = pruned(8, 8, 4), torch.randn(1, 8, 8, 8)
    expected = layer(x)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), expected)
        assert torch.equal(layer(x.bfloat16()), layer(x.bfloat16().float()).bfloat16())
    with pytest.raises(RuntimeError, match=r"float32 pictures of 8 channels, not torch\.float64"):
        layer(x.double())


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 2, 5),
        nn.Conv2d(2, 2, 3, stride=2),
        nn.Conv2d(2, 2, 3, dilation=2),
        nn.Conv2d(2, 2, 3, groups=2),
        nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
        Standardised(2, 2, 3),
        nn.Linear(2, 2),
    ],
    ids=str,
)
def test_it_stands_in_for_no_other_layer(layer):
    with pytest.raises(cocolab.Error, match="plain 3x3 Conv2d"):
        WinogradConv2d.from_conv(layer, 2)


def test_a_bad_square_or_padding_is_refused():
    conv = nn.Conv2d(2, 2, 3)
    with pytest.raises(cocolab.Error, match="2 or 4, not 3"):
        WinogradConv2d.convert(conv, 3)
    assert type(conv) is nn.Conv2d
    with pytest.raises(cocolab.Error, match="padding"):
        WinogradConv2d(2, 2, padding=-1)


@SQUARES
def test_a_trace_has_one_node_that_counts_kept_weights_for_each_square(square):
    layer, x = pruned(3, 4, square), torch.randn(2, 3, 7, 9)
    graph = capture(layer, x)
    assert [(node.op, node.attrs) for node in graph.nodes] == [
        ("winograd2d", {"padding": (1,) * 4})
    ]
    squares = {2: 4 * 5, 4: 2 * 3}[square]
    assert cocolab.flops(layer, x) == 2 * 2 * squares * layer.weight.count_nonzero()


@SQUARES
def test_a_network_compiles_with_its_batch_norm_folded_in(square):
    norm = nn.BatchNorm2d(8)
    nn.init.uniform_(norm.running_var, 0.5, 2), nn.init.normal_(norm.running_mean)
    layers = pruned(3, 8, square, bias=False), norm, nn.ReLU(inplace=True), pruned(8, 4, square, 0)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 11, 9)
    compiled = cocolab.compile(model, x)
    assert "batch_norm" not in set(compiled.explain()["op"])
    for batch in (x, torch.randn(3, 3, 11, 9), torch.randn(1, 3, 6, 14)):
        torch.testing.assert_close(compiled(batch), model(batch), atol=1e-4, rtol=1e-4)
