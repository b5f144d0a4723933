import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cocolab
from tests.support import Lambda


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Conv2d(4, 6, 3, 2, 1), (3, 4, 9, 9)),
        (nn.Conv2d(4, 6, (1, 5), groups=2, dilation=2), (1, 4, 9, 9)),
        (nn.Conv2d(4, 6, 3), (4, 9, 9)),
        (nn.Conv1d(4, 6, 3), (2, 4, 9)),
        (nn.Conv3d(2, 3, 2), (1, 2, 4, 4, 4)),
        (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 5, 5)),
        (nn.Linear(7, 3), (2, 5, 7)),
        (nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3)), (2, 7)),
        (Lambda(lambda m, x: x @ x.mT), (2, 5, 7)),
        (Lambda(lambda m, x: torch.einsum("bij,bkj->bik", x, x)), (2, 5, 7)),
        (Lambda(lambda m, x: m.layer(m.layer(x)), layer=nn.Linear(4, 4)), (1, 4)),
    ],
)
def test_dense_flops_are_torchs(model, shape):
    x = torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert cocolab.flops(model, x) == counter.get_total_flops() > 0


def test_zeros_are_left_out_where_torch_runs_the_layer():
    gru = nn.GRU(3, 4, batch_first=True)
    gru.weight_hh_l0.data[:6] = 0
    assert cocolab.flops(gru, torch.zeros(2, 5, 3)) == 2 * 10 * (12 * 3 + 6 * 4)
    product = Lambda(lambda m, x: x @ m.matrix, matrix=nn.Parameter(torch.eye(6)))
    assert cocolab.flops(product, torch.zeros(5, 6)) == 2 * 5 * 6


def test_attention_counts_its_projections_and_both_products():
    model = Lambda(
        lambda m, x: m.attention(x, x, x, need_weights=False)[0],
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
    )
    assert cocolab.flops(model, torch.zeros(1, 5, 8)) == 2 * (4 * 5 * 8 * 8 + 2 * 5 * 5 * 8)
