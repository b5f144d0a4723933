"""Print each trained network's speed beside the fastest rival, at batch 1.

    python -m figures.headline [--folder build/pruned]

The folder holds the pruned weights that `figures.accuracy` and `figures.training` saved and scored.
"""

import argparse
from pathlib import Path

import torch

import cocolab
from cocolab.explore.bench import rivals
from cocolab.explore.bench.benchmark import OURS, bench
from cocolab.tuning.records import without_records
from cocolab.zoo import describe
from figures.accuracy import IMAGENET
from figures.speed import THREADS, picture, print_headings, print_row

NETWORKS = {
    "fashion-vgg-admm": "fashion-vgg",
    "cifar-vgg-admm": "cifar-vgg",
    **{case: name for case, (name, *_) in IMAGENET.items()},
}
RIVALS = ("onnxruntime", "openvino", "litert", "mnn", "ncnn")


def main(folder: Path) -> None:
    print_headings("Network", "Fastest rival", "Threads", "Its ms", "cocolab's ms", "Speed-up")
    for case, name in NETWORKS.items():
        if not (weights := folder / f"{case}.safetensors").exists():
            print(f"{weights} is missing.")
            continue
        model = cocolab.load_model(name, weights=weights)
        subject = rivals.Subject(model, picture((1, *describe(model).input_shape)))
        found = bench(subject, ours={OURS: {}}, against=RIVALS, thread_counts=THREADS, rounds=5)
        for threads in THREADS:
            times = {r.runtime: r.timing.median for r in found.results if r.threads == threads}
            ours, rival = times.pop(OURS), min(times, key=times.__getitem__)
            cells = f"{times[rival]:.3g}", f"{ours:.3g}", f"{times[rival] / ours:.2f}x"
            print_row(case, rival, threads, *cells)
        for rival, why in found.left_out.items():
            print(f"{rival} is not timed on {case}. {why}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    with torch.no_grad(), without_records():
        main(parser.parse_args().folder)
