"""The options that the commands share, and how their text becomes values.

`cocolab mlgo` needs some of them and runs without torch, so what needs torch is imported late.
"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cocolab.errors import InputError
from cocolab.support.files import read_start
from cocolab.support.files import require_writable as require_writable

if TYPE_CHECKING:
    from cocolab.pruning import Recipe

MOST_FILE_BYTES = 2**20
PATH_SETTINGS = ("eviction",)  # these may name a file, so they keep their letter case


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **more)


Model = Annotated[
    str, Argument(help="A zoo name, a hub id or folder, an .onnx file, or file.py:factory.")
]
Weights = Annotated[Path | None, Option(help="A safetensors or torch checkpoint.")]
Data = Annotated[str, Option(help="What to score on: a name, a folder, a tar, an .npz or a .txt.")]
Calibration = Annotated[
    str | None,
    Option(help="What to calibrate on. By default the data's train split, or a held-out part."),
]
Scored = Annotated[int | None, Option(min=1, help="The most samples to score on, evenly spaced.")]
Classes = Annotated[
    str | None,
    Option(help="Names between commas, in the order of the outputs; or 'sorted' or 'numbers'."),
]

RecipeFile = Annotated[Path | None, _option("Pruning", "A recipe in JSON; options below win.")]
Patterns = Annotated[str | None, _option("Pruning", "How many patterns (8), 'pconv' or 'none'.")]
Entries = Annotated[int | None, _option("Pruning", "Weights that a pattern keeps (4).")]
Connectivity = Annotated[float | None, _option("Pruning", "Keep one 3x3 kernel in this many.")]
Pointwise = Annotated[
    float | None, _option("Pruning", "Keep one 1x1, linear or recurrent weight in this many.")
]
Block = Annotated[int | None, _option("Pruning", "Filters that share a mask in those layers (4).")]
Method = Annotated[str, _option("Pruning", "'calibrate', 'magnitude', 'admm' or 'data-free'.")]
Epochs = Annotated[float | None, _option("Pruning", "How long 'admm' trains; may be a fraction.")]
Allocation = Annotated[
    str | None, _option("Pruning", "'uniform', or 'global' to spread the rates by sensitivity.")
]
Samples = Annotated[int | None, _option("Pruning", "How many samples to calibrate on.")]

Threads = Annotated[int | None, _option("Compiler", "By default, all usable cores.")]
Target = Annotated[
    str | None, _option("Compiler", "'host' (by default), a set such as 'avx2', or 'opencl'.")
]
Eviction = Annotated[
    str | None,
    _option(
        "Compiler", "Who allocates registers: 'llvm' (by default), 'learned' or a policy file."
    ),
]
FlagList = Annotated[
    list[str] | None,
    _option(
        "Compiler", "NAME=VALUE, such as reorder=false or precision=int8. Repeatable.", "--flag"
    ),
]

Scheduler = Annotated[str | None, _option("Cluster", "The address of a Dask scheduler.")]
Workers = Annotated[int | None, _option("Cluster", "Start so many Dask workers here.", min=1)]

_PICTURES = "Preprocessing (by default, the network's own)"
Preprocessing = Annotated[
    str | None,
    _option(_PICTURES, "'imagenet', 'cifar10' or 'fashion-mnist'; the options below change it."),
]
Size = Annotated[
    str | None,
    _option(_PICTURES, "The centre crop: SIDE or HEIGHT,WIDTH. For text, the tokens in a window."),
]
Resize = Annotated[str | None, _option(_PICTURES, "The shorter side before the crop.")]
Mean = Annotated[str | None, _option(_PICTURES, "One number, or one for each channel.")]
Deviation = Annotated[str | None, _option(_PICTURES, "One number, or one for each channel.")]
Scale = Annotated[float | None, _option(_PICTURES, "The value of white, such as 1 or 255.")]
Channels = Annotated[str | None, _option(_PICTURES, "'rgb', 'bgr' or 'grey'.")]


def recipe_from(
    path: Path | None, usual: "Recipe", patterns: str | None, **fields: Any
) -> "Recipe":
    """The file's recipe, or else the usual one, with the options that were given."""
    given = {name: value for name, value in fields.items() if value is not None}
    if patterns is not None:
        given["patterns"] = value_of(patterns)
    base = usual if path is None else usual.from_json(read_small_file(path, "recipe"))
    return dataclasses.replace(base, **given)


def flags_from(
    pairs: list[str] | None, threads: int | None, eviction: str | None, target: str | None = None
) -> dict[str, Any]:
    from cocolab.compiler.flags import Flags
    from cocolab.compiler.opencl.device import chosen_device

    flags = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--flag takes NAME=VALUE, such as reorder=false, not {pair!r}.")
        name = name.strip().replace("-", "_")
        flags[name] = setting_of(name, text)
    if threads is not None:
        flags["threads"] = threads
    if eviction is not None:
        flags["eviction"] = eviction
    if target is not None:
        flags["target"] = value_of(target)
    if Flags.of(flags).is_opencl:  # refuses a wrong one now, before any long work
        chosen_device()  # and so does this, if there is none
    return flags


def setting_of(name: str, text: str) -> Any:
    return text.strip() if name in PATH_SETTINGS else value_of(text)


def value_of(text: str) -> Any:
    """A number, a truth value or None where the text spells one; otherwise the word."""
    word = text.strip().lower()
    try:
        return None if word == "none" else json.loads(word)
    except (ValueError, RecursionError):
        return word


def numbers(option: str, text: str | None, kind: type) -> Any:
    """One number, or a tuple of those between commas."""
    if text is None:
        return None
    try:
        values = tuple(map(kind, text.lower().replace("x", ",").replace(",", " ").split()))
    except ValueError:
        values = ()
    if not values:
        raise InputError(f"--{option} takes numbers between commas, not {text!r}.")
    return values[0] if len(values) == 1 else values


def read_small_file(path: Path, kind: str) -> bytes:
    text = read_start(path, MOST_FILE_BYTES + 1, kind)
    if len(text) > MOST_FILE_BYTES:
        raise InputError(f"{path} is over {MOST_FILE_BYTES >> 20} MiB, so it is no {kind}.")
    return text
