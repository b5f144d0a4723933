"""Print how close unpruned networks in int8 come to float32, through their compiled code.

    python -m figures.quantisation [NETWORK ...] [--rivals] [--folder build/pruned]

Classifiers are calibrated on imagenet-sample and scored on imagenet-nips17, and distilgpt2 on the
Penn Treebank's validation and test texts. The folder keeps each int8 file and float32's answers,
which are used again if they are there. `figures.speed` has the times.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import cocolab
from cocolab.batches import batches
from cocolab.compiler.calibration.samples import SAMPLES
from cocolab.compiler.compiled import Compiled
from cocolab.explore.bench.rivals import RIVALS, Subject, installed
from cocolab.graph.operators import WEIGHTED
from cocolab.tuning.records import without_records
from cocolab.zoo import preprocessing_for
from figures.speed import print_headings, print_row

CLASSIFIERS = {
    "vgg16": "timm/vgg16.tv_in1k",
    "resnet18": "timm/resnet18.tv_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "mobilenet-v2": "timm/mobilenetv2_100.ra_in1k",
    "vit": "google/vit-base-patch16-224",
}
LANGUAGE_MODEL, WINDOWS = "distilgpt2", {"val": 32, "test": 64}


def dataset(model: nn.Module, name: str, *split: str) -> Any:
    return cocolab.load_dataset(name, *split, transform=preprocessing_for(model, name))


def some_of(data: Any, count: int) -> Tensor:
    return next(batches(data, count, limit=count)).inputs


def in_int8(model: nn.Module, samples: Tensor, path: Path) -> Compiled:
    if not path.exists():
        cocolab.compile(model, samples[:1], precision="int8", data=samples).save(path)
    return cocolab.load(path)


def left_in_float32(fast: Compiled) -> str:
    rows = fast.explain()
    precisions = rows[rows["op"].isin(WEIGHTED)]["precision"]
    return f"{(precisions != 'int8').sum()} of {len(precisions)}"


def answers(run: Callable[[Tensor], Any], pictures: Any) -> dict[str, Tensor]:
    """Score one picture at a time, so that the kernels are those that are timed."""
    pairs = [(np.asarray(run(x)[0]).flatten(), int(label)) for x, label in batches(pictures, 1)]
    logits, labels = zip(*pairs, strict=True)
    return {"logits": torch.from_numpy(np.stack(logits)), "labels": torch.tensor(labels)}


def in_float32(model: nn.Module, pictures: Any, path: Path) -> dict[str, Tensor]:
    if not path.exists():
        save_file(answers(cocolab.compile(model, some_of(pictures, 1)), pictures), path)
    return load_file(path)


def divergence(found: Tensor, wanted: Tensor) -> float:
    found, wanted = found.log_softmax(dim=-1), wanted.log_softmax(dim=-1)
    return float((wanted.exp() * (wanted - found)).sum(dim=-1).mean())


def print_classifier(name: str, folder: Path, rivals: list[str]) -> None:
    model, path = cocolab.load_model(CLASSIFIERS[name]), folder / f"{name}-int8.coco"
    samples = some_of(dataset(model, "imagenet-sample"), SAMPLES)
    test = dataset(model, "imagenet-nips17")
    exact = in_float32(model, test, folder / f"{name}-answers.safetensors")

    def print_scores(title: str, run: Callable[[Tensor], Any], *more: str) -> None:
        found, wanted = answers(run, test)["logits"], exact["logits"]
        pairs = (found, wanted.argmax(1)), (wanted, exact["labels"]), (found, exact["labels"])
        shares = (f"{(logits.argmax(1) == right).float().mean():.1%}" for logits, right in pairs)
        print_row(title, *shares, f"{divergence(found, wanted):.4f}", *more)

    fast = in_int8(model, samples, path)
    size = f"{path.stat().st_size / 1e6:.1f}"
    print_scores(f"`{CLASSIFIERS[name]}`", fast, left_in_float32(fast), size)
    subject = Subject(model, samples[:1].clone(), calibration=samples)
    for rival in rivals:
        contender = RIVALS[rival].load(subject, torch.get_num_threads())

        def run(x: Tensor, contender: Callable[[], Any] = contender) -> Any:
            subject.example.copy_(x)  # a rival reads whatever its example holds
            return contender()

        print_scores(f"The same in {rival}", run, "", "")


def print_language_model(folder: Path) -> None:
    model = cocolab.load_model(f"distilbert/{LANGUAGE_MODEL}")
    model.config.use_cache = False
    valid, test = (some_of(dataset(model, "ptb", split), n) for split, n in WINDOWS.items())
    fast = in_int8(model, valid, folder / f"{LANGUAGE_MODEL}-int8.coco")
    networks, scores = (fast, cocolab.compile(model, valid[:1])), []
    for window in test:
        found, wanted = (network(window[None])[0][0, :-1] for network in networks)
        losses = (float(nn.functional.cross_entropy(each, window[1:])) for each in (found, wanted))
        scores.append((*losses, divergence(found, wanted)))
    rounded, exact, distance = np.mean(scores, axis=0)
    print_headings("Network", "Perplexity, float32", "int8", "KL", "Layers left in float32")
    perplexities = (f"{math.exp(loss):.1f}" for loss in (exact, rounded))
    print_row(LANGUAGE_MODEL, *perplexities, f"{distance:.4f}", left_in_float32(fast))


def main(names: list[str], folder: Path, rivals: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if classifiers := [name for name in names if name in CLASSIFIERS]:
        scores = "Same class", "Top-1, float32", "Top-1, int8", "KL"
        print_headings("Network", *scores, "Layers left in float32", "File, MB")
        for name in classifiers:
            print_classifier(name, folder, rivals)
    if LANGUAGE_MODEL in names:
        print_language_model(folder)


if __name__ == "__main__":
    known = [*CLASSIFIERS, LANGUAGE_MODEL]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--rivals", action="store_true", help="score the rivals' int8 too")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    given = parser.parse_args()
    if unknown := set(given.networks) - set(known):
        parser.error(f"there is no network {min(unknown)!r}")
    with torch.no_grad(), without_records():
        main(given.networks or known, given.folder, list(installed("int8")) if given.rivals else [])
