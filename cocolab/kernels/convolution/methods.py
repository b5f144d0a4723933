"""From a scheduled layer and its weights to the steps that compute it."""

from dataclasses import replace

import numpy as np

from cocolab.kernels.convolution.depthwise import depthwise_steps
from cocolab.kernels.convolution.direct_steps import direct_steps
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.convolution.winograd import winograd_steps
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Stored
from cocolab.storage import Csr, Storage


def convolution_steps(
    layer: Layer,
    storage: Storage,
    bias: np.ndarray,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    threads: int,
) -> list[Step]:
    """The same steps serve every slice of the batch."""
    assert layer.schedule is not None
    rest = bias, source, result, residual, threads
    if layer.schedule.method == "direct" or layer.dot:
        first = direct_steps(layer, storage, *rest)
    elif layer.schedule.method == "taps":
        first = direct_steps(layer.by_taps, Csr.from_dense(storage.to_dense()), *rest)
    else:
        steps_of = depthwise_steps if layer.schedule.method == "depthwise" else winograd_steps
        first = steps_of(layer, storage.to_dense(), *rest)
    tensors = {"source": source, "result": result, "residual": residual or result}

    def moved(step: Step, number: int) -> Step:
        places = {
            name: tensor.place(number, getattr(step.arguments, name).start)
            for name, tensor in tensors.items()
        }
        return replace(step, arguments=step.arguments._replace(**places))

    return [moved(step, number) for number in range(source.layout.slices) for step in first]
