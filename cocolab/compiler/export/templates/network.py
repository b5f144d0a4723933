"""A compiled network as a function on numpy's arrays. Build its library first, with `make`.

import $name

run = $name.load()
print(run)  # its inputs and outputs
answer = run(array)
"""

from __future__ import annotations

import ctypes
import operator
import os
import shlex
import weakref
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

NAME = "$name"
FOLDER = Path(__file__).resolve().parent
LIBRARY = f"lib{NAME}.so"

# The values of the header's statuses that are treated apart.
_BAD_ARGUMENT, _OTHER_WEIGHTS = 1, 7
_OUT_OF_RANGE = 9, 10, 12  # an index, an input and an integer


class Error(Exception):
    """The network cannot be loaded or run."""


class InputError(Error, ValueError):
    """An argument that the network cannot take."""


class Tensor(NamedTuple):
    """One of the network's inputs or outputs."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class Outputs(tuple):
    """Several results in order, which may also be picked by name, as in `outputs["boxes"]`."""

    names: list[str]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"The outputs are {self.names}, not {key!r}.")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


def load(
    *, threads: int = 0, weights: str | Path | None = None, library: str | Path | None = None
) -> Network:
    """Load the network, as a function from arrays to arrays.

    Args:
        threads: By default as many as it was exported for, or the number of cores if that is less.
        weights: By default the file beside this one.
        library: By default the one that was built last, beside this file or in `build`.
    """
    built = _Library(_newest_library() if library is None else Path(library))
    return Network(built, Path(weights or FOLDER / f"{NAME}.weights").absolute(), threads)


class Network:
    """Call it with an array for each of its `inputs`, by position or by name.

    It gives a new array, or `Outputs` if there are several. Calls from several threads take turns.
    """

    def __init__(self, library: _Library, weights: Path, threads: int) -> None:
        self.inputs, self.outputs = library.tensors("input"), library.tensors("output")
        self._library, self._recipe = library, (weights, operator.index(threads))
        self._model: _Model | None = _Model(library, *self._recipe)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._model  # held until the call ends, whoever closes the network meanwhile
        if model is None:
            raise Error("The network has been closed. Load it again.")
        if model.process != os.getpid():  # a forked child has none of its threads
            model = self._model = _Model(self._library, *self._recipe)
        given = self._by_name(args, kwargs)
        inputs = [_checked(given[tensor.name], tensor) for tensor in self.inputs]
        outputs = Outputs(np.empty(tensor.shape, tensor.dtype) for tensor in self.outputs)
        outputs.names = [tensor.name for tensor in self.outputs]
        self._library.check(self._library.run(model, _pointers(inputs), _pointers(outputs), None))
        return outputs[0] if len(outputs) == 1 else outputs

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = [tensor.name for tensor in self.inputs]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise InputError(
                f"The network takes {', '.join(map(str, self.inputs))}. "
                f"It was given {len(args)} by position, and {list(kwargs) or 'none'} by name."
            )
        return {**{names[n]: value for n, value in enumerate(args)}, **kwargs}

    def close(self) -> None:
        """End its threads and free its memory now, and not when it is collected."""
        self._model = None

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"<{NAME}({inputs}) -> {outputs}>"


def _checked(value: Any, tensor: Tensor) -> np.ndarray:
    """The value as C reads it: aligned, in order, and with no gaps."""
    array = np.asarray(value)
    if array.shape != tensor.shape:
        raise InputError(
            f"{tensor.name!r} must have the shape {list(tensor.shape)}, not {list(array.shape)}. "
            "An export takes only the shape that it was made for."
        )
    if array.dtype.newbyteorder("=") != tensor.dtype:
        raise InputError(f"{tensor.name!r} must be {tensor.dtype}, not {array.dtype}.")
    return np.require(array, tensor.dtype, ["C", "A"])


def _pointers(arrays: Any) -> Any:
    return (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class _Model:
    """A model in C, which ends with this object."""

    def __init__(self, library: _Library, weights: Path, threads: int) -> None:
        self._as_parameter_, self.process = c_void_p(), os.getpid()
        threads = threads if c_int(threads).value == threads else -1  # ctypes would wrap it round
        status = library.create(self._as_parameter_, os.fsencode(weights), threads)
        library.check(status, f"Cannot load {weights}. ")
        ending = weakref.finalize(self, _destroy, library, self._as_parameter_, self.process)
        ending.atexit = False  # a daemon thread may still be running it


def _destroy(library: _Library, model: c_void_p, process: int) -> None:
    if process == os.getpid():  # a forked child would wait for threads that it does not have
        library.destroy(model)


class _CTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("bytes", c_size_t),
    )


class _Library:
    """The functions and tables that the header declares."""

    def __init__(self, path: Path) -> None:
        try:
            self._code = ctypes.CDLL(_spelled_by_inode(path))
            self.create = self._function("create", c_int, POINTER(c_void_p), c_char_p, c_int)
            self.run = self._function("run_arrays", c_int, *[c_void_p] * 4)
            self.destroy = self._function("destroy", None, c_void_p)
            self._message = self._function("message", c_char_p, c_int)
        except (OSError, AttributeError) as error:
            raise Error(
                f"{path} is not this network's library for this machine. {_how_to_build()}"
            ) from error

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = self._code[f"{NAME}_{name}"]
        function.restype, function.argtypes = result, arguments
        return function

    def tensors(self, kind: str) -> list[Tensor]:
        count = c_int.in_dll(self._code, f"{NAME}_{kind}_count").value
        table = (_CTensor * count).in_dll(self._code, f"{NAME}_{kind}s")
        return [Tensor(t.name.decode(), t.type.decode(), tuple(t.shape[: t.rank])) for t in table]

    def check(self, status: int, context: str = "") -> None:
        if not status:
            return
        advice = f" {_how_to_build()}" if status == _OTHER_WEIGHTS else ""
        is_input = status in (_BAD_ARGUMENT, *_OUT_OF_RANGE)
        raise (InputError if is_input else Error)(context + self._message(status).decode() + advice)


def _newest_library() -> Path:
    built = [path for path in (FOLDER / LIBRARY, FOLDER / "build" / LIBRARY) if path.exists()]
    if not built:
        raise Error(f"{LIBRARY} has not been built. {_how_to_build()}")
    return max(built, key=os.path.getmtime)


def _how_to_build() -> str:
    return f"Build it with: make -B -C {shlex.quote(str(FOLDER))} -f cocolab.mk {LIBRARY}"


def _spelled_by_inode(path: Path) -> str:
    """The path, with the file's number spelled into it as idle "/" and "/.".

    The system never loads a path twice, so a notebook would otherwise miss a library built anew.
    """
    steps = "".join("/." if bit == "1" else "/" for bit in f"{path.stat().st_ino:b}")
    return f"{steps}{path.absolute()}"
