"""Print the pruned ResNet-50's accuracy, size and speed in int8, beside dense int8 elsewhere.

    python -m figures.quantisation [prepare] [accuracy] [latency] [--folder build/pruned]

The folder holds the weights that `figures.accuracy imagenet` saved. `prepare` calibrates on
imagenet-sample, and leaves there the files that the other two parts read.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cocolab
from cocolab.batches import batches
from cocolab.compiler.calibration.samples import SAMPLES
from cocolab.explore.bench.rivals import Subject, desktop
from cocolab.kernels.targets import target_named
from cocolab.measure.timing import cpu_name, race
from cocolab.tuning.records import without_records
from cocolab.zoo import describe
from figures.accuracy import RESNET50
from figures.speed import THREADS, USUAL, milliseconds, picture, print_headings, print_row

CASE, ROUNDS = "resnet50-half", 9
FILES = {
    "cocolab, pruned, float32": f"{CASE}-float32.coco",
    "cocolab, pruned, int8": f"{CASE}-int8.coco",
    "ONNX Runtime, dense, int8": "resnet50-int8.onnx",
    "OpenVINO, dense, int8": "resnet50-int8.onnx",
}
OURS, OURS_IN_INT8, ONNX_RUNTIME, OPENVINO = FILES


def pictures(name: str) -> Any:
    return cocolab.load_dataset(
        name, transform=describe(cocolab.load_model(RESNET50)).preprocessing
    )


def prepare(folder: Path) -> None:
    pruned = cocolab.load_model(RESNET50, weights=folder / f"{CASE}.safetensors")
    sample = next(batches(pictures("imagenet-sample"), SAMPLES, limit=SAMPLES)).inputs
    cocolab.compile(pruned, sample[:1]).save(folder / FILES[OURS])
    fast = cocolab.compile(pruned, sample[:1], precision="int8", data=sample)
    fast.save(folder / FILES[OURS_IN_INT8])
    quantise_dense(sample, folder / FILES[ONNX_RUNTIME])


def quantise_dense(sample: Tensor, path: Path) -> None:
    """As ours: unsigned activations, and signed weights with a scale for each filter."""
    import onnx
    from onnxruntime import quantization

    source = Subject(cocolab.load_model(RESNET50), sample[:1]).onnx
    name = onnx.load(source).graph.input[0].name
    feeds = ({name: x[None].numpy()} for x in sample)
    with tempfile.TemporaryDirectory() as scratch:
        simplified = Path(scratch, "simplified.onnx")
        quantization.quant_pre_process(source, simplified, skip_symbolic_shape=True)
        quantization.quantize_static(
            simplified,
            path,
            SimpleNamespace(get_next=partial(next, feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def contenders(folder: Path, x: Tensor, threads: int) -> dict[str, Callable[[], Any]]:
    """Each reads whatever `x` holds when it is called."""
    dense: Any = SimpleNamespace(onnx=folder / FILES[ONNX_RUNTIME], example=x)
    ours = {n: cocolab.load(folder / FILES[n], threads=threads) for n in (OURS, OURS_IN_INT8)}
    return {
        **{name: partial(network, x) for name, network in ours.items()},
        ONNX_RUNTIME: desktop.on_onnxruntime(dense, threads),
        OPENVINO: desktop.on_openvino(dense, threads),
    }


def accuracy(folder: Path) -> None:
    x, test = torch.zeros(USUAL), pictures("imagenet-nips17")
    runs = contenders(folder, x, torch.get_num_threads())
    right = dict.fromkeys(runs, 0)
    for inputs, label in batches(test, 1):
        x.copy_(inputs)
        for name, run in runs.items():
            right[name] += int(np.asarray(run()[0]).argmax()) == int(label)
    print_headings("Network", "Top-1", "File, MB")
    for name, count in right.items():
        size = (folder / FILES[name]).stat().st_size
        print_row(name, f"{count / len(test):.1%}", f"{size / 1e6:.1f}")


def latency(folder: Path) -> None:
    print(f"{cpu_name()}, with {target_named('host').dot.instruction}")
    print_headings("Network", "Threads", "Milliseconds", "Beside cocolab's float32")
    for threads in THREADS:
        times = race(contenders(folder, picture(USUAL), threads), ROUNDS)
        for name, timing in times.items():
            ratio = times[OURS].median / timing.median
            print_row(name, threads, milliseconds(timing), f"{ratio:.2f}x")


if __name__ == "__main__":
    parts = {"prepare": prepare, "accuracy": accuracy, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    with torch.no_grad(), without_records():
        for part in given.parts or parts:
            parts[part](given.folder)
