"""Alibaba's MNN."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cocolab.explore.bench.rivals.subject import CONVERTERS, Contender, Subject, run_converter


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide the notes that MNN prints from C, which would land in the middle of a table."""
    sys.stdout.flush()
    usual = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(usual, 1)
        os.close(usual)


@_silenced()
def on_mnn(subject: Subject, threads: int) -> Contender:
    import MNN

    def convert(folder: Path) -> None:
        result = folder / "network.mnn"
        run_converter(sys.executable, CONVERTERS / "to_mnn.py", subject.onnx, result, result=result)

    path = subject.converted(f"mnn-{version('MNN')}", convert) / "network.mnn"
    network = MNN.Interpreter(str(path))
    session = network.createSession({"numThread": threads, "precision": "high"})
    floats, nchw = MNN.Halide_Type_Float, MNN.Tensor_DimensionType_Caffe
    source, example = network.getSessionInput(session), subject.example.numpy()
    given = MNN.Tensor(example.shape, floats, example, nchw)
    import onnx  # which is slow, and so not imported with cocolab

    outputs = onnx.load(subject.onnx).graph.output
    results = [network.getSessionOutput(session, output.name) for output in outputs]
    taken = [MNN.Tensor(result.getShape(), floats, nchw) for result in results]

    def run() -> list[np.ndarray]:
        source.copyFrom(given)
        network.runSession(session)
        for result, tensor in zip(results, taken, strict=True):
            result.copyToHostTensor(tensor)
        return [tensor.getNumpyData() for tensor in taken]

    return run
