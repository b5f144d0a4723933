"""The dense runtimes that cocolab is timed against, each in true float32."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.modules import plain_copy
from cocolab.graph.simplifier import bound
from cocolab.graph.to_torch.module import is_as_built
from cocolab.graph.tracing import general_graph, quietly

Contender = Callable[[], Any]

# The packages that each rival needs. The first is the runtime itself.
PACKAGES = {
    "torch": ("torch",),
    "onnxruntime": ("onnxruntime", "onnx", "onnxscript"),
    "openvino": ("openvino", "onnx", "onnxscript"),
}
HOW_TO_INSTALL = "Install cocolab with its `bench` extra"


def is_installed(rival: str) -> bool:
    return all(importlib.util.find_spec(package) for package in PACKAGES[rival])


def title(rival: str) -> str:
    return f"{rival} {version(PACKAGES[rival][0])}"


def on_torch(model: nn.Module, example: Tensor, threads: int) -> Contender:
    """Eager torch in channels-last layout, which is its fastest for convolutions."""
    twin = plain_copy(model)
    for weight in twin.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if example.ndim == 4 else torch.contiguous_format

    def run() -> Any:
        usual = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with torch.inference_mode():
                return twin(example.clone(memory_format=layout))
        finally:
            torch.set_num_threads(usual)

    try:
        run()
    except RuntimeError:  # a network that calls `view` on a picture cannot take that layout
        twin, layout = plain_copy(model), torch.contiguous_format
    return run


def export_onnx(model: nn.Module, example: Tensor, path: Path) -> None:
    if is_as_built(model) and (graph := general_graph(model, example)).opset:
        # It came from ONNX, and goes back with the same operators. Fixed sizes suit the rivals.
        bound(graph, shapes={graph.inputs[0].name.removeprefix("%"): example.shape}).to_onnx(path)
        return
    try:
        with quietly():
            torch.onnx.export(plain_copy(model), (example,), path, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            "torch cannot export the network to ONNX, so only `--rival torch` can be timed: "
            f"{error.__cause__ or error}"
        ) from error


def on_onnxruntime(path: Path, example: Tensor, threads: int) -> Contender:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: example.numpy()}
    return lambda: session.run(None, inputs)


def on_openvino(path: Path, example: Tensor, threads: int) -> Contender:
    # With this module missing, OpenVINO does not report its use over the network.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where the CPU has it
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    inputs = [example.numpy()]
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()


FROM_ONNX = {"onnxruntime": on_onnxruntime, "openvino": on_openvino}
