"""Print the accuracy that zeros in the Winograd domain keep, with no labels.

    python -m figures.winograd [--case NAME]... [--held-out] [--folder build/pruned]

Each pruned network is scored compiled, and is kept in the folder so that it is pruned once. Three
pictures in four of `imagenet-sample` are for calibration. The rates were chosen on the others,
which `--held-out` scores in place of `imagenet-nips17`.
"""

import argparse
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset

import cocolab
from cocolab import Recipe
from cocolab.zoo import describe


def at_rates(rates: dict[str, float | None]) -> Recipe:
    """A recipe with these layers' `connectivity`. Each keeps 4 multiplications over that."""
    return Recipe(layers={k: rate and {"connectivity": rate} for k, rate in rates.items()})


RESNET18 = {
    "layer1": 4,
    "layer2.*.conv?": 3.3,
    "layer3.*.conv?": 3,
    "layer4.0.conv2": 2.2,
    "layer4.1.conv1": 2.5,
    "layer4.1.conv2": 3.3,
    "layer2.0.conv1": 1.5,  # of stride 2, as are the next
    "layer[34].0.conv1": 1,
}
VGG16 = {
    "features.0": None,
    "features.2": 6.2,
    "features.[57]": 5.4,
    "features.1[024]": 4.9,
    **dict.fromkeys(("features.1[79]", "features.21"), 4.4),
    "features.2[468]": 2.6,
}
CASES = {  # each with its samples
    "resnet18": ("timm/resnet18.tv_in1k", at_rates(RESNET18), 640),
    "vgg16": ("timm/vgg16.tv_in1k", at_rates(VGG16), 128),
}
HELD_OUT = 4  # one picture in so many


def read(dense: nn.Module, name: str) -> Dataset:
    return cocolab.load_dataset(name, transform=describe(dense).preprocessing)


def part_of_sample(dense: nn.Module, *, held_out: bool) -> Dataset:
    pictures = read(dense, "imagenet-sample")
    return Subset(pictures, [n for n in range(len(pictures)) if (n % HELD_OUT == 0) == held_out])


def pruned_network(case: str, folder: Path) -> nn.Module:
    name, recipe, samples = CASES[case]
    if not (path := folder / f"{case}-winograd.safetensors").exists():
        dense = cocolab.load_model(name)
        data, start = part_of_sample(dense, held_out=False), time.process_time()
        pruned = cocolab.prune(dense, recipe, scheme="winograd", data=data, samples=samples)
        print(f"{case}: {time.process_time() - start:.0f} core-seconds to prune", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(pruned.state_dict(), path)
    return cocolab.load_model(name, weights=path)


def score(case: str, folder: Path, *, held_out: bool) -> None:
    networks = pruned_network(case, folder), cocolab.load_model(CASES[case][0])
    dense = networks[1]
    data = part_of_sample(dense, held_out=True) if held_out else read(dense, "imagenet-nips17")
    example = data[0][0][None]
    runs = [cocolab.compile(each, example, threads=torch.get_num_threads()) for each in networks]
    rows = [(label, *(run(picture) for run in runs)) for picture, label in DataLoader(data)]
    labels, after, before = map(torch.cat, zip(*rows, strict=True))
    logs = after.log_softmax(1), before.log_softmax(1)
    divergence = functional.kl_div(*logs, log_target=True, reduction="batchmean")

    def share(answers: torch.Tensor, wanted: torch.Tensor) -> str:
        return f"{(answers.argmax(1) == wanted).float().mean():.1%}"

    # The networks were probably trained on the sample, so its labels would flatter them.
    top1 = "" if held_out else f"top-1 {share(before, labels)} to {share(after, labels)}, "
    fewer = cocolab.flops(dense, example) / cocolab.flops(networks[0], example)
    print(
        f"{case}: {top1}agreement {share(after, before.argmax(1))}, KL {divergence:.4f}, "
        f"{fewer:.2f}x fewer FLOPs",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    given = parser.parse_args()
    for chosen in given.case or CASES:
        score(chosen, given.folder, held_out=given.held_out)
