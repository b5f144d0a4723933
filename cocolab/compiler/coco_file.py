"""The `.coco` file.

    8 bytes   magic
    4 bytes   format version, little-endian
    32 bytes  SHA-256 of the rest
    the rest  safetensors: the arrays of each weight's format, and JSON in an array of bytes

It holds traces rather than a plan, so it suits any target, and all that it holds passes the
compiler's own checks again before any code runs.

Version 2 adds int8: weights as codes with a scale for each filter, and the layers' ranges.
Version 3 adds the inputs' ranges, gains for channels, and the layers and weights that stay in
float32. A float32 network needs none of these, and is written as version 1.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cocolab.compiler.flags import Flags
from cocolab.compiler.opencl.device import DeviceError
from cocolab.compiler.passes.quantise.ranges import (
    NO_RANGES,
    InputRange,
    Range,
    Ranges,
    Site,
)
from cocolab.compiler.passes.quantise.weights import Axes, weights_to_round, with_rounded_weights
from cocolab.errors import FileError, FormatError, InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.operators import weight_of
from cocolab.graph.saving.as_json import decode_graph, decode_value, encode_graph, encode_value
from cocolab.kernels.jit.machine_code import AllocatorError
from cocolab.storage.arrays import require
from cocolab.storage.choice import FORMATS, smallest
from cocolab.storage.integers import round_filters
from cocolab.support.files import write_whole
from cocolab.zoo import ModelCard

MAGIC = b"\x89COCO\r\n\n"
VERSIONS = {"float32": 1, "int8": 3}
MOST_EXPANDED_BYTES = 2**33
_HEADER_BYTES = len(MAGIC) + 4 + hashlib.sha256().digest_size
_DESCRIPTION, _SHIFTS, _GAINS = "description", "shifts", "gains"
_OF_THE_MACHINE = ("threads", "target", "eviction")


class Contents(NamedTuple):
    traces: list[Graph]
    example: tuple[TensorType, ...]
    flags: Flags
    card: ModelCard
    ranges: Ranges = NO_RANGES


def write(path: Path, contents: Contents) -> None:
    is_int8 = contents.flags.precision == "int8"
    ranges = contents.ranges
    traces = [
        with_rounded_weights(trace, ranges.exact)
        if is_int8
        else fold_constants(trace, weights=False)
        for trace in contents.traces
    ]
    pool: list[Tensor] = []  # the traces share their weights
    graphs = [
        {
            **encode_graph(trace),
            "constants": {name: _number_in(pool, t) for name, t in trace.constants.items()},
        }
        for trace in traces
    ]
    exact = {
        graph["constants"][name]
        for trace, graph in zip(traces, graphs, strict=True)
        for name in _not_only_weights(trace)
    }
    rounded = {
        graph["constants"][name]: inside
        for trace, graph in zip(traces, graphs, strict=True)
        for name, inside in (weights_to_round(trace, ranges.exact) if is_int8 else {}).items()
    }
    arrays, stored = {}, []
    for number, tensor in enumerate(pool):
        if number in rounded:
            entry, parts = _as_codes(tensor, rounded[number])
        else:
            entry, parts = _as_it_is(tensor) if number in exact else _compressed(tensor)
        stored.append(entry)
        for name, part in parts.items():
            arrays[f"{number}.{name}"] = part.clone(memory_format=torch.contiguous_format)
    # Halves are a device's matter, and the file keeps the weights as they were given.
    flags = contents.flags.by_name | {"precision": "int8" if is_int8 else "float32"}
    description = {
        "graphs": graphs,
        "tensors": stored,
        "example": encode_value([[list(given.shape), given.dtype] for given in contents.example]),
        "flags": {name: value for name, value in flags.items() if name not in _OF_THE_MACHINE},
        "card": encode_value(contents.card.record()),
    }
    if is_int8:
        entries, numbers = _encoded_ranges(ranges)
        description, arrays = description | entries, arrays | numbers
    text = json.dumps(description, separators=(",", ":"))
    arrays[_DESCRIPTION] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    body = safetensors.torch.save(arrays)
    version = VERSIONS[flags["precision"]].to_bytes(4, "little")
    write_whole(path, MAGIC, version, hashlib.sha256(body).digest(), body)


def read(path: Path) -> Contents:
    version, body = _checked_body(path)
    with blaming(path):
        arrays = safetensors.torch.load(body)
        description = json.loads(arrays.pop(_DESCRIPTION).numpy().tobytes())
        stored = description["tensors"]
        if sum(4 * abs(math.prod(entry["shape"])) for entry in stored) > MOST_EXPANDED_BYTES:
            raise InputError(f"its weights would take over {MOST_EXPANDED_BYTES >> 30} GiB")
        pool = [_expand(entry, f"{number}.", arrays) for number, entry in enumerate(stored)]
        traces = [
            decode_graph(graph, {name: pool[number] for name, number in graph["constants"].items()})
            for graph in description["graphs"]
        ]
        example = decode_value(description["example"])
        types = tuple(TensorType.of(torch.empty(s, dtype=d, device="meta")) for s, d in example)
        record = decode_value(description["card"])  # version 1 may spell out what is not known
        card = ModelCard.of({name: known for name, known in record.items() if known is not None})
        flags = Flags.of(description["flags"] | {"eviction": "llvm"})  # it may name no other file
        ranges = NO_RANGES
        if flags.precision == "int8":
            if version == 2:
                _upgrade_ranges(description, arrays)
            ranges = _decoded_ranges(description, arrays)
        return Contents(traces, types, flags, card, ranges)


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Blame the file for any failure inside. One with a right checksum can still hold nonsense."""
    try:
        yield
    except (AllocatorError, DeviceError):
        raise
    except Exception as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise FormatError(f"{path} does not hold a network that can run: {cause}") from error


def _checked_body(path: Path) -> tuple[int, bytes]:
    """Return the file's version, and all that follows its header."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if not header or not MAGIC.startswith(header[: len(MAGIC)]):
                raise FormatError(f"{path} is not a .coco file. Compiled.save writes them.")
            body = file.read()
    except FormatError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    version, checksum = header[len(MAGIC) :][:4], header[len(MAGIC) + 4 :]
    if checksum != hashlib.sha256(body).digest():
        raise FormatError(f"{path} is cut off or corrupt: its checksum is wrong. Copy it again.")
    number, newest = int.from_bytes(version, "little"), max(VERSIONS.values())
    if not 1 <= number <= newest:
        raise FormatError(
            f"{path} has format version {number}, and this cocolab reads up to {newest}. "
            "Upgrade cocolab, or copy the file again if it may be corrupt."
        )
    return number, body


def _number_in(pool: list[Tensor], tensor: Tensor) -> int:
    def bits(values: Tensor) -> Tensor:
        return values.contiguous().flatten().view(torch.uint8)

    for number, other in enumerate(pool):
        if TensorType.of(other) == TensorType.of(tensor) and torch.equal(bits(other), bits(tensor)):
            return number
    pool.append(tensor)
    return len(pool) - 1


def _not_only_weights(trace: Graph) -> set[str]:
    """Name the constants that no sparse format may hold, as it would lose the sign of -0.0."""
    others = set(trace.output_names)
    for node in trace.nodes:
        others.update(set(node.inputs) - {weight_of(trace, node)})
    return (others & trace.constants.keys()) - weights_to_round(trace).keys()


def _as_it_is(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return {"format": "raw", "shape": list(tensor.shape)}, {"weight": tensor}


def _compressed(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if tensor.dtype != torch.float32 or tensor.ndim < 2 or not tensor.numel():
        return _as_it_is(tensor)
    return _in_smallest_format(tensor)


def _as_codes(tensor: Tensor, inside: Axes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    codes, scales = map(torch.from_numpy, round_filters(tensor.numpy(), inside))
    entry, arrays = _in_smallest_format(codes)
    return entry, {**arrays, "scales": scales}


def _in_smallest_format(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    storage, entry = smallest(tensor.contiguous().numpy()), {}
    if tensor.ndim == 2 and storage.kind != "dense":  # a MatMul has its filters in columns
        turned = smallest(tensor.T.contiguous().numpy())
        if turned.nbytes < storage.nbytes:
            storage, entry = turned, {"transposed": True}
    arrays = {name: torch.from_numpy(part) for name, part in storage.arrays.items()}
    return {"format": storage.kind, "shape": list(storage.shape), **entry}, arrays


def _expand(entry: dict[str, Any], prefix: str, arrays: dict[str, Tensor]) -> Tensor:
    if entry["format"] == "raw":
        return arrays[f"{prefix}weight"]
    form = FORMATS[entry["format"]]
    parts = {part.name: arrays[prefix + part.name].numpy() for part in dataclasses.fields(form)[1:]}
    if (scales := arrays.get(f"{prefix}scales")) is not None:
        require(parts["weight"].dtype == np.int8, "a weight with scales is not int8")
        parts["weight"] = parts["weight"].astype(np.float32)
    storage = form(tuple(entry["shape"]), **parts)
    storage.check()
    weight = torch.from_numpy(storage.to_dense())
    weight = weight.T.contiguous() if entry.get("transposed") else weight
    if scales is not None:
        require(scales.dtype == torch.float32 and scales.ndim == weight.ndim, "a scale is odd")
        weight *= scales  # in place, so that scales of a wrong shape are refused
        require(weight.isfinite().all(), "a scale is not finite")
    return weight


def _encoded_ranges(ranges: Ranges) -> tuple[dict[str, Any], dict[str, Tensor]]:
    layers = ranges.layers
    entries = [
        (r.site, r.low, r.high, len(r.shifts), len(r.gains), r.is_too_coarse) for r in layers
    ]
    return {"ranges": entries, "input_ranges": ranges.inputs, "exact": ranges.exact}, {
        _SHIFTS: torch.tensor([x for r in layers for x in r.shifts], dtype=torch.float32),
        _GAINS: torch.tensor([x for r in layers for x in r.gains], dtype=torch.float32),
    }


def _upgrade_ranges(description: dict[str, Any], arrays: dict[str, Tensor]) -> None:
    """Fill in what version 2 lacks: it rounds every layer, with no gains or input ranges."""
    entries = [[*entry, 0, False] for entry in description["ranges"]]
    description.update(ranges=entries, input_ranges=[], exact=[])
    arrays[_GAINS] = torch.zeros(0)


def _decoded_ranges(description: dict[str, Any], arrays: dict[str, Tensor]) -> Ranges:
    layers = _layer_ranges(description["ranges"], arrays[_SHIFTS], arrays[_GAINS])
    inputs = ((str(name), _input_range(*entry)) for name, entry in description["input_ranges"])
    return Ranges(tuple(layers), tuple(inputs), tuple(map(float, description["exact"])))


def _input_range(axis: int, low: list[float], high: list[float]) -> InputRange:
    are_in_order = all(a <= b for a, b in zip(low, high, strict=True))
    require(axis in (1, -1) and len(low) > 0 and are_in_order, "an input's range is odd")
    return InputRange(axis, tuple(map(float, low)), tuple(map(float, high)))


def _layer_ranges(entries: list[Any], shifts: Tensor, gains: Tensor) -> Iterator[Range]:
    def parts(numbers: Tensor, column: int) -> list[tuple[float, ...]]:
        sizes = [entry[column] for entry in entries]
        return [tuple(part.tolist()) for part in numbers.split(sizes)] if entries else []

    largest = float(np.finfo(np.float32).max)
    require(shifts.ndim == 1 and shifts.isfinite().all(), "a bias correction is odd")
    require(gains.ndim == 1 and gains.log().isfinite().all(), "a channel's gain is odd")
    for entry, own_shifts, own_gains in zip(
        entries, parts(shifts, 3), parts(gains, 4), strict=True
    ):
        (layer, magnitude), low, high, _, _, is_too_coarse = entry
        require(-largest <= low <= 0 <= high <= largest, "a layer's range does not include zero")
        site = Site(str(layer), float(magnitude))
        yield Range(site, low, high, own_shifts, own_gains, bool(is_too_coarse))
