"""A trained network that is pruned in several ways, and scored compiled on other pictures."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.data import Subset

from cocolab.batches import batches, first_sample
from cocolab.compiler import compile
from cocolab.errors import InputError
from cocolab.explore.study.splits import split_for_calibration
from cocolab.measure import quality
from cocolab.measure.quality import NORMAL_95
from cocolab.papers.networks import compression, loaded
from cocolab.papers.runs import Run
from cocolab.pruning import Recipe, prune
from cocolab.support.progress import track
from cocolab.zoo import describe, load_dataset, preprocessing_for

BUNDLED_NETWORK, BUNDLED_DATA = "fashion-vgg", "fashion-mnist-sample"
SMOKE_SAMPLES, CALIBRATION_SAMPLES = 8, 256  # few, as a result prunes many times
FULL_EPOCHS = 200  # PatDNN's Figure 5 sketches 100 of ADMM; as many again retrain


class Hits(NamedTuple):
    """A "1" or "0" for each scored picture, so that two networks can be compared on each."""

    right: str
    compression: float = 1

    @property
    def percent(self) -> float:
        return 100 * self.right.count("1") / len(self.right)

    @property
    def margin(self) -> float:
        """The distance to the further end of the 95% interval."""
        score = quality.Accuracy(self.right.count("1"), len(self.right), classes=0)
        return max(abs(100 * end - self.percent) for end in score.interval)

    def over(self, other: "Hits") -> tuple[float, float]:
        """Points gained, and their 95% margin. Only pictures on which the two differ add to that.

        Half a picture of each kind is added (Agresti and Min, 2005), or agreement would be exact.
        """
        pairs = list(zip(self.right, other.right, strict=True))
        won, lost, count = pairs.count(("1", "0")), pairs.count(("0", "1")), len(pairs) + 2
        deviation = math.sqrt(won + lost + 1 - (won - lost) ** 2 / count) / count
        return 100 * (won - lost) / len(pairs), 100 * NORMAL_95 * deviation


@dataclass(frozen=True)
class Classifier:
    """A network and its data, pruned by ADMM with `epochs`, or else by calibration."""

    run: Run
    dense: nn.Module
    training: Any
    scored: Any
    data: str
    epochs: float | None
    device: str = "cpu"
    top: int = 1

    @property
    def setup(self) -> str:
        count = min(CALIBRATION_SAMPLES, len(self.training))
        how = f"calibrated on {count} others, with no retraining"
        if self.epochs is not None:
            how = f"{self.epochs:g} epochs of ADMM and retraining"
        elif self.run.scale == "smoke":
            how = "pruned by magnitude"
        return (
            f"{describe(self.dense).title}; top-{self.top} on {len(self.scored):,} pictures of "
            f"{self.data}, unseen in pruning; {how}"
        )

    def dense_hits(self) -> Hits:
        return Hits(self.run.step("dense", lambda: self.hits_on(self.dense, self.scored)))

    def hits(self, recipe: Recipe, scheme: str | None = None) -> Hits:
        label = f"{scheme} {recipe.to_json()}"

        def work() -> Hits:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The recipe reaches")
                settings = self._settings(label)
                pruned = prune(self.dense, recipe, data=self.training, scheme=scheme, **settings)
            return Hits(self.hits_on(pruned, self.scored), compression(self.dense, pruned))

        return Hits(*self.run.step(label, work))

    def hits_on(self, network: nn.Module, data: Any) -> str:
        """Which samples the network gets right. It is compiled, except at the smoke scale."""
        if self.run.scale == "smoke":
            return hits_of(network, data, self.top)
        return hits_of(compile(network, first_sample(data).inputs), data, self.top)

    def _settings(self, label: str) -> dict[str, Any]:
        if self.epochs is None:
            is_smoke = self.run.scale == "smoke"
            return {"method": "magnitude"} if is_smoke else {"samples": CALIBRATION_SAMPLES}
        settings = {"method": "admm", "epochs": self.epochs, "device": self.device}
        return settings | {"seed": self.run.seed, "checkpoint": self.run.file(label, ".checkpoint")}


def classifier(
    run: Run,
    model: str,
    weights: Path | None,
    data: str,
    epochs: float | None = None,
    device: str = "cpu",
    top: int = 1,
) -> Classifier:
    dense = loaded(model, weights)
    if describe(dense).trained is False:
        raise InputError(f"{model} comes untrained. Give its trained weights: --set weights=FILE.")
    transform = preprocessing_for(dense, data)
    test = load_dataset(data, transform=transform)
    training, scored, _ = split_for_calibration(test, data, None, dense, transform=transform)
    if run.scale == "smoke":
        training, scored = (
            Subset(s, range(min(SMOKE_SAMPLES, len(s)))) for s in (training, scored)
        )
    if epochs is None and run.scale == "full":
        epochs = FULL_EPOCHS
    return Classifier(run, dense, training, scored, Path(test.name).name, epochs, device, top)


def hits_of(network: quality.Network, data: Any, top: int) -> str:
    right = []
    for inputs, labels in track(batches(data, quality.BATCH), "Scoring"):
        if labels is None:
            raise InputError("The data has no labels to score against.")
        outputs = quality.run(network, inputs)
        quality.check_class_count(data, outputs)
        quality.accuracy_of([(outputs, labels)])  # which refuses labels that do not suit
        best = outputs.flatten(1).topk(min(top, outputs.shape[1])).indices
        right.append((best == labels.reshape(-1, 1)).any(dim=1).numpy())
    return "".join(np.where(np.concatenate(right), "1", "0"))
