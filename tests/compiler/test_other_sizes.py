"""A saved network takes other sizes, and says why where it cannot."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from tests.support import Lambda, assert_matches


def reloaded(after, folder):
    torch.manual_seed(0)
    model = Lambda(lambda m, x: after(m.layer(x)), layer=nn.Conv2d(3, 4, 1))
    cocolab.compile(model, torch.randn(2, 3, 8, 8)).save(folder / "net.coco")
    return model, cocolab.load(folder / "net.coco")


@pytest.mark.parametrize(
    ("resize", "smallest"),
    [
        (nn.Upsample(scale_factor=0.5, mode="area"), (1, 3, 2, 3)),
        (lambda x: functional.adaptive_avg_pool2d(x, torch.sym_int(x.shape[2] / 2)), (1, 3, 4, 4)),
    ],
    ids=["area", "pool"],
)
def test_a_size_that_is_worked_out_in_floats(resize, smallest, tmp_path):
    model, loaded = reloaded(resize, tmp_path)
    for x in map(torch.randn, [(2, 3, 4, 33), smallest]):
        assert_matches(loaded(x), model(x))


def test_a_branch_on_such_a_size_holds_for_the_sizes_that_take_it(tmp_path):
    model, loaded = reloaded(lambda x: x * (2 if int(x.shape[2] * 0.3) > 1 else 3), tmp_path)
    assert_matches(loaded(x := torch.randn(1, 3, 7, 5)), model(x))
    with pytest.raises(cocolab.Error, match=r"cannot take .*shape\[2\]"):
        loaded(torch.randn(1, 3, 6, 5))


def test_a_refusal_names_its_cause(tmp_path):
    _, loaded = reloaded(nn.PixelUnshuffle(2), tmp_path)
    for shape, cause in [((2, 3, 4, 33), r"shape\[3\] // 2"), ((2, 5, 8, 8), r"\[1\] must be 3")]:
        with pytest.raises(cocolab.Error, match=cause) as refusal:
            loaded(torch.randn(shape))
        assert "[*, *, *, *]" not in str(refusal.value)
