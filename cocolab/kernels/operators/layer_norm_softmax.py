"""The generator of LayerNorm, RMSNorm and softmax, over the channels of a picture.

Each lane has a token of its own, so no sum ever crosses lanes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Vectors
from cocolab.kernels.kernel import LINE_FLOATS, Floats, Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vector_math import decayed, log
from cocolab.kernels.vectors import Lanes

_BATCHED_TERMS = 64  # summed apart first, or a long sum would lose its last terms' digits


class NormalisingArguments(NamedTuple):
    source: Place
    result: Place
    scale: Floats
    shift: Floats
    numbers: Floats  # epsilon, and 1 / channels
    channels: int
    stride: int
    lines: int
    chunk_lines: int


@dataclass(frozen=True)
class Normalising(Kernel):
    """Takes a cache line of tokens at a time, which a channel in tiles has a whole number of."""

    Arguments = NormalisingArguments

    kind: str
    is_long: bool = False  # see `summed`

    def emit(self, b: Builder, args: Any) -> None:
        first = b.chunk * args.chunk_lines
        with b.range(first, (first + args.chunk_lines).at_most(args.lines)) as line:

            def x(channel: Int) -> Lanes:
                at = line * LINE_FLOATS + channel * args.stride
                return Lanes(b, b.load(args.source + at, LINE_FLOATS))

            y = (self._softmax if "softmax" in self.kind else self._standardised)(b, args, x)
            with b.range(0, args.channels) as channel:
                at = line * LINE_FLOATS + channel * args.stride
                b.store(args.result + at, y(channel).value)

    def _standardised(self, b: Builder, args: Any, x: "Column") -> "Column":
        def spread(scalar: Any) -> Lanes:
            return Lanes(b, b.splat(scalar, LINE_FLOATS))

        epsilon, share = spread(args.numbers[0]), spread(args.numbers[1])
        mean = self._total(b, args, x) * share if self.kind == "layer_norm" else 0.0
        variance = self._total(b, args, lambda c: (x(c) - mean).squared()) * share
        factor = 1.0 / (variance + epsilon).through("sqrt")
        return lambda c: ((x(c) - mean) * factor).multiply_add(
            spread(args.scale[c]), spread(args.shift[c])
        )

    def _softmax(self, b: Builder, args: Any, x: "Column") -> "Column":
        peak = peak_of(b, x, args.channels, LINE_FLOATS)
        total = self._total(b, args, lambda c: decayed(x(c) - peak))
        if self.kind == "log_softmax":
            logarithm = log(total)
            return lambda c: x(c) - peak - logarithm
        factor = 1.0 / total
        return lambda c: decayed(x(c) - peak) * factor

    def _total(self, b: Builder, args: Any, x: "Column") -> Lanes:
        return total_of(b, x, args.channels, LINE_FLOATS, is_long=self.is_long)


Column = Callable[[Int], Lanes]


def peak_of(b: Builder, x: Column, count: Int, lanes: int) -> Lanes:
    """The largest. NaN is passed over, as it spoils the sum that follows anyway."""

    def higher(n: Int, best: Vectors) -> Vectors:
        return [b.at_least(best[0], x(n).value)]

    return Lanes(b, b.loop(0, count, [b.splat(-math.inf, lanes)], higher)[0])


def total_of(b: Builder, x: Column, count: Int, lanes: int, *, is_long: bool) -> Lanes:
    zero = b.splat(0.0, lanes)

    def add_term(n: Int, total: Vectors) -> Vectors:
        return [b.add(total[0], x(n).value)]

    def add_batch(batch: Int, total: Vectors) -> Vectors:
        start = batch * _BATCHED_TERMS
        (part,) = b.loop(start, (start + _BATCHED_TERMS).at_most(count), [zero], add_term)
        return [b.add(total[0], part)]

    batches = (count + (_BATCHED_TERMS - 1)) // _BATCHED_TERMS
    return Lanes(b, summed(b, 0, batches, [zero], add_batch, is_long=is_long)[0])


def normalising_steps(
    kind: str,
    affine: list[np.ndarray],
    epsilon: float,
    source: Stored,
    result: Stored,
    threads: int,
) -> list[Step]:
    """Both have the same tiles. `affine` is a scale and a shift, or is empty."""
    layout = source.layout
    channels = layout.shape[1]
    lines = ceil_div(layout.tile[0] * layout.row_stride, LINE_FLOATS)
    chunks, chunk_lines = share_out(lines, 16 * channels, threads)
    scale, shift = affine or [np.zeros(0, np.float32)] * 2
    arguments = NormalisingArguments(
        source=source.place(),
        result=result.place(),
        scale=scale,
        shift=shift,
        numbers=np.array([epsilon, 1 / channels], np.float32),
        channels=channels,
        stride=layout.channel_stride,
        lines=lines,
        chunk_lines=chunk_lines,
    )
    slices = (
        arguments._replace(source=source.place(n), result=result.place(n))
        for n in range(layout.slices)
    )
    kernel = Normalising(kind, channels > _BATCHED_TERMS * LONGEST_PLAIN_SUM)
    return [Step(kernel, each, chunks) for each in slices]
