"""One launch of a kernel: its code, its arguments, and its work-items."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cocolab.compiler.opencl.buffers import Buffer
from cocolab.compiler.opencl.precision import DTYPES, Numbers

_C_TYPES = {np.dtype(np.int32): "int"} | {dtype: name for name, dtype in DTYPES.items()}


class Reads(NamedTuple):
    buffer: Buffer


class Writes(NamedTuple):
    buffer: Buffer


class Image(NamedTuple):
    """A buffer, read through the texture cache."""

    buffer: Buffer


class Table(NamedTuple):
    array: np.ndarray
    memory: str = "global"  # or "constant"


class Local(NamedTuple):
    """Room for so many numbers, which a work-group shares."""

    size: int


Argument = Reads | Writes | Image | Table | Local | int | float


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel.

    Sizes and weights are all arguments, so that many layers share one program.
    """

    name: str
    body: Sequence[str]
    arguments: Mapping[str, Argument]
    numbers: Numbers
    items: tuple[int, ...]  # a kernel must bear more, as they are rounded up to whole work-groups
    group: tuple[int, ...] | None = None  # None if any size will do

    @cached_property
    def source(self) -> str:
        declared = [self._declaration(name, value) for name, value in self.arguments.items()]
        glued = ", ".join(each.replace(" ", "~") for each in declared)  # so that none is split
        parameters = [line.replace("~", " ") for line in textwrap.wrap(glued, 92)]
        needs_halves = self.numbers.computed == "half"
        lines = [
            *["#pragma OPENCL EXTENSION cl_khr_fp16 : enable"] * needs_halves,
            f"__kernel void {self.name}(",
            *indented(parameters),
            *block(")", self.body),
        ]
        return "\n".join(lines) + "\n"

    @property
    def buffers(self) -> list[Buffer]:
        given = self.arguments.values()
        return [each.buffer for each in given if isinstance(each, Reads | Writes | Image)]

    def local_bytes(self, local: Local) -> int:
        return local.size * DTYPES[self.numbers.computed].itemsize

    def _declaration(self, name: str, value: Argument) -> str:
        match value:
            case Reads():
                return f"__global const {self.numbers.stored} *restrict {name}"
            case Writes():
                return f"__global {self.numbers.stored} *restrict {name}"
            case Image():
                return f"__read_only image1d_buffer_t {name}"
            case Table(array, memory):
                return f"__{memory} const {_C_TYPES[array.dtype]} *restrict {name}"
            case Local():
                return f"__local {self.numbers.computed} *restrict {name}"
        return f"{'float' if isinstance(value, float) else 'int'} {name}"


def integers(values: object) -> Table:
    return Table(np.ascontiguousarray(values, np.int32))


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *indented(lines), "}"]


def code(text: str) -> list[str]:
    return textwrap.dedent(text).strip("\n").splitlines()
