import pytest
import torch
from torch.nn import functional

from cocolab.pruning.calibration.moments import Window, moments

WINDOWS = [
    Window(),
    Window((3, 3)),
    Window((3, 3), padding=(1, 1, 1, 1)),
    Window((3, 3), padding=(3, 0, 1, 2), dilation=(2, 1)),
    Window((2, 5), padding=(0, 2, 1, 2)),
    Window((3, 3), padding=(8, 8, 8, 8), dilation=(8, 8)),
    Window((3, 3), stride=(2, 1), padding=(1, 1, 1, 1), dilation=(1, 2)),
    Window((3, 3), padding=(1, 1, 1, 1), groups=2),
]


@pytest.mark.parametrize("window", WINDOWS)
def test_moments_are_those_of_the_unfolded_input(window):
    torch.manual_seed(0)
    inputs = torch.randn(6, 32, 7, 6) + 1
    top, left, bottom, right = window.padding
    padded = functional.pad(inputs, (left, right, top, bottom))
    geometry = {"stride": window.stride, "dilation": window.dilation}
    targets = torch.randn_like(
        functional.conv2d(padded, torch.zeros(4, 32, *window.size), **geometry)
    )
    x = functional.unfold(padded, window.size, **geometry).mT.flatten(0, 1)
    x = torch.stack(x.chunk(window.groups, dim=1))
    y = torch.stack(targets.transpose(0, 1).flatten(1).chunk(window.groups))
    rows = x.shape[1]

    found = moments(inputs.split(2), targets.split(2), window, rows)

    assert found.positions == rows
    torch.testing.assert_close(found.xx, x.mT @ x / rows)
    torch.testing.assert_close(found.yx, y @ x / rows)
    torch.testing.assert_close(found.x, x.mean(dim=1, keepdim=True))
    torch.testing.assert_close(found.y, y.mean(dim=2, keepdim=True))
    torch.testing.assert_close(found.y_variance, y.var(dim=2, correction=0, keepdim=True))


def test_sampled_positions_pair_each_patch_with_its_own_output():
    torch.manual_seed(0)
    inputs, weight = torch.randn(4, 3, 20, 30), torch.randn(5, 3, 3, 3)
    targets = functional.conv2d(inputs, weight, padding=1)
    found = moments(inputs.split(2), targets.split(2), Window((3, 3), padding=(1, 1, 1, 1)), 100)
    torch.testing.assert_close(found.yx[0], weight.flatten(1) @ found.xx[0])
