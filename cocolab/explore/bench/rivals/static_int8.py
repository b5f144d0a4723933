"""Quantises an ONNX file with ONNX Runtime's own tool, for it and for OpenVINO to run."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def quantise(source: Path, result: Path, inputs: Iterable[np.ndarray]) -> None:
    """Write a QDQ file with a scale for each filter, calibrated on the inputs' least and greatest.

    Activations are unsigned, with a zero point, so that each ReLU vanishes into its rounding.
    On x86, signed or symmetric ones are quicker in neither runtime, and up to 2.7x slower.
    """
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    onnxruntime.disable_telemetry_events()
    prepared = result.with_name("prepared.onnx")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    name = onnx.load(prepared).graph.input[0].name
    feeds = ({name: array} for array in inputs)
    quantization.quantize_static(
        prepared,
        result,
        SimpleNamespace(get_next=partial(next, feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    prepared.unlink()
