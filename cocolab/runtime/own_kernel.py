"""A user's function as the kernel of a pattern convolution: `compile(..., kernel=function)`.

The walker calls it as it calls any step. The call goes through Python, because machine code has
nowhere to put an exception, and the function sees only copies and read-only arrays.
"""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import is_jitted

from cocolab.errors import InputError
from cocolab.kernels.convolution.layer import Layer
from cocolab.kernels.jit.object_files import Routine
from cocolab.kernels.kernel import Kernel, Place, Step
from cocolab.kernels.layout import Stored
from cocolab.storage import Fkw

UserKernel = Callable[..., Any]

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_TOLERANCE = 1e-4  # of the largest output


class FkwArrays(NamedTuple):
    """The arrays of an `Fkw`. Indices are int64, so that one compilation serves every layer."""

    offset: np.ndarray
    reorder: np.ndarray
    index: np.ndarray  # type: ignore[assignment]  # it hides the tuple's method
    stride: np.ndarray
    patterns: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, fkw: Fkw) -> "FkwArrays":
        indices = [getattr(fkw, name).astype(np.int64) for name in cls._fields[:-1]]
        arrays = [*indices, fkw.weight.copy()]
        for array in arrays:
            array.flags.writeable = False
        return cls(*arrays)


class OwnArguments(NamedTuple):
    source: Place
    result: Place


@dataclass(frozen=True)
class Own(Kernel):
    """The user's kernel for one layer, on the whole batch."""

    Arguments = OwnArguments

    function: UserKernel
    layer: Layer
    fkw: FkwArrays = field(repr=False)
    bias: np.ndarray = field(repr=False)
    # How the step ended, for each call that is under way. A call is known by its arena.
    endings: dict[int, BaseException | None] = field(default_factory=dict, repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @cached_property
    def routine(self) -> Routine:
        callback = _SIGNATURE(self._step)
        return Routine(ctypes.cast(callback, ctypes.c_void_p).value or 0, callback)

    def ending(self, arena: int) -> BaseException | None:
        """Report how the user's function ended.

        ctypes swallows an interrupt that comes as the step begins, and then none is noted.
        """
        return self.endings.pop(arena, KeyboardInterrupt())

    def convolve(self, picture: np.ndarray) -> np.ndarray:
        padding = [(0, 0), *((axis.before, axis.after) for axis in self.layer.windows)]
        out = np.empty((len(self.bias), *self.layer.tile), np.float32)
        out[:] = self.bias[:, None, None]
        try:
            self.function(out, np.pad(picture, padding), self.fkw)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"The kernel failed in {self.layer.name!r}. {cause}") from error
        return out

    def _step(self, arguments: int, _chunk: int, arena: int, *_: int) -> None:
        try:
            source, result = (ctypes.c_int64 * 2).from_address(arguments)
            x = _floats_at(arena + source, self.layer.input)
            out = _floats_at(arena + result, (len(x), len(self.bias), *self.layer.tile))
            for sample, picture in enumerate(x):
                out[sample] = self.convolve(picture)
            self.endings[arena] = None
        except BaseException as error:
            self.endings[arena] = error


def own_step(
    function: UserKernel, layer: Layer, fkw: Fkw, bias: np.ndarray, source: Stored, result: Stored
) -> Step:
    """The convolution and its bias, without an epilogue. Both tensors are in NCHW."""
    kernel = Own(_guarded(function), layer, FkwArrays.of(fkw), bias)
    _compare_with_torch(kernel, fkw)
    return Step(kernel, OwnArguments(source.place(), result.place()), chunks=1)


def _compare_with_torch(kernel: Own, fkw: Fkw) -> None:
    """Check the function's answer, since most wrong indices are in bounds."""
    fkw = replace(fkw, weight=np.nan_to_num(fkw.weight, nan=0, posinf=0, neginf=0))
    layer, rng = kernel.layer, np.random.default_rng(0)
    x, weight = rng.standard_normal(layer.input[1:], np.float32), torch.from_numpy(fkw.to_dense())
    down, across = layer.windows
    sides = across.before, across.after, down.before, down.after
    padded = torch.nn.functional.pad(torch.from_numpy(x).double(), sides)
    sums = torch.conv2d(padded, weight.double()).numpy()
    bias = rng.standard_normal(len(sums), np.float32) * np.float32(sums.std() or 1)
    wanted = sums + bias[:, None, None]
    found = replace(kernel, fkw=FkwArrays.of(fkw), bias=bias).convolve(x)
    is_right = np.abs(found - wanted) <= _TOLERANCE * np.abs(wanted).max()
    if not is_right.all():
        place = tuple(np.argwhere(~is_right)[0].tolist())
        raise InputError(
            f"The kernel is wrong for {layer.name!r}. On a random input, out{list(place)} is "
            f"{found[place]:.6g}, and torch has {wanted[place]:.6g}. It must add the convolution "
            "to `out`, which starts as the bias."
        )


def _floats_at(address: int, shape: tuple[int, ...]) -> np.ndarray:
    memory: Any = (ctypes.c_float * math.prod(shape)).from_address(address)
    return np.frombuffer(memory, np.float32).reshape(shape)


def _guarded(function: UserKernel) -> UserKernel:
    return _jitted_again(function) if is_jitted(function) else function


@lru_cache(maxsize=16)
def _jitted_again(function: UserKernel) -> UserKernel:
    return _with_bounds_checks(function, {})


def _with_bounds_checks(thing: Any, copies: dict[Any, Any]) -> Any:
    """Copy a Numba function, with bounds checks.

    Numba does not pass `boundscheck` on to callees, so those are copied too.
    """
    if not is_jitted(thing) or thing.targetoptions.get("boundscheck") is False:
        return thing
    if thing not in copies:
        source = thing.py_func
        names, cells = dict(source.__globals__), [CellType() for _ in source.__closure__ or ()]
        copy = FunctionType(source.__code__, names, None, source.__defaults__, tuple(cells))
        options: Any = thing.targetoptions | {"boundscheck": True, "parallel": False}
        copies[thing] = numba.jit(locals=thing.locals, **options)(copy)
        names.update({name: _with_bounds_checks(value, copies) for name, value in names.items()})
        for cell, old in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = _with_bounds_checks(old.cell_contents, copies)
    return copies[thing]
