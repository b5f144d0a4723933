"""Print how well the drop in top-1 is estimated without labels, beside what labels count.

    python -m figures.estimator [--network NAME]... [--folder build/estimator]

Each network is pruned in a few ways and run compiled, and its logits are kept in the folder. An
estimate is made from 250 pictures that calibration did not see, and is the mean of several draws.
The bundled networks are less sure than they should be, and `overfitted` is far too sure.
The estimator's few constants were chosen on these networks.
"""

import argparse
import statistics
import warnings
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import cocolab
from cocolab import Recipe
from cocolab.batches import Batch, batches
from cocolab.explore.budget.judge import Budget, Judge, Loss
from cocolab.zoo import ModelCard, describe
from figures.speed import print_headings, print_row

HELD_OUT, TRAINING_PICTURES = 250, 2000
CALIBRATION = 8  # one training picture in so many


class Case(NamedTuple):
    scheme: str
    rate: float
    method: str = "calibrate"

    def __str__(self) -> str:
        return f"{self.scheme}, {self.rate:g}x{', by magnitude' * (self.method == 'magnitude')}"


BY_MAGNITUDE = partial(Case, "unstructured", method="magnitude")
NETWORKS = {
    "cifar-vgg": ("cifar10", [Case("unstructured", 3), Case("block", 2.5), Case("winograd", 4)]),
    "cifar-resnet": ("cifar10", [Case("unstructured", 3), Case("block", 2), Case("winograd", 3)]),
    "fashion-vgg": (
        "fashion-mnist-sample",
        [Case("unstructured", 5), Case("block", 3), Case("winograd", 4)],
    ),
    "overfitted": (
        "cifar10",
        [Case("unstructured", 2), Case("unstructured", 4), Case("block", 2.5)],
    ),
    "timm/resnet18.tv_in1k": ("imagenet-sample", [BY_MAGNITUDE(1.6), Case("unstructured", 2.5)]),
    "timm/mobilenetv2_100.ra_in1k": (
        "imagenet-sample",
        [BY_MAGNITUDE(1.3), Case("unstructured", 1.7)],
    ),
}


def load(name: str) -> nn.Module:
    return overfitted() if name == "overfitted" else cocolab.load_model(name)


@cache
def overfitted() -> nn.Module:
    """A small network that has learnt its few training pictures by heart."""
    torch.manual_seed(0)
    layers = []
    for channels, filters in pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    model.to(memory_format=torch.channels_last)
    inputs, labels = read("overfitted", "train", 2 * TRAINING_PICTURES)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(25):
        for rows in torch.randperm(len(inputs)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimiser.step()
    return model.eval()


def read(name: str, split: str | None, limit: int) -> Batch:
    like = cocolab.load_model("cifar-vgg" if name == "overfitted" else name)
    samples = cocolab.load_dataset(NETWORKS[name][0], split, transform=describe(like).preprocessing)
    return next(batches(samples, limit, limit=limit))


@cache
def pictures(name: str) -> tuple[Tensor, dict[str, Batch]]:
    """Pictures to calibrate on, the other training pictures, and the test split if there is one."""
    is_split = NETWORKS[name][0] != "imagenet-sample"
    inputs, labels = read(name, "train" if is_split else None, TRAINING_PICTURES)
    others = torch.arange(len(inputs)) % CALIBRATION > 0
    parts = {"train": Batch(inputs[others], labels[others])}
    return inputs[~others], parts | ({"test": read(name, "test", 10_000)} if is_split else {})


def logits_of(name: str, case: Case | None, folder: Path) -> dict[str, Tensor]:
    """The logits and labels of each part, of the dense network if there is no case."""
    stem = "-".join(map(str, case or ["dense"]))
    if not (path := folder / f"{name.rpartition('/')[2]}-{stem}.safetensors").exists():
        model, (calibration, parts) = load(name), pictures(name)
        example = calibration[:1].clone()
        if case:
            pointwise = case.rate if "mobilenet" in name else 1
            recipe = Recipe(patterns=None, connectivity=case.rate, pointwise=pointwise)
            given = {"data": calibration} if case.method == "calibrate" else {"example": example}
            model = cocolab.prune(model, recipe, scheme=case.scheme, method=case.method, **given)
        fast, found = cocolab.compile(model, example, threads=1), {}
        for part, (inputs, labels) in parts.items():
            found[part] = torch.cat([fast(picture) for picture in inputs.split(1)])
            found[f"{part} labels"] = labels
        folder.mkdir(parents=True, exist_ok=True)
        save_file(found, path)
    return load_file(path)


def estimates(name: str, logits: Tensor, dense: Tensor) -> list[Loss]:
    """What the judge says on each draw. Its samples are the numbers of the logits' rows."""
    draws, card = len(dense) // HELD_OUT, ModelCard(name)
    judges = (
        Judge([(rows, None)], dense.__getitem__, Budget.of(), card, HELD_OUT)
        for rows in torch.arange(draws * HELD_OUT).view(HELD_OUT, draws).T
    )
    return [judge.loss(logits.__getitem__) for judge in judges]


def with_scatter(losses: list[Loss]) -> str:
    values = [loss.value for loss in losses]
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def counted(logits: Tensor, dense: Tensor, labels: Tensor) -> str:
    lost = 100 * ((dense.argmax(1) == labels).double() - (logits.argmax(1) == labels).double())
    return f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}"


def main(names: list[str], folder: Path) -> None:
    print_headings("Network", "Pruned", "By labels", "From training pictures", "From test pictures")
    for name in names:
        dense = logits_of(name, None, folder)
        scored = "test" if "test" in dense else "train"
        for case in NETWORKS[name][1]:
            found = logits_of(name, case, folder)
            guesses = (
                with_scatter(estimates(name, found[part], dense[part])) if part in dense else ""
                for part in ("train", "test")
            )
            labels = dense[f"{scored} labels"]
            print_row(f"`{name}`", case, counted(found[scored], dense[scored], labels), *guesses)
        pictures.cache_clear()
    print("\nPoints of top-1, ± the labels' standard error, or the scatter between draws.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", action="append", choices=NETWORKS, help="repeatable")
    parser.add_argument("--folder", type=Path, default=Path("build/estimator"))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "The recipe reaches only")
    main(given.network or list(NETWORKS), given.folder)
