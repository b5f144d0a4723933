"""The table of convolution methods: which may compute a layer, which is quickest, and its steps."""

from dataclasses import replace
from functools import reduce

import numpy as np

from cocolab.kernels.convolution.broadcast.method import BroadcastMethod
from cocolab.kernels.convolution.depthwise import DepthwiseMethod
from cocolab.kernels.convolution.direct_method import DirectMethod
from cocolab.kernels.convolution.int8.broadcast import IntegerBroadcastMethod
from cocolab.kernels.convolution.int8.channels import ChannelsMethod
from cocolab.kernels.convolution.int8.dense import DenseMethod
from cocolab.kernels.convolution.int8.depthwise import IntegerDepthwiseMethod
from cocolab.kernels.convolution.int8.gather import GatherMethod
from cocolab.kernels.convolution.int8.squares import SquaresMethod
from cocolab.kernels.convolution.int8.stem import StemMethod
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.method import Method, Operands, Problem
from cocolab.kernels.convolution.reformatted import TapsMethod, WithZerosMethod
from cocolab.kernels.convolution.winograd.integer_method import (
    IntegerWinogradMethod,
    SparseIntegerWinogradMethod,
)
from cocolab.kernels.convolution.winograd.method import SparseWinogradMethod, WinogradMethod
from cocolab.kernels.epilogue import Activation
from cocolab.kernels.kernel import Step
from cocolab.kernels.layout import Stored
from cocolab.storage import Storage

_FLOAT = (
    DirectMethod(),
    DepthwiseMethod(),
    TapsMethod(),
    WithZerosMethod(),
    WinogradMethod(),
    SparseWinogradMethod(),
    BroadcastMethod(),
)
_INT8 = (
    *(GatherMethod(), ChannelsMethod(), DenseMethod(), SquaresMethod(), IntegerDepthwiseMethod()),
    *(
        IntegerWinogradMethod(),
        SparseIntegerWinogradMethod(),
    ),
    *(IntegerBroadcastMethod(), StemMethod()),
)
METHODS: dict[str, Method] = {method.name: method for method in (*_FLOAT, *_INT8)}
SUBSTITUTES = [method for method in METHODS.values() if method.is_substitute]


def methods_for(layer: Layer, allowed: tuple[str, ...]) -> list[Method]:
    """The layer's native methods, and then those that the flags allow to stand in for them."""
    alike = [method for method in METHODS.values() if method.is_int8 == bool(layer.dot)]
    suited = [m for m in alike if (m.takes_transformed or not layer.square) and m.suits(layer)]
    native = [method for method in suited if method.is_native(layer)]
    # Sums of integers are exact, so in int8 any method may stand in, unless none may.
    others = [method for method in suited if (allowed if layer.dot else method.name in allowed)]
    return list(dict.fromkeys(native + others))


def choose_schedule(problem: Problem) -> Schedule:
    """The schedule of the method that promises to be quickest. Among equals the first wins."""
    layer, target = problem.layer, problem.target
    methods = (m for m in methods_for(layer, problem.methods) if any(m.tiles(layer, target)))
    best = reduce(lambda best, rival: rival if rival.beats(best, problem) else best, methods)
    return best.schedule(problem)


def convolution_steps(
    layer: Layer,
    storage: Storage,
    bias: np.ndarray,
    source: Stored,
    result: Stored,
    residual: Stored | None,
    threads: int,
    activation: Activation | None = None,
) -> list[Step]:
    """The steps of a scheduled layer, repeated for every slice of the batch."""
    assert layer.schedule is not None
    operands = Operands(bias, source, result, residual, threads, activation)
    first = METHODS[layer.schedule.method].steps(layer, storage, operands)
    tensors = {"source": source, "result": result, "residual": residual or result}

    def moved(step: Step, number: int) -> Step:
        places = {
            name: tensor.place(number, getattr(step.arguments, name).start)
            for name, tensor in tensors.items()
        }
        return replace(step, arguments=step.arguments._replace(**places))

    return [moved(step, number) for number in range(source.layout.slices) for step in first]


def kernel_name(layer: Layer) -> str:
    """What `explain()` calls the layer's kernel: its format, or a method that ignores that."""
    return (layer.schedule and METHODS[layer.schedule.method].shown_as) or layer.storage


def method_shown_as(kernel: str) -> Method | None:
    """The method that `explain()` calls so. The name of a format or another kernel gives none."""
    method = METHODS.get(kernel)
    return method if method and method.shown_as else None
