"""The `.coco` file.

    8 bytes   magic
    4 bytes   format version, little-endian
    32 bytes  SHA-256 of the rest
    the rest  safetensors: the arrays of each weight's format, and JSON in an array of bytes

It holds traces rather than a plan, so it suits any target, and all that it holds passes the
compiler's own checks again before any code runs.

Version 2 adds int8: weights as codes with a scale for each filter, and the layers' ranges.
Version 3 adds the inputs' ranges, gains for channels in both weights and ranges, and the layers
that stay in float32. It also adds two traces, which come last, for a model that generates text.
A network that needs none of these is written as version 1.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cocolab.compiler.flags import Flags
from cocolab.compiler.generation.tracing import MOST_POSITIONS, Traces
from cocolab.compiler.opencl.device import DeviceError
from cocolab.compiler.passes.quantise.ranges import (
    NO_RANGES,
    InputRange,
    Range,
    Ranges,
    Site,
    calls_by_site,
)
from cocolab.compiler.passes.quantise.weights import (
    Key,
    Rounded,
    RoundedWeights,
    weight_keys,
    weights_to_round,
    with_whole_weights,
)
from cocolab.compiler.passes.widening import HALVES, in_float32
from cocolab.compiler.stages import optimise
from cocolab.compiler.variants import Variants
from cocolab.errors import FileError, FormatError, InputError
from cocolab.graph import Graph, Node, TensorType
from cocolab.graph.folding import fold_constants
from cocolab.graph.operators import weight_of
from cocolab.graph.saving.as_json import decode_graph, decode_value, encode_graph, encode_value
from cocolab.kernels.jit.machine_code import AllocatorError
from cocolab.storage.arrays import require
from cocolab.storage.choice import FORMATS, smallest
from cocolab.support.files import write_whole
from cocolab.zoo import ModelCard

MAGIC = b"\x89COCO\r\n\n"
_NEWEST = 3
MOST_EXPANDED_BYTES = 2**33
_HEADER_BYTES = len(MAGIC) + 4 + hashlib.sha256().digest_size
_DESCRIPTION, _SHIFTS, _GAINS = "description", "shifts", "gains"
_FEWEST_CHANNELS_IN_2 = 5  # of a layer that version 2 ran in int8
_OF_THE_MACHINE = ("threads", "target", "eviction")


class Contents(NamedTuple):
    traces: list[Graph]
    example: tuple[TensorType, ...]
    flags: Flags
    card: ModelCard
    ranges: Ranges = NO_RANGES
    decoding: Traces | None = None


def write(path: Path, contents: Contents) -> None:
    is_int8 = contents.flags.precision == "int8"
    ranges = contents.ranges
    whole = with_whole_weights if is_int8 else partial(fold_constants, weights=False)
    decoding = contents.decoding
    originals = [*contents.traces, *(decoding.graphs if decoding else ())]
    traces = list(map(whole, originals))
    pool: list[Tensor | Rounded] = []  # the traces share their weights
    graphs, dtypes = [], dict[int, torch.dtype]()
    for trace, given in zip(traces, originals, strict=True):
        keys = _keys_of(given, contents.flags) if is_int8 else {}
        rounded = {name: ranges.weights[key] for name, key in keys.items() if key in ranges.weights}
        numbers = {n: _number_in(pool, rounded.get(n, t)) for n, t in trace.constants.items()}
        dtypes |= {numbers[name]: tensor.dtype for name, tensor in trace.constants.items()}
        graphs.append({**encode_graph(trace), "constants": numbers})
    exact = {
        graph["constants"][name]
        for trace, graph in zip(traces, graphs, strict=True)
        for name in _not_only_weights(trace)
    }
    arrays, stored = {}, []
    for number, tensor in enumerate(pool):
        if isinstance(tensor, Rounded):
            entry, parts = _as_codes(tensor, dtypes[number])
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
        entries, vectors = _encoded_ranges(ranges)
        description, arrays = description | entries, arrays | vectors
    if decoding:
        description["decoding"] = [len(decoding.graphs), *decoding[1:]]
    text = json.dumps(description, separators=(",", ":"))
    arrays[_DESCRIPTION] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    body = safetensors.torch.save(arrays)
    version = (_NEWEST if is_int8 or decoding else 1).to_bytes(4, "little")
    write_whole(path, MAGIC, version, hashlib.sha256(body).digest(), body)


def read(path: Path) -> Contents:
    version, body = _checked_body(path)
    with blaming(path):
        arrays = safetensors.torch.load(body)
        description = json.loads(arrays.pop(_DESCRIPTION).numpy().tobytes())
        stored = description["tensors"]
        if sum(4 * abs(math.prod(entry["shape"])) for entry in stored) > MOST_EXPANDED_BYTES:
            raise InputError(f"its weights would take over {MOST_EXPANDED_BYTES >> 30} GiB")
        held = [_expand(entry, f"{number}.", arrays) for number, entry in enumerate(stored)]
        pool = list(map(_values_of, held, stored))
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
            weights = _rounded_weights(traces, flags, pool, held)
            if version == 2:
                ranges = _upgraded_ranges(description, arrays, weights, traces, types, flags)
            else:
                ranges = _decoded_ranges(description, arrays, weights)
        if "decoding" not in description:
            return Contents(traces, types, flags, card, ranges)
        count, positions, vocabulary, settings = description["decoding"]
        require(count == 2 and 0 < positions <= MOST_POSITIONS, "its part for generating is odd")
        decoding = Traces(traces[-count:], int(positions), int(vocabulary), dict(settings))
        return Contents(traces[:-count], types, flags, card, ranges, decoding)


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
    number = int.from_bytes(version, "little")
    if not 1 <= number <= _NEWEST:
        raise FormatError(
            f"{path} has format version {number}, and this cocolab reads up to {_NEWEST}. "
            "Upgrade cocolab, or copy the file again if it may be corrupt."
        )
    return number, body


def _number_in(pool: list[Tensor | Rounded], tensor: Tensor | Rounded) -> int:
    def bits(values: Tensor) -> Tensor:
        return values.contiguous().flatten().view(torch.uint8)

    def is_same(other: Tensor | Rounded) -> bool:
        if isinstance(tensor, Rounded) or isinstance(other, Rounded):
            return other is tensor
        return TensorType.of(other) == TensorType.of(tensor) and bits(other).equal(bits(tensor))

    for number, other in enumerate(pool):
        if is_same(other):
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


def _as_codes(weight: Rounded, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
    entry, arrays = _in_smallest_format(weight.codes)
    if dtype != torch.float32:
        entry["dtype"] = encode_value(dtype)
    if weight.gains is not None:
        arrays[_GAINS] = weight.gains
    return entry, {**arrays, "scales": weight.scales}


def _in_smallest_format(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    storage, entry = smallest(tensor.contiguous().numpy()), {}
    if tensor.ndim == 2 and storage.kind != "dense":  # a MatMul has its filters in columns
        turned = smallest(tensor.T.contiguous().numpy())
        if turned.nbytes < storage.nbytes:
            storage, entry = turned, {"transposed": True}
    arrays = {name: torch.from_numpy(part) for name, part in storage.arrays.items()}
    return {"format": storage.kind, "shape": list(storage.shape), **entry}, arrays


def _expand(entry: dict[str, Any], prefix: str, arrays: dict[str, Tensor]) -> Tensor | Rounded:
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
    if scales is None:
        return weight
    return Rounded(weight.to(torch.int8), scales, arrays.get(prefix + _GAINS))


def _values_of(rounded: Tensor | Rounded, entry: dict[str, Any]) -> Tensor:
    if not isinstance(rounded, Rounded):
        return rounded
    codes, *factors = (each for each in rounded if each is not None)
    require(all(f.dtype == torch.float32 and f.ndim == codes.ndim for f in factors), "odd scales")
    dtype = decode_value(entry["dtype"]) if "dtype" in entry else torch.float32
    require(dtype in (torch.float32, *HALVES), "a weight with scales does not hold floats")
    weight = rounded.values().to(dtype)  # it multiplies in place, so a wrong shape is refused
    require(weight.isfinite().all(), "a scale is not finite")
    return weight


def _keys_of(trace: Graph, flags: Flags) -> dict[str, Key]:
    return weight_keys(in_float32(trace, flags))


def _rounded_weights(
    traces: list[Graph], flags: Flags, pool: list[Tensor], held: list[Tensor | Rounded]
) -> RoundedWeights:
    """Find the codes of each weight again. Halves hold their values only roughly."""
    codes = {id(tensor): each for tensor, each in zip(pool, held, strict=True)}
    weights = {}
    for trace in traces:
        constants = with_whole_weights(trace).constants
        for name, key in _keys_of(trace, flags).items():
            if isinstance(rounded := codes.get(id(constants.get(name))), Rounded):
                weights[key] = rounded
    return weights


def _encoded_ranges(ranges: Ranges) -> tuple[dict[str, Any], dict[str, Tensor]]:
    layers = ranges.layers
    entries = [
        (r.site, r.low, r.high, len(r.shifts), len(r.gains), r.is_too_coarse, r.serves_residuals)
        for r in layers
    ]
    return {"ranges": entries, "input_ranges": ranges.inputs}, {
        _SHIFTS: torch.tensor([x for r in layers for x in r.shifts], dtype=torch.float32),
        _GAINS: torch.tensor([x for r in layers for x in r.gains], dtype=torch.float32),
    }


def _upgraded_ranges(
    description: dict[str, Any],
    arrays: dict[str, Tensor],
    weights: RoundedWeights,
    traces: list[Graph],
    example: tuple[TensorType, ...],
    flags: Flags,
) -> Ranges:
    """Read version 2, which has a range for every layer, also for those that it ran in float32.

    Nothing ever tried those ranges, so their layers stay in float32.
    """
    entries = [[*entry, 0, False, False] for entry in description["ranges"]]
    ranges = Ranges(tuple(_layer_ranges(entries, arrays[_SHIFTS], torch.zeros(0))), (), weights)
    graph = optimise(Variants(traces, flags, None).bind(example), flags, ranges)

    def had_an_int8_kernel(node: Node) -> bool:
        x, weight = (graph.types[name].shape for name in node.inputs[:2])
        return node.op == "conv2d" and weight[1] >= _FEWEST_CHANNELS_IN_2 and math.prod(x[2:]) > 1

    tried = [s for s, nodes in calls_by_site(graph).items() if all(map(had_an_int8_kernel, nodes))]
    layers = (r._replace(is_too_coarse=not any(map(r.site.matches, tried))) for r in ranges.layers)
    return ranges._replace(layers=tuple(layers))


def _decoded_ranges(
    description: dict[str, Any], arrays: dict[str, Tensor], weights: RoundedWeights
) -> Ranges:
    layers = _layer_ranges(description["ranges"], arrays[_SHIFTS], arrays[_GAINS])
    inputs = ((str(name), _input_range(*entry)) for name, entry in description["input_ranges"])
    return Ranges(tuple(layers), tuple(inputs), weights)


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
        (layer, magnitude), low, high, _, _, is_too_coarse, serves_residuals = entry
        require(-largest <= low <= 0 <= high <= largest, "a layer's range does not include zero")
        site = Site(str(layer), float(magnitude))
        verdicts = bool(is_too_coarse), bool(serves_residuals)
        yield Range(site, low, high, own_shifts, own_gains, *verdicts)
