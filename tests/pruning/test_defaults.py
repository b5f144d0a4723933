"""A network that is known to be trained is cut by magnitude only when that is asked for."""

import pytest
import torch
from torch import nn

import cocolab

RECIPE = cocolab.Recipe(connectivity=2)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("example", [None, torch.zeros(1, 1, 28, 28)], ids=["alone", "example"])
def test_no_data_and_no_method_is_refused(wrapped, example):
    model = cocolab.load_model("fashion-vgg")
    model = nn.Sequential(model, nn.Softmax(1)).eval() if wrapped else model
    with pytest.raises(cocolab.Error, match=r"is trained.*Give data.*'magnitude'"):
        cocolab.prune(model, RECIPE, example=example)
    pruned = cocolab.prune(model, RECIPE, example=example, method="magnitude")
    assert cocolab.sparsity(pruned) > 0.7


def test_the_export_command_refuses_too_and_writes_nothing(cli, tmp_path):
    code, _, complaint = cli("export", "fashion-vgg", "--connectivity", 2, "--out", tmp_path / "c")
    assert code != 0
    assert "is trained" in complaint
    assert not (tmp_path / "c").exists()
