"""Print what pruning by training costs in accuracy, with 8x fewer convolution weights.

    python -m figures.training fashion
    python -m figures.training cifar [--epochs 6] [--run NAME]... [--folder build/pruned]

Each network is scored once, compiled, on the test split. The CIFAR runs resume if repeated.
"""

import argparse
import copy
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import cocolab
from cocolab.measure.quality import accuracy
from cocolab.papers.networks import compression
from cocolab.pruning.muon import Muon
from cocolab.zoo.data import cifar10
from datasets.train_cifar import BATCH, HELD_OUT, augmented

RECIPE = cocolab.Recipe(connectivity=3.6)
# cifar-vgg's last two stages hold four fifths of its weights, and work on very small pictures.
STAGE_RATES = {(14, 17, 20): 1.6, (24, 27, 30): 2.7, (34, 37, 40): 10}
CIFAR_RECIPE = cocolab.Recipe(
    layers={f"features.{n}": {"connectivity": r} for stage, r in STAGE_RATES.items() for n in stage}
)
# The optimiser, loss and batch with which the dense network was trained.
CIFAR_TRAINING = {
    "optimiser": Muon,
    "loss": partial(functional.cross_entropy, label_smoothing=0.1),
    "batch_size": BATCH,
    "augment": augmented,
    "admm_share": 0.35,
}
RUNS = ("admm", "magnitude", "filter")
Pictures = tuple[Tensor, Tensor]


def read(name: str, split: str, transform: object) -> Pictures:
    pictures, labels = zip(*cocolab.load_dataset(name, split, transform=transform), strict=True)
    return torch.stack(pictures), torch.tensor(labels)


def live_flops(model: nn.Module, example: Tensor) -> int:
    """Of a chain of convolutions, in which a zero filter takes the next layer's channel with it."""
    twin = copy.deepcopy(model)
    filters = [weight.detach() for weight in twin.parameters() if weight.ndim == 4]
    for weight, following in pairwise(filters):
        following[:, ~weight.flatten(1).any(1)] = 0
    return cocolab.flops(twin, example)


def show(name: str, model: nn.Module, dense: nn.Module, test: Pictures) -> None:
    example = test[0][:1]
    score = accuracy(cocolab.compile(model, example), test)
    low, high = score.interval
    print(
        f"{name}: {score.value:.2%} (95% interval {low:.2%} to {high:.2%}), "
        f"{compression(dense, model):.2f}x fewer convolution "
        f"weights, {live_flops(model, example) / 1e6:.2f} MFLOPs",
        flush=True,
    )


def fashion(epochs: float, folder: Path) -> None:
    dense = cocolab.load_model("fashion-vgg")
    train, test = (read("fashion-mnist", split, None) for split in ("train", "test"))
    wall, cores = time.perf_counter(), time.process_time()
    pruned = cocolab.prune(dense, RECIPE, method="admm", data=train, epochs=epochs)
    wall, cores = time.perf_counter() - wall, time.process_time() - cores
    threads = torch.get_num_threads()
    print(f"{epochs:g} epochs: {wall:.0f} s on {threads} threads, {cores:.0f} core-seconds")
    show("dense", dense, dense, test)
    show("admm", pruned, dense, test)
    save_file(pruned.state_dict(), folder / "fashion-vgg-admm.safetensors")


def filters_for(flops: int, dense: nn.Module, example: Tensor) -> cocolab.Recipe:
    """The rate at which removing filters leaves the nearest number of FLOPs to that given."""
    low, high, misses = 1.0, 8.0, {}
    for _ in range(9):
        rate = (low * high) ** 0.5
        pruned = cocolab.prune(
            dense, filter_recipe(rate), method="magnitude", scheme="filter", example=example
        )
        left = live_flops(pruned, example)
        misses[rate] = abs(left - flops)
        low, high = (rate, high) if left > flops else (low, rate)
    return filter_recipe(min(misses, key=misses.__getitem__))


def filter_recipe(rate: float) -> cocolab.Recipe:
    return cocolab.Recipe(patterns=None, connectivity=rate)


def cifar(epochs: float, folder: Path, names: list[str]) -> None:
    dense = cocolab.load_model("cifar-vgg")
    train, test = (read("cifar10", split, cifar10.PREPROCESSING) for split in ("train", "test"))
    train, example = (train[0][:-HELD_OUT], train[1][:-HELD_OUT]), train[0][:1]
    flops = live_flops(
        cocolab.prune(dense, CIFAR_RECIPE, method="magnitude", example=example), example
    )
    runs = {
        "admm": {"recipe": CIFAR_RECIPE},
        "magnitude": {"recipe": CIFAR_RECIPE, "admm_share": 0},
        "filter": {"recipe": filters_for(flops, dense, example), "scheme": "filter"},
    }
    show("dense", dense, dense, test)
    for name in names:
        path = folder / f"cifar-vgg-{name}-{epochs:g}.checkpoint"
        settings = {"data": train, "epochs": epochs, "checkpoint": path, **CIFAR_TRAINING}
        pruned = cocolab.prune(dense, method="admm", **settings | runs[name])
        save_file(pruned.state_dict(), folder / f"cifar-vgg-{name}.safetensors")
        show(name, pruned, dense, test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["fashion", "cifar"])
    parser.add_argument("--epochs", type=float, help="by default 2 for fashion, and 6 for cifar")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"), help="for the weights")
    parser.add_argument("--run", action="append", choices=RUNS, help="of cifar; repeatable")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.part == "fashion":
        fashion(given.epochs or 2, given.folder)
    else:
        cifar(given.epochs or 6, given.folder, given.run or list(RUNS))
