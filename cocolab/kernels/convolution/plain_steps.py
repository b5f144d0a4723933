"""Makes steps of the plain Numba kernels, so that a plan runs them like generated ones."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from cocolab.kernels import plain
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, share_out
from cocolab.kernels.layout import Stored
from cocolab.storage import Csr, Dense, Fkw, Storage

PLAIN_FORMATS = (Dense.kind, Csr.kind, Fkw.kind)  # as `_run_chunk` numbers them


def _pointer_to(element: Any) -> Any:
    """A function with which Numba code treats an integer as the address of an array."""
    pointer = types.CPointer(element)

    def cast(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _typing, address: (pointer(types.int64), cast))


floats_at, integers_at = _pointer_to(types.float32), _pointer_to(types.int64)


class PlainArguments(NamedTuple):
    kind: int
    source: Place
    result: Place
    sizes: Int64s
    window: Int64s
    bias: Floats
    weight: Floats
    offset: Int64s
    indices: Int64s
    reorder: Int64s
    stride: Int64s
    patterns: Int64s


@dataclass(frozen=True)
class Plain(Kernel):
    """The kernel that calls the plain loops. Numba compiles it, and nothing is generated."""

    Arguments = PlainArguments

    @staticmethod
    @cache
    def compiled() -> Any:
        words = types.CPointer(types.int64)
        signature = types.void(words, types.int64, types.int64, types.int64, types.int64)
        return numba.cfunc(signature, error_model="numpy")(_run_chunk)


def _run_chunk(arguments: Any, chunk: int, arena: int, constants: int, _scratch: int) -> None:
    """Turns addresses back into arrays, in the order of `PlainArguments`."""
    kind, source, result, sizes, window, bias, weight = carray(arguments, 7)
    offset, index, reorder, stride, patterns = carray(arguments, 12)[7:]
    size = carray(integers_at(constants + sizes), 12)
    filters, channels, height, width, entries, count, taps, chunk_filters = size[:8]
    x = carray(floats_at(arena + source), (channels, size[8], size[9]))
    out = carray(floats_at(arena + result), (filters, size[10], size[11]))
    window = carray(integers_at(constants + window), (2, 3))
    offset = carray(integers_at(constants + offset), filters + 1)
    index = carray(integers_at(constants + index), entries)
    reorder = carray(integers_at(constants + reorder), filters)
    values = floats_at(constants + weight)
    first = chunk * chunk_filters
    last = min(first + chunk_filters, filters)
    for f in reorder[first:last]:
        out[f] = floats_at(constants + bias)[f]
    if kind == 0:
        plain.dense(out, x, window, first, last, carray(values, (filters, channels, height, width)))
    elif kind == 1:
        plain.csr(
            out, x, window, first, last, carray(values, entries), offset, index, height, width
        )
    else:
        stride = carray(integers_at(constants + stride), (filters, count + 1))
        patterns = carray(integers_at(constants + patterns), (count, taps))
        weight = carray(values, (entries, taps))
        plain.fkw(out, x, window, first, last, weight, offset, index, reorder, stride, patterns)


def plain_steps(
    layer: Layer, storage: Storage, bias: np.ndarray, source: Stored, result: Stored, threads: int
) -> list[Step]:
    """The convolution and its bias, without an epilogue: one step for each sample."""
    filters, nothing = layer.weight[0], np.zeros((0, 0))
    arrays = {"reorder": np.arange(filters), **storage.arrays}
    names = ("offset", "index", "reorder", "stride", "patterns")
    offset, index, reorder, stride, patterns = (
        arrays.get(n, nothing).astype(np.int64) for n in names
    )
    work = layer.kept // filters * layer.tile[0] * layer.tile[1]
    chunks, chunk_filters = share_out(filters, work, threads)
    sizes = (
        *layer.weight,
        index.size,
        *patterns.shape,
        chunk_filters,
        *layer.input[2:],
        *layer.tile,
    )
    window = [(axis.stride, axis.dilation, axis.before) for axis in layer.windows]
    tables = np.array(sizes, np.int64), np.array(window, np.int64), bias, storage.weight
    indices, kind = (offset, index, reorder, stride, patterns), PLAIN_FORMATS.index(storage.kind)
    return [
        Step(
            Plain(),
            PlainArguments(kind, source.place(n), result.place(n), *tables, *indices),
            chunks,
        )
        for n in range(source.layout.slices)
    ]
