"""Lesson 11: Winograd's algorithm, and where its zeros must go."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cocolab.course.exercise import Answer, Trial, exercise
from cocolab.graph.winograd import TRANSFORMS, transform_weight, winograd2d
from cocolab.support.plotting import BLUE, GREEN, GREY, ORANGE, add_legend, name_axes, new_figure


def matrices(square: int) -> tuple[Tensor, ...]:
    """Bᵀ, G and Aᵀ, for squares of outputs with this side."""
    return tuple(torch.tensor(matrix, dtype=torch.float32) for matrix in TRANSFORMS[square])


def _squares_of(patches: Tensor, places: Tensor) -> Tensor:
    """What the real layer makes of patches, [patch, channel, row, column], with one filter."""
    return winograd2d(patches, places[None], None, (0, 0, 0, 0))[:, 0]


@exercise
def one_square(answer: Answer) -> None:
    generator = torch.Generator().manual_seed(0)
    for square, channels, hint in [
        (2, 1, "Transform the patch on both sides, multiply place by place, and transform back."),
        (2, 3, "Add up the products of all the channels."),
        (4, 2, "Use the matrices that you are given, whatever their size."),
    ]:
        shape = (2, channels, square + 2, square + 2)
        patch, places = torch.randint(-2, 3, shape, generator=generator).float()
        bt, _, at = matrices(square)
        wanted = _squares_of(patch[None], places)[0]
        Trial(answer, patch=patch, places=places, bt=bt, at=at).expect(wanted, hint)


@exercise
def places_reached(answer: Answer) -> None:
    weights = torch.rand(3, 3, generator=torch.Generator().manual_seed(0)) + 1
    for taps, square, hint in [
        ([0], 2, "The places are g @ kernel @ g.T. Give a mask of those that need not be zero."),
        ([1], 2, "A place counts even where the tap's share of it is negative."),
        ([1, 3, 4, 5], 2, "Weights of 1 may cancel, but trained weights do not."),
        ([0, 1, 3, 4], 4, "Weights of 1 may cancel, but trained weights do not."),
    ]:
        pattern = torch.isin(torch.arange(9), torch.tensor(taps)).view(3, 3).float()
        wanted = transform_weight(pattern * weights, square) != 0
        Trial(answer, pattern=pattern, g=matrices(square)[1]).expect(wanted, hint)


@exercise
def harm(answer: Answer) -> None:
    for square, values, hint in [
        (2, [1.0], "Rows of bt make a place, and columns of at spread it. Sum their squares."),
        (2, [-3.0], "The harm goes with the square of the weight."),
        (4, [1.0, 2], "Each axis has its own factor: one for the place's row, one for its column."),
    ]:
        side, (bt, _, at) = square + 2, matrices(square)
        # The patches with a single 1 stand for independent pixels, as their errors add up.
        each = torch.eye(side * side).view(-1, 1, side, side)
        gains = torch.stack([_squares_of(each, place).square().sum() for place in each])
        places = torch.tensor(values).view(-1, 1, 1).expand(-1, side, side).clone()
        wanted = places.square() * gains.view(side, side)
        Trial(answer, places=places, bt=bt, at=at).expect(wanted, hint)


@exercise
def refit(answer: Answer) -> None:
    for effects, weights, kept, wanted, hint in [
        (
            [[1, 0], [0, 1]],
            [2, 3],
            [1, 0],
            [2, 0],
            "Give all the weights, with zeros for the lost.",
        ),
        ([[1, 1], [2, 2]], [2, 3], [1, 0], [5, 0], "A weight can take over the work of its twin."),
        (
            [[1, 1, 0], [0, 1, 1], [1, 0, 1]],
            [1, 3, 1],
            [1, 0, 1],
            [2, 0, 2],
            "Solve for the kept weights together, and with the lost ones' columns left out.",
        ),
    ]:
        given = {"effects": torch.tensor(effects).float(), "weights": torch.tensor(weights).float()}
        trial = Trial(answer, **given, kept=torch.tensor(kept).bool())
        trial.expect(torch.tensor(wanted).float(), hint)


def masks_figure(masks: Mapping[str, Tensor]) -> Figure:
    figure, panels = new_figure(6.4, 2.2, len(masks))
    for axes, (caption, mask) in zip(panels, masks.items(), strict=True):
        axes.pcolormesh(mask.float().flip(0), cmap="Blues", vmin=-0.2, vmax=1.4, ec="white")
        axes.set_aspect("equal")
        axes.set_axis_off()
        name_axes(axes, title=f"{caption}: {int(mask.sum())} of {mask.numel()}")
    return figure


def errors_figure(costs: Sequence[float], errors: Mapping[str, Sequence[float]]) -> Figure:
    figure, axes = new_figure(6.4, 3.4)
    for (name, values), colour in zip(errors.items(), (GREY, ORANGE, BLUE, GREEN), strict=False):
        axes.semilogy(costs, values, "o-", color=colour, label=name)
    axes.set(xticks=costs)
    name_axes(axes, "multiplications for each output, of 9", "squared error, as a share")
    add_legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
