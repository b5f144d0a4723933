"""Google's LiteRT, once TensorFlow Lite, which runs on XNNPACK."""

import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from cocolab.explore.bench.rivals.subject import CONVERTERS, Contender, Subject, run_converter
from cocolab.support.files import cache_folder


def on_litert(subject: Subject, threads: int) -> Contender:
    from ai_edge_litert.interpreter import Interpreter

    def convert(folder: Path) -> None:
        program, result = folder / "network.pt2", folder / "network.tflite"
        torch.export.save(subject.exported, program)
        run_converter(_python(), CONVERTERS / "to_litert.py", program, result, result=result)
        program.unlink()

    def quantise(result: Path, inputs: Iterable[np.ndarray]) -> None:
        np.save(batches := result.with_name("batches.npy"), np.stack(list(inputs)))
        script = CONVERTERS / "to_litert_int8.py"
        run_converter(_python(), script, exact, batches, result, result=result)
        batches.unlink()

    form = f"litert-{version('ai_edge_litert')}"
    path = exact = subject.converted(form, convert) / "network.tflite"
    if subject.precision == "int8":
        path = subject.rounded(quantise, form, exact.name)
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    source, example = interpreter.get_input_details()[0]["index"], subject.example.numpy()
    results = [output["index"] for output in interpreter.get_output_details()]

    def run() -> list[np.ndarray]:
        interpreter.set_tensor(source, example)
        interpreter.invoke()
        return [interpreter.get_tensor(result) for result in results]

    return run


def missing_converter() -> str:
    if _python().exists():
        return ""
    return (
        f"Its converter needs an environment of its own: python -m venv {_python().parents[1]} && "
        f"{_python()} -m pip install litert-torch torch=={torch.__version__.partition('+')[0]}"
    )


def _python() -> Path:
    """The Python that has litert-torch, which pins old versions and so is installed apart."""
    environment = Path(os.environ.get("COCOLAB_LITERT") or cache_folder("litert"))
    return environment.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
