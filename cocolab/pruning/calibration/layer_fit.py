"""One layer's least-squares problem: gathered once, and solved under any scheme."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cocolab.pruning.calibration.least_squares import fit
from cocolab.pruning.calibration.moments import Moments, moments
from cocolab.pruning.calibration.on_graph.activations import Stream
from cocolab.pruning.calibration.on_graph.sites import Site
from cocolab.pruning.jobs import Job

# A fit looks at this many output positions for each weight of a filter, if there are so many.
ROWS_PER_UNKNOWN = 16
LEAST_ROWS = 20_000


@dataclass(frozen=True)
class LayerFit:
    site: Site
    constants: dict[str, Tensor]  # of the dense network
    sums: Moments

    @classmethod
    def gather(cls, site: Site, dense: Stream, pruned: Stream | None = None) -> "LayerFit":
        """Inputs come from the `pruned` network, if there is one, and targets from the dense."""
        source, key, *bias = site.node.inputs
        inputs = [site.as_pictures(batch) for batch in (pruned or dense).get(source)]
        targets = [site.as_pictures(batch) for batch in dense.get(site.node.name)]
        if pruned and site.shortcut:
            gain = site.gain(dense.constants)
            undo_gain = (gain / _floored(gain.square()))[:, None, None]
            pairs = zip(targets, dense.get(site.shortcut), pruned.get(site.shortcut), strict=True)
            targets = [site.as_pictures(a - b).mul_(undo_gain).add_(y) for y, a, b in pairs]
        weight = dense.constants[key]
        sums = moments(inputs, targets, site.window(weight), rows_to_fit(weight))
        if bias:
            sums = sums.with_targets_less(dense.constants[bias[0]])
        return cls(site, dense.constants, sums)

    def solve(self, job: Job, rounds: int, influence: Tensor | None) -> tuple[Tensor, Tensor]:
        """The pruned weight, and a constant to add to each filter's output.

        `influence` is what an error in each filter costs. BatchNorm's gain can stand in for it.
        """
        site, weight = self.site, self.constants[self.site.node.inputs[1]]
        influence = site.gain(self.constants) ** 2 if influence is None else influence
        centred = site.offset is not None
        return solve(
            job,
            self.sums,
            weight,
            influence,
            rounds=rounds,
            centred=centred,
            rectified=site.rectified,
        )

    def new_values(self, weight: Tensor, constant: Tensor) -> dict[str, Tensor]:
        """A solution by `state_dict` key: the layer's weight and, if it has one, its offset."""
        (_, key, *bias), offset = self.site.node.inputs, self.site.offset
        if offset is None:
            return {key: weight}
        sign = 1 if offset in bias else -1  # BatchNorm subtracts its mean
        return {key: weight, offset: self.constants[offset] + sign * constant}


def rows_to_fit(weight: Tensor) -> int:
    return max(LEAST_ROWS, ROWS_PER_UNKNOWN * weight[0].numel())


def solve(
    job: Job, sums: Moments, weight: Tensor, influence: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """`least_squares.fit` under the job's scheme. The weight is taken and given as it is stored."""
    turned = job.layer.turned
    weight = turned(weight).contiguous()
    present = weight != 0  # a weight that was pruned before stays so
    worth = present * _floored(influence).reshape(-1, *[1] * (weight.ndim - 1))

    def choose(candidate: Tensor, effects: Tensor) -> Tensor:
        if not effects.sum().isfinite():
            raise FloatingPointError
        return turned(job.mask(turned(candidate), turned(effects * worth))) & present

    found, constant = fit(sums, weight, choose, **options)
    return turned(found), constant


def _floored(importance: Tensor) -> Tensor:
    """The floor ranks the filters that nothing listens to, and saves dividing by zero."""
    return importance + (1e-4 * importance[importance > 0].median() if importance.any() else 1)
