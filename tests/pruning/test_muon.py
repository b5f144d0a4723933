import pytest
import torch

import cocolab
from cocolab.pruning.muon import Muon
from tests.pruning.students import assert_fits_recipe, assert_same, network, task
from tests.pruning.test_training import admm, stop_after


def test_the_names_stand_for_muon_and_the_default():
    assert_same(admm(optimiser="muon"), admm(optimiser=Muon))
    assert_same(admm(optimiser="adam"), admm())
    with pytest.raises(cocolab.Error, match="Did you mean 'muon'"):
        admm(optimiser="moun")


def test_it_learns_and_zeros_stay_zero():
    dense = network()
    dense[7].weight.data[:, ::2] = 0
    pruned = admm(dense, optimiser="muon", epochs=20)
    assert_fits_recipe(pruned)
    assert not pruned[7].weight[:, ::2].any()
    assert cocolab.evaluate(pruned, task(300)) > 0.9


@pytest.mark.parametrize("step", [3, 8])
def test_a_resumed_run_equals_an_unbroken_one(step, tmp_path):
    settings, reports = {"optimiser": "muon", "checkpoint": tmp_path / "run"}, []
    with pytest.raises(KeyboardInterrupt):
        admm(**settings, report=stop_after(step))
    assert_same(admm(**settings, report=reports.append), admm(optimiser="muon"))
    assert reports[0].step == step + 1


def test_a_step_turns_a_matrix_by_about_the_rate_and_keeps_its_norm():
    weight = torch.randn(32, 48, requires_grad=True)
    before, weight.grad = weight.detach().clone(), torch.randn(32, 48)
    Muon([weight], lr=0.05).step()
    torch.testing.assert_close(weight.norm(), before.norm())
    assert 0.035 < torch.cosine_similarity(weight.flatten(), before.flatten(), 0).acos() < 0.065
