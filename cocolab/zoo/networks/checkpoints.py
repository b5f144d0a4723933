"""Read a checkpoint as people have them, and fit it to a network."""

import pickle
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cocolab.errors import FileError, FormatError, InputError
from cocolab.graph.winograd import MARK, convert_as_in
from cocolab.support.torch_private import COMPILED_MODULE

State = dict[str, Tensor]

# Where training scripts put the weights, beside the optimiser and the epoch.
# A running average comes last, and is taken only where it is all there is.
CONTAINERS = (
    *("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights"),
    *("params", "params_ema", "state_dict_ema", "model_ema", "ema"),
)
USUAL_OBJECTS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
)
# What DataParallel, torch.compile and Lightning add to the names.
WRAPPERS = {"module", COMPILED_MODULE, "model"}
# What lies among the weights and is none: Lightning's loss function, and thop's counters.
NO_WEIGHTS = {"criterion", "loss", "loss_fn", "total_ops", "total_params"}


def read(path: Path) -> State:
    """The tensors of a safetensors or torch file, by name."""
    try:
        with path.open("rb") as file:
            # A safetensors file is a length of eight bytes and then JSON, whatever its suffix.
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise FileError(f"Cannot read the weights in {path}: {error.strerror}.") from error
    try:
        content = safetensors.torch.load_file(path) if is_safetensors else _unpickle_tensors(path)
        found = _sets_of_weights(content)
    except pickle.UnpicklingError as error:
        raise FormatError(
            f"{path} is not a checkpoint of plain tensors, and other objects could run code when "
            "loaded. Save it with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # A damaged file can make the readers raise nearly anything.
        raise FormatError(
            f"{path} is cut off, damaged or not a checkpoint. Save the network's state_dict "
            "again, with torch.save or safetensors."
        ) from error
    if not found:
        raise FormatError(
            f"{path} has no named tensors, or only inside an object, which could run code when "
            "loaded. Save it with torch.save(model.state_dict(), path)."
        )
    if len(found) > 1:
        raise FormatError(
            f"{path} holds weights under {_some_of(found)}, and any could be this network's. "
            "Save the one that you mean by itself."
        )
    return next(iter(found.values()))


class _Unread:
    """Stands for an object beside the weights, such as a path or the settings of the run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _unpickle_tensors(path: Path) -> Any:
    """Reads the tensors. No other class is imported or made, and functions are refused."""
    names: Collection[str] = USUAL_OBJECTS  # a file from before torch 1.6 cannot be asked
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    classes = [name for name in names if name.rpartition(".")[2].lstrip("_")[:1].isupper()]
    values = [name for name in names if name.startswith(("numpy.", "datetime."))]
    with torch.serialization.safe_globals([(_Unread, name) for name in {*classes, *values}]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _sets_of_weights(content: Any) -> dict[str, State]:
    """What could be the network's weights, by where it lies. A usual key settles it."""
    if not isinstance(content, Mapping) or "param_groups" in content:  # an optimiser's state
        return {}
    inside = {str(key): sets for key, value in content.items() if (sets := _sets_of_weights(value))}
    own = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    if usual := next((key for key in CONTAINERS if key in inside), None):
        inside = {usual: inside[usual]}
    elif own and (not inside or any(tensor.ndim > 1 for tensor in own.values())):
        return {"": own}
    found = {
        f"{key}/{place}".rstrip("/"): state
        for key, sets in inside.items()
        for place, state in sets.items()
    }
    # Scores and the state of a random generator are tensors too, but no matrices.
    layers = {key: state for key, state in found.items() if any(x.ndim > 1 for x in state.values())}
    return layers or found


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def apply_masks(state: State, *, keep: Collection[str] = ()) -> State:
    """Join the `weight_orig` and `weight_mask` of torch.nn.utils.prune into one `weight`."""
    joined = dict(state)
    for name in state:
        stem = name.removesuffix("_orig")
        mask = f"{stem}_mask"
        if stem == name or mask not in state or plain_name(name) in keep:
            continue
        if state[mask].shape != state[name].shape:
            raise FormatError(f"The checkpoint's {mask} and {name} differ in shape. Save it again.")
        joined[stem] = joined.pop(name) * joined.pop(mask)
    return joined


def load_into(model: nn.Module, state: State, path: Path) -> None:
    """Copy every weight of the network from `state`, which was read from `path`.

    Convolutions that were saved as Winograd layers become such layers.
    """
    _convert_layers(model, state, path)
    wanted = model.state_dict(keep_vars=True)
    state = apply_masks(state, keep={plain_name(name) for name in wanted})
    sources = _match(wanted, state)
    # Only training reads BatchNorm's counter, and old checkpoints lack it.
    missing = [n for n in wanted if n not in sources and not n.endswith("num_batches_tracked")]
    if missing:
        raise FormatError(
            f"{path} lacks {_some_of(missing)}. It holds {_some_of(state)}. "
            "Give the checkpoint that was saved from this network."
        )
    for name, source in sources.items():
        if not nn.parameter.is_lazy(wanted[name]) and state[source].shape != wanted[name].shape:
            raise FormatError(
                f"{name} has shape {tuple(state[source].shape)} in {path}, but "
                f"{tuple(wanted[name].shape)} in the network. Build the network as it was trained."
            )
    if unused := _left_over(model, state, set(sources.values())):
        raise FormatError(
            f"{path} holds {_some_of(unused)}, which this network lacks, so it was saved from "
            "another. Build the network that was trained, or save the checkpoint without those."
        )
    chosen = {name: state[source].to_dense() for name, source in sources.items()}
    model.load_state_dict(wanted | chosen)


def _convert_layers(model: nn.Module, state: State, path: Path) -> None:
    layers = model.named_modules(remove_duplicate=False)
    marks = _match({f"{name}.{MARK}".removeprefix("."): part for name, part in layers}, state)
    try:
        convert_as_in(model, {name: state[source] for name, source in marks.items()})
    except InputError as error:
        raise FormatError(f"{path} is damaged: {error}") from error
    # Its 4x4 or 6x6 places would fit a convolution with a window of that size.
    if unfit := sorted(marks.keys() - model.state_dict().keys()):
        raise FormatError(
            f"{path} holds {unfit[0].rpartition('.')[0] or 'the network'} as a Winograd layer, but "
            "here it is no plain 3x3 convolution. Build the network as it was before pruning."
        )


def _left_over(model: nn.Module, state: State, used: set[str]) -> list[str]:
    """The weights that found no place. Whole numbers and a network's own tables are not learned."""
    tables = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    return [
        name
        for name in sorted(set(state) - used)
        if state[name].is_floating_point()
        and plain_name(name) not in tables
        and NO_WEIGHTS.isdisjoint(name.split("."))
    ]


def _match(wanted: Mapping[str, object], state: State) -> dict[str, str]:
    """For each of the network's names that the checkpoint has, the checkpoint's spelling."""
    spellings = defaultdict(list)
    for name in state:
        spellings[plain_name(name)].append(name)
    sources = {}
    for name in wanted:
        candidates = [name] if name in state else spellings[plain_name(name)]
        if len(candidates) == 1:
            sources[name] = candidates[0]
    # safetensors keeps a tied weight under only one of its names.
    tied = {id(wanted[name]): source for name, source in sources.items()}
    return {name: tied[id(value)] for name, value in wanted.items() if id(value) in tied} | sources


def _some_of(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def renamed(state: State, layers: Mapping[str, str]) -> State:
    """The same tensors, with some of their layers under other names."""
    parts = {name: name.rpartition(".") for name in state}
    return {
        layers.get(layer, layer) + dot + parameter: state[name]
        for name, (layer, dot, parameter) in parts.items()
    }
