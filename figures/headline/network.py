"""One of the five networks: its goal, its pictures, and the folder that keeps its results."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

import cocolab
from cocolab.batches import Batch, batches
from cocolab.support.files import make_folder, write_whole
from cocolab.support.torch_private import pytree
from cocolab.zoo import describe


class Goal(NamedTuple):
    title: str
    source: str  # on the hub
    lead: float  # over the fastest rival
    minutes: float
    gigabytes: float


GOALS = {
    "vgg16": Goal("VGG-16", "timm/vgg16.tv_in1k", 1.5, 45, 16),
    "resnet18": Goal("ResNet-18", "timm/resnet18.tv_in1k", 1.3, 10, 6),
    "resnet50": Goal("ResNet-50", "timm/resnet50.tv_in1k", 1.2, 20, 10),
    "mobilenet-v2": Goal("MobileNet-V2", "timm/mobilenetv2_100.ra_in1k", 1.1, 10, 6),
    "vit": Goal("ViT-B/16", "google/vit-base-patch16-224", 1.1, 45, 16),
}
CALIBRATED_ON = "imagenet-sample"


@dataclass(frozen=True)
class Network:
    name: str
    folder: Path
    scored: str  # a dataset
    count: int  # of its pictures

    def load(self) -> nn.Module:
        return cocolab.load_model(GOALS[self.name].source)

    @cached_property
    def model(self) -> nn.Module:
        return self.load()

    def dataset(self, name: str) -> Any:
        return cocolab.load_dataset(name, transform=describe(self.model).preprocessing)

    def pictures(self, name: str, count: int) -> Batch:
        return next(batches(self.dataset(name), count, limit=count))

    @cached_property
    def example(self) -> Tensor:
        return self.pictures(CALIBRATED_ON, 1).inputs

    def search_folder(self, drop: float) -> Path:
        return self.folder / f"drop-{drop:g}"

    def answers(
        self, folder: Path, who: str, make: Callable[[], Callable[[Tensor], Any]]
    ) -> dict[str, Tensor]:
        """The logits and labels of the scored pictures. `make` is called only if none are kept.

        Pictures go one at a time, so that the kernels are those that are timed.
        """
        if not (path := folder / f"{who}-on-{self.count}-{Path(self.scored).name}.logits").exists():
            run, (inputs, labels) = make(), self._scored
            rows = [
                torch.asarray(pytree.tree_leaves(run(x))[0], copy=True) for x in inputs.split(1)
            ]
            make_folder(folder)
            write_whole(path, save({"logits": torch.cat(rows), "labels": labels}))
        return load_file(path)

    @cached_property
    def _scored(self) -> Batch:
        return self.pictures(self.scored, self.count)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else None


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=1).encode())
