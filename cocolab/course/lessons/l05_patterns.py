"""Lesson 5: patterns and ADMM."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cocolab.course.exercise import Answer, Trial, exercise
from cocolab.pruning.patterns import PCONV, as_masks, most_frequent
from cocolab.pruning.schemes import Kernels, largest
from cocolab.support.plotting import BLUE, GREY, ORANGE, add_legend, name_axes, new_figure


@exercise
def natural_pattern(answer: Answer) -> None:
    for weights, hint in [
        ([1, 8, 2, 7, 9, 3, 0, 6, 4], "Give four positions, from 0 to 8, in rising order."),
        ([8, 1, 7, 2, 0, 3, 4, 5, 6], "The centre stays, however small it is."),
        ([1, -9, 2, 3, 5, -8, 4, 0, 6], "It is a weight's size that counts, and not its sign."),
    ]:
        kernel = torch.tensor(weights).float().reshape(3, 3)
        trial = Trial(answer, kernel=kernel)
        trial.expect(torch.tensor(most_frequent([kernel.square()], count=1, entries=4)[0]), hint)


@exercise
def best_mask(answer: Answer) -> None:
    patterns, generator = PCONV[:2], torch.Generator().manual_seed(0)
    one = torch.tensor([[0.0, 5, 0, 5, 5, 1, 0, 2, 0]])
    trap = torch.cat([one, torch.tensor([[9.0, 1, 9, 1, 1, 2, 9, 1, 9]])])
    for scores, keep, hint in [
        (one, 1, "A kernel takes the pattern under which its scores have the largest sum."),
        (trap, 1, "A kernel is worth only what lies under its best pattern."),
        (torch.rand(6, 9, generator=generator), 3, "Keep the best `keep` kernels of them all."),
    ]:
        wanted = Kernels(patterns, rate=len(scores) / keep)(scores, scores)
        Trial(answer, scores=scores, masks=as_masks(patterns).float(), keep=keep).expect(
            wanted, hint
        )


class _KeepLargest:
    def __call__(self, values: Tensor) -> Tensor:
        return values * largest(values.abs(), 1)

    def __repr__(self) -> str:
        return "a function that keeps the one largest value"


@exercise
def admm_round(answer: Answer) -> None:
    for w, u, z, after in [
        ([3.0, 2], [0.0, 0], [3.0, 0], [0.0, 2]),
        ([3.0, 2], [0.0, 2], [0.0, 4], [3.0, 0]),
        ([1.0, -2, 3], [1.0, 1, -4], [2.0, 0, 0], [0.0, -1, -1]),
    ]:
        trial = Trial(answer, w=torch.tensor(w), u=torch.tensor(u), project=_KeepLargest())
        hint = "Give (z, u): first project w + u, and then add w - z to u."
        trial.expect((torch.tensor(z), torch.tensor(after)), hint)


def patterns_figure(patterns: Sequence[Sequence[int]], captions: Sequence[str]) -> Figure:
    figure, panels = new_figure(6.4, 1.1, max(8, len(patterns)))
    for axes in panels:
        axes.set_axis_off()
    for axes, mask, caption in zip(panels, as_masks(map(tuple, patterns)), captions, strict=False):
        axes.pcolormesh(mask.reshape(3, 3).flip(0), cmap="Blues", vmin=-0.2, vmax=1.4, ec="white")
        axes.set_aspect("equal")
        name_axes(axes, title=caption)
    return figure


def rounds_figure(curves: Mapping[str, Sequence[float]], reference: float) -> Figure:
    figure, axes = new_figure(6.4, 3)
    axes.axhline(reference, linestyle="--", color=GREY, label="error if we only project")
    for (name, values), colour in zip(curves.items(), (BLUE, ORANGE), strict=True):
        axes.plot(range(1, len(values) + 1), values, color=colour, label=name)
    axes.set(ylim=(0, None))
    name_axes(axes, "round", "relative size")
    add_legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
