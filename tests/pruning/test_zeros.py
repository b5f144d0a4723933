import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cocolab
from tests.pruning.students import RECIPE, network, task


def step(model, optimiser):
    inputs, labels = task(8)

    def closure():
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    optimiser.step(closure)


def test_masks_are_by_key_and_name_a_tied_weight_twice():
    model = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1), nn.Linear(2, 1))
    model[0].weight = model[2].weight = nn.Parameter(torch.tensor([[0.0, 3.0]]))
    found = {key: mask.tolist() for key, mask in cocolab.masks(model).items()}
    assert found == {"0.weight": [[False, True]], "2.weight": [[False, True]]}


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
        partial(torch.optim.AdamW, lr=0.01),
        partial(torch.optim.LBFGS, max_iter=2),
    ],
)
def test_zeros_outlast_momentum_from_before_the_pruning(make):
    model = network()
    optimiser = make(model.parameters())
    step(model, optimiser)
    model.load_state_dict(cocolab.prune(model, RECIPE).state_dict())
    kept, before = cocolab.masks(model), copy.deepcopy(model)

    with cocolab.hold_zeros(model, optimiser):
        step(model, optimiser)
    torch.testing.assert_close(cocolab.masks(model), kept)
    assert not torch.equal(model[3].weight, before[3].weight)
    if not isinstance(optimiser, torch.optim.LBFGS):
        assert not model[3].weight.grad[~kept["3.weight"]].any()

    step(model, optimiser)
    assert cocolab.sparsity(model) < cocolab.sparsity(before) / 2


def test_an_averaged_copy_is_masked_too():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 4.0]])
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    model.weight.data[0, 0] = 0
    cocolab.hold_zeros(model, torch.optim.SGD(model.parameters()), averages=average)
    average.update_parameters(model)
    assert average.module.weight.tolist() == [[0, 4]]


def test_a_pruned_lstm_trains_on():
    lstm = nn.LSTM(1, 1, bias=False)
    lstm.weight_ih_l0.data.copy_(torch.tensor([[1.0], [0], [2], [0]]))
    lstm.weight_hh_l0.data.zero_()
    optimiser = torch.optim.SGD(lstm.parameters(), lr=1)
    cocolab.hold_zeros(lstm, optimiser)
    outputs = []
    for _ in range(3):
        optimiser.zero_grad()
        output = lstm(torch.ones(1, 1))[0]
        output.backward()
        optimiser.step()
        outputs.append(output.item())
    assert outputs == pytest.approx([0.3037, 0.2998, 0.2955], abs=5e-5)


def test_what_cannot_be_held_is_refused():
    model = network()
    optimiser = torch.optim.SGD(model.parameters())
    with pytest.raises(cocolab.Error, match="none of this network's parameters"):
        cocolab.hold_zeros(cocolab.prune(model, RECIPE), optimiser)
    with pytest.raises(cocolab.Error, match="Optimizer, not type"):
        cocolab.hold_zeros(model, torch.optim.SGD)
    with pytest.raises(cocolab.Error, match="other layers"):
        cocolab.hold_zeros(model, optimiser, averages=[nn.Linear(2, 2)])
    nn.utils.parametrizations.weight_norm(model[3])
    with pytest.raises(cocolab.Error, match="'3' has no stored weight"):
        cocolab.hold_zeros(model, optimiser)
