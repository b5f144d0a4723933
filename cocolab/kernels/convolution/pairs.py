"""Two 1x1 layers as one step, so that a wide tensor between them never leaves the first cache.

Pruning spares such layers most of their arithmetic and none of that tensor, so on a large picture
they would spend their time waiting for memory.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.convolution.direct_steps import kernel_for
from cocolab.kernels.convolution.layer import Layer, Schedule
from cocolab.kernels.convolution.packing import pack
from cocolab.kernels.epilogue import clamp_arguments
from cocolab.kernels.kernel import (
    MOST_SUMS,
    Floats,
    Int32s,
    Kernel,
    Place,
    Step,
    UInt16s,
    ceil_div,
    share_out,
)
from cocolab.kernels.layout import Stored
from cocolab.kernels.targets import Target
from cocolab.storage import Blocks, Storage

_AHEAD = 3  # tiles
_LAYER_FIELDS = {
    **dict.fromkeys(("weights", "bias", "clamp"), Floats),
    **dict.fromkeys(("bounds", "first_filters"), Int32s),
    **dict.fromkeys(("clamped_sides", "filters", "groups"), int),
    "cells": UInt16s,
}
_FIELDS = {
    **dict.fromkeys(("source", "result"), Place),
    **dict.fromkeys(("source_stride", "result_stride", "vectors", "tiles", "chunk_tiles"), int),
    "channels": int,
    **{f"{name}_{n}": kind for n in (0, 1) for name, kind in _LAYER_FIELDS.items()},
}
PairArguments: Any = NamedTuple("PairArguments", list(_FIELDS.items()))  # type: ignore[misc]


class Member(NamedTuple):
    layer: Layer
    storage: Storage
    bias: np.ndarray


@dataclass(frozen=True)
class Pair(Kernel):
    Arguments = PairArguments

    first: Convolution
    second: Convolution

    def emit(self, b: Builder, args: Any) -> None:
        cols, start = len(self.first.outputs), b.chunk * args.chunk_tiles
        between = b.scratch, cols * b.lanes
        with b.range(start, (start + args.chunk_tiles).at_most(args.tiles)) as tile:
            # The last tile moves back, and repeats a few outputs.
            left = (tile * cols).at_most(args.vectors - cols) * b.lanes
            source = args.source + left, args.source_stride
            result = args.result + left, args.result_stride
            # There are more channels than streams that the processor follows by itself.
            for (start_of, stride), count in ((source, args.channels), (result, args.filters_1)):
                with b.range(0, count) as channel:
                    ahead = start_of + (channel * stride + _AHEAD * cols * b.lanes)
                    b.prefetch(ahead, cols * b.lanes)
            self.first.emit_pointwise(b, _view(args, 0, source, between))
            self.second.emit_pointwise(b, _view(args, 1, between, result))


def _view(args: Any, number: int, source: tuple[Any, Any], result: tuple[Any, Any]) -> Any:
    """One layer's arguments, under the names that a convolution knows."""
    own = SimpleNamespace(**{name: getattr(args, f"{name}_{number}") for name in _LAYER_FIELDS})
    (own.source, own.source_stride), (own.result, own.result_stride) = source, result
    own.result_pitch, own.residual = 0, None
    return own


def in_a_pair(layer: Layer, target: Target) -> Layer:
    """Schedule either layer. Both take the same run of vectors, the longest that suits a block."""
    sums = min(target.registers - Blocks.height, MOST_SUMS)
    cols = min(sums // Blocks.height, layer.walked[1])
    filters = Blocks.height if layer.is_dense else layer.entry_filters
    return replace(layer, schedule=Schedule(1, cols, filters, layer.weight[1], 1, packed=False))


def pair_steps(
    members: tuple[Member, Member], source: Stored, result: Stored, threads: int
) -> list[Step]:
    """A step for each slice of the batch. The layers are those of `in_a_pair`."""
    kernels, fields = [], dict[str, Any]()
    for number, (layer, storage, bias) in enumerate(members):
        assert layer.schedule is not None
        kernels.append(replace(kernel_for(layer, layer.schedule), uneven=False))
        packed = pack(storage, kernels[-1], layer.weight[1])
        own = vars(packed) | clamp_arguments(layer.clamp)
        own["bias"] = np.pad(bias, (0, -len(bias) % layer.schedule.filters))
        own["filters"], own["groups"] = len(bias), len(packed.entries)
        fields |= {f"{name}_{number}": own[name] for name in _LAYER_FIELDS}
    vectors, cols = members[0].layer.walked[1], len(kernels[0].outputs)
    tiles = ceil_div(vectors, cols)
    work = cols * sum(member.layer.kept for member in members)
    chunks, chunk_tiles = share_out(tiles, work, threads)
    fields |= {"vectors": vectors, "tiles": tiles, "chunk_tiles": chunk_tiles}
    fields["channels"] = source.layout.shape[1]
    fields["source_stride"] = source.layout.channel_stride
    fields["result_stride"] = result.layout.channel_stride
    scratch = len(members[0].bias) * cols * source.layout.grid.lanes
    slices = range(source.layout.slices)
    each = (fields | {"source": source.place(n), "result": result.place(n)} for n in slices)
    return [Step(Pair(*kernels), PairArguments(**given), chunks, scratch) for given in each]
