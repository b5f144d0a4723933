"""Tencent's ncnn, with its converter pnnx."""

from dataclasses import replace
from importlib.metadata import distribution, version
from pathlib import Path

import numpy as np

from cocolab.explore.bench.rivals.subject import Contender, ConversionError, Subject, run_converter


def on_ncnn(subject: Subject, threads: int) -> Contender:
    """The network in ncnn. Its layers have no batch axis, so the samples run one by one."""
    import ncnn

    samples = subject.example.numpy()
    single = subject if len(samples) == 1 else replace(subject, example=subject.example[:1])

    def convert(folder: Path) -> None:
        pnnx, source = distribution("pnnx").locate_file("pnnx/pnnx"), folder / "network.onnx"
        source.symlink_to(single.onnx)  # pnnx writes beside its input
        run_converter(pnnx, source.name, "fp16=0", result=folder / "network.ncnn.bin")
        for by_product in set(folder.iterdir()) - set(folder.glob("network.ncnn.*")):
            by_product.unlink()

    folder = single.converted(f"ncnn-{version('pnnx')}", convert)
    network = ncnn.Net()
    options = network.opt
    options.num_threads, options.use_vulkan_compute = threads, False
    options.use_bf16_storage = options.use_fp16_storage = False
    options.use_fp16_packed = options.use_fp16_arithmetic = False
    files = folder / "network.ncnn.param", folder / "network.ncnn.bin"
    if network.load_param(str(files[0])) or network.load_model(str(files[1])):
        raise ConversionError("It has no layer for one of the network's operators.")
    names = sorted(network.output_names(), key=lambda name: int(name.removeprefix("out")))

    def run_one(sample: np.ndarray) -> list[np.ndarray]:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample).clone())  # the copy aligns its channels
            return [np.array(extractor.extract(name)[1]) for name in names]

    return lambda: [np.stack(parts) for parts in zip(*map(run_one, samples), strict=True)]
