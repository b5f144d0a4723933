"""Print the pruned ResNet-50's accuracy and size in int8, beside dense int8 elsewhere.

    python -m figures.quantisation [prepare] [accuracy] [--folder build/pruned]

The folder holds the weights that `figures.accuracy imagenet` saved. `prepare` calibrates on
imagenet-sample, and leaves there the files that `accuracy` reads. `figures.speed` has the times.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cocolab
from cocolab.batches import batches
from cocolab.compiler.calibration.samples import SAMPLES
from cocolab.explore.bench.rivals import RIVALS, Contender, Subject, installed
from cocolab.tuning.records import without_records
from cocolab.zoo import describe
from figures.accuracy import RESNET50
from figures.speed import USUAL, print_headings, print_row

CASE = "resnet50-half"
FILES = {f"cocolab, pruned, {kind}": f"{CASE}-{kind}.coco" for kind in ("float32", "int8")}
OURS, OURS_IN_INT8 = FILES


def pictures(name: str) -> Any:
    return cocolab.load_dataset(
        name, transform=describe(cocolab.load_model(RESNET50)).preprocessing
    )


def calibration() -> Tensor:
    return next(batches(pictures("imagenet-sample"), SAMPLES, limit=SAMPLES)).inputs


def prepare(folder: Path) -> None:
    pruned = cocolab.load_model(RESNET50, weights=folder / f"{CASE}.safetensors")
    sample = calibration()
    cocolab.compile(pruned, sample[:1]).save(folder / FILES[OURS])
    fast = cocolab.compile(pruned, sample[:1], precision="int8", data=sample)
    fast.save(folder / FILES[OURS_IN_INT8])


def accuracy(folder: Path) -> None:
    x, test = torch.zeros(USUAL), pictures("imagenet-nips17")
    dense = Subject(cocolab.load_model(RESNET50), x, calibration=calibration())
    files = {name: folder / file for name, file in FILES.items()}
    # Each reads whatever `x` holds when it is called.
    runs: dict[str, Contender] = {n: partial(cocolab.load(path), x) for n, path in files.items()}
    for rival in installed("int8"):
        name = f"{rival}, dense, int8"
        runs[name], files[name] = RIVALS[rival].load(dense, torch.get_num_threads()), dense.onnx
    right = dict.fromkeys(runs, 0)
    for inputs, label in batches(test, 1):
        x.copy_(inputs)
        for name, run in runs.items():
            right[name] += int(np.asarray(run()[0]).argmax()) == int(label)
    print_headings("Network", "Top-1", "File, MB")
    for name, count in right.items():
        size = files[name].stat().st_size
        print_row(name, f"{count / len(test):.1%}", f"{size / 1e6:.1f}")


if __name__ == "__main__":
    parts = {"prepare": prepare, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    with torch.no_grad(), without_records():
        for part in given.parts or parts:
            parts[part](given.folder)
