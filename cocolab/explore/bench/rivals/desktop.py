"""torch, ONNX Runtime and OpenVINO, which need no converter of their own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cocolab.explore.bench.rivals.static_int8 import import_openvino
from cocolab.explore.bench.rivals.subject import Contender, Subject
from cocolab.graph.pytorch.modules import plain_copy


def on_torch(subject: Subject, threads: int) -> Contender:
    """Eager torch in channels-last layout, which is its fastest for convolutions."""
    model, example = subject.model, subject.example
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


def on_onnxruntime(subject: Subject, threads: int) -> Contender:
    return in_onnxruntime(subject.onnx, [subject.example], threads)


def in_onnxruntime(path: Path, example: Sequence[torch.Tensor], threads: int) -> Contender:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {own.name: x.numpy() for own, x in zip(session.get_inputs(), example, strict=True)}
    return lambda: session.run(None, inputs)


def on_openvino(subject: Subject, threads: int) -> Contender:
    return _in_openvino(subject.onnx, subject, threads)


def on_openvino_nncf(subject: Subject, threads: int) -> Contender:
    return _in_openvino(subject.by_nncf, subject, threads)


def _in_openvino(path: Path, subject: Subject, threads: int) -> Contender:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where the CPU has it
    }
    request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
    inputs = [subject.example.numpy()]
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()
