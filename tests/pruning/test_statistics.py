"""Training ends with the statistics of the final weights."""

import torch
from torch import nn

import cocolab
from cocolab.pruning.statistics import refresh_statistics
from tests.pruning.students import RECIPE, network, task


def test_admm_ends_with_the_statistics_of_its_final_weights():
    inputs, labels = task()
    inputs = 3 * inputs + 5
    pruned = cocolab.prune(network(), RECIPE, data=(inputs, labels), method="admm", epochs=4)
    variance, mean = torch.var_mean(pruned[0](inputs), (0, 2, 3))
    torch.testing.assert_close(pruned[1].running_mean, mean, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(pruned[1].running_var, variance, rtol=1e-4, atol=1e-4)


def test_batches_count_by_their_size_and_dropout_is_off():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(3)), torch.randn(40, 3) + 2
    refresh_statistics(model, [x[:30], x[30:]])
    torch.testing.assert_close(model[1].running_mean, x.mean(0))
    assert model[1].momentum == 0.1
    assert not model[1].training


def test_a_norm_that_is_frozen_or_not_reached_keeps_its_statistics():
    class Partly(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

        def forward(self, x):
            return self[1](self[0](x))

    model = Partly(*(nn.BatchNorm1d(1, eps=1e-9) for _ in range(3)))
    for norm in model:
        norm.running_mean.fill_(1)
    refresh_statistics(model, [torch.tensor([[4.0], [8.0]])])
    assert [norm.running_mean.item() for norm in model] == [1, 5, 1]
