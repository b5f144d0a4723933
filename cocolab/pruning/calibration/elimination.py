"""Ranks a layer's input channels by greedy elimination, as Optimal Brain Surgeon does weights.

The channel that goes next is the one whose loss costs least once all the others have made up for
it. So of two channels that say the same, one goes early and the other late, which no score of a
channel by itself can tell (Kurtic et al., ZipLM, 2023).
"""

import math

import torch
from torch import Tensor

from cocolab.support.products import product
from cocolab.support.progress import checkpoint

# Channels go one by one, but from a shortlist, and the large matrices follow once for each list.
MOST_IN_A_STEP, FEWEST_STEPS, SHORTEST_LIST = 64, 12, 16


def order_of_elimination(inverse: Tensor, weight: Tensor, taps: int) -> Tensor:
    """Lists the channels, from the first that should go to the last.

    `weight` is the best dense one as (filter, column), and `inverse` that of its error's Hessian.
    """
    left, gone = torch.arange(len(inverse) // taps), []
    table = torch.cat([inverse, weight])
    while len(left):
        checkpoint()
        count = min(MOST_IN_A_STEP, math.ceil(len(left) / FEWEST_STEPS))
        shortlist = _costs(table, taps).argsort(stable=True)[: max(2 * count, SHORTEST_LIST)]
        going = shortlist[_one_by_one(_part(table, _columns(shortlist, taps)), taps, count)]
        stays = torch.ones_like(left, dtype=torch.bool).index_fill_(0, going, value=False)
        table = _without(table, _columns(going, taps), _columns(stays.nonzero()[:, 0], taps))
        gone.append(left[going])
        left = left[stays]
    return torch.cat(gone)


def _costs(table: Tensor, taps: int) -> Tensor:
    """What the loss of each channel would add to the error. The table is the inverse over W."""
    inverse, weight = table[: table.shape[1]], table[table.shape[1] :]
    if taps == 1:
        return weight.square().sum(dim=0) / inverse.diagonal().abs()
    blocks = inverse.unflatten(1, (-1, taps)).unflatten(0, (-1, taps)).diagonal(dim1=0, dim2=2)
    kernels = weight.T.unflatten(0, (-1, taps))
    inverses = torch.linalg.inv_ex(blocks.permute(2, 0, 1)).inverse
    return (inverses * (kernels @ kernels.mT)).sum(dim=(1, 2))


def _one_by_one(table: Tensor, taps: int, count: int) -> list[int]:
    """Eliminates so many channels from a small table, in place, and lists them."""
    gone: list[int] = []
    for _ in range(count):
        costs = _costs(table, taps).nan_to_num_()
        costs[gone] = torch.inf
        gone.append(int(costs.argmin()))
        own = slice(gone[-1] * taps, (gone[-1] + 1) * taps)
        shares = torch.linalg.solve_ex(table[own, own], table[own]).result
        table.addmm_(table[:, own].clone(), shares, alpha=-1)
    return gone


def _without(table: Tensor, going: Tensor, staying: Tensor) -> Tensor:
    """The table of the columns that stay, once they have made up for those that go."""
    theirs = table[going]
    shares = torch.linalg.solve_ex(theirs[:, going], theirs[:, staying]).result
    rows = table.index_select(0, _rows(table, staying))
    return rows.index_select(1, staying).sub_(product(rows[:, going], shares))


def _part(table: Tensor, columns: Tensor) -> Tensor:
    return table[_rows(table, columns)[:, None], columns]


def _rows(table: Tensor, columns: Tensor) -> Tensor:
    """The inverse's rows for these columns, and all of the weight's."""
    return torch.cat([columns, torch.arange(table.shape[1], len(table))])


def _columns(channels: Tensor, taps: int) -> Tensor:
    return (channels[:, None] * taps + torch.arange(taps)).flatten()
