"""What a graph declares about its inputs, and whether given ones fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cocolab.errors import InputError
from cocolab.graph.node import TensorType
from cocolab.graph.sizes import Dim, symbol
from cocolab.support.options import suggest, whole_number

LARGEST_SIDE = 2**40
AGAIN = "\N{PRIME}"


@dataclass(frozen=True)
class Free:
    """A dimension that may be of any size from `least` to `most`. Equal symbols must agree."""

    symbol: str
    least: int = 0
    most: int | None = None

    @property
    def title(self) -> str | None:
        """What a file calls it. Two sides may have one name, and still differ."""
        return None if self.symbol.startswith("?") else self.symbol.rstrip(AGAIN)

    def admits(self, size: int) -> bool:
        return size >= self.least and (self.most is None or size <= self.most)

    @property
    def extent(self) -> str:
        """The sizes that it admits, in words."""
        if self.most is None:
            return f"at least {self.least}"
        return str(self.most) if self.least == self.most else f"from {self.least} to {self.most}"

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else "*"


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | Free, ...] | None  # None if not even the number of dimensions is stated
    dtype: torch.dtype

    def __str__(self) -> str:
        shape = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{str(self.dtype).removeprefix('torch.')}[{shape}]"


def declared_types(inputs: Sequence[Input]) -> list[TensorType | None]:
    def side(size: int | Free) -> Dim:
        return symbol(size.symbol) if isinstance(size, Free) else size

    return [
        None if source.shape is None else TensorType(tuple(map(side, source.shape)), source.dtype)
        for source in inputs
    ]


def free_sides(inputs: Sequence[Input]) -> dict[str, Free]:
    sides = (side for source in inputs for side in source.shape or ())
    return {side.symbol: side for side in sides if isinstance(side, Free)}


def free_names(inputs: Sequence[Input]) -> list[str]:
    return list(free_sides(inputs))


def sized(inputs: Sequence[Input], sizes: Mapping[str, Any]) -> list[TensorType]:
    """The inputs' types, given a size for every free dimension."""
    return [TensorType(with_symbols(source, sizes).shape or (), source.dtype) for source in inputs]


def random_inputs(inputs: Sequence[Input], types: Sequence[TensorType]) -> dict[str, torch.Tensor]:
    """Make seeded inputs. Integers are 0 or 1, which suits a mask and almost any table."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for source, kind in zip(inputs, types, strict=True):
        numbers = torch.randn(kind.shape, generator=generator)
        numbers = numbers if kind.dtype.is_floating_point else numbers > 0
        tensors[source.name] = numbers.to(kind.dtype)
    return tensors


def symbols_of(inputs: Sequence[Input], types: Sequence[TensorType | None]) -> dict[str, Dim]:
    """What each free dimension is for inputs of these types, which are refused if they misfit."""
    symbols: dict[str, Dim] = {}
    for source, given in zip(inputs, types, strict=True):
        if given is not None and given.dtype != source.dtype:
            raise _misfit(inputs, types, "convert the input's type")
        if given is None or source.shape is None:
            continue
        if len(given.shape) != len(source.shape):
            raise _misfit(inputs, types, "the number of dimensions differs")
        for axis, (side, size) in enumerate(zip(source.shape, given.shape, strict=True)):
            place = f"{source.name.lstrip('%')}.shape[{axis}]"
            if isinstance(side, int):
                if side != size:
                    raise _misfit(inputs, types, f"{place} must be {side}")
            elif type(size) is int and not side.admits(size):
                raise refusal(types, f"{place} must be {side.extent}")
            elif (other := symbols.setdefault(side.symbol, size)) != size:
                raise refusal(types, f"{place} must agree with an earlier size, which is {other}")
    return symbols


def refusal(types: Sequence[Any], cause: str) -> InputError:
    return InputError(f"The network cannot take {', '.join(map(str, types))}: {cause}.")


def _misfit(inputs: Sequence[Input], types: Sequence[Any], cause: str) -> InputError:
    """Make the error for inputs that can be seen to differ from those that are declared."""
    wanted = ", ".join(f"{source.name.lstrip('%')}: {source}" for source in inputs)
    return InputError(f"The network takes {wanted}, not {', '.join(map(str, types))}: {cause}.")


def narrowed(inputs: Sequence[Input], shapes: Mapping[str, Any]) -> tuple[Input, ...]:
    """Fix some of the inputs' free dimensions.

    `shapes` gives a free dimension its size, or an input its shape, where -1 leaves one free.
    """
    if not isinstance(shapes, Mapping):
        raise InputError("shapes must be a dict, such as {'batch': 1} or {'x': (1, 3, 32, 32)}.")
    by_name = {source.name.removeprefix("%"): source for source in inputs}
    free = free_names(inputs)
    sizes: dict[str, int] = {}

    def fix(name: str, size: Any) -> None:
        size = whole_number(f"The size of {name!r}", size, 0, LARGEST_SIDE)
        if sizes.setdefault(name, size) != size:
            raise InputError(f"{name!r} cannot be both {sizes[name]} and {size}.")

    for name, given in shapes.items():
        sides = list(given) if isinstance(given, Sequence) and type(given) is not str else [given]
        if name in free and len(sides) == 1:
            for symbol_name in (each for each in free if each.rstrip(AGAIN) == name):
                fix(symbol_name, sides[0])
            continue
        if name not in by_name:
            names = list(dict.fromkeys([*by_name, *(s for s in free if not s.startswith("?"))]))
            raise InputError(
                f"No input or free dimension is named {name!r}. {suggest(name, names)}"
            )
        if by_name[name].shape is None:
            unstated = tuple(Free(f"?{name}.{axis}") for axis in range(len(sides)))
            by_name[name] = replace(by_name[name], shape=unstated)
        declared = by_name[name].shape or ()
        stays = [size in (-1, None) for size in sides]
        if len(sides) != len(declared) or any(
            isinstance(side, int) and side != size and not left
            for side, size, left in zip(declared, sides, stays, strict=True)
        ):
            raise InputError(f"{name!r} is {by_name[name]}, and cannot be {sides}.")
        for side, size, left in zip(declared, sides, stays, strict=True):
            if isinstance(side, Free) and not left:
                fix(side.symbol, size)
    return tuple(with_symbols(source, sizes) for source in by_name.values())


def with_symbols(source: Input, sizes: Mapping[str, Any]) -> Input:
    if source.shape is None:
        return source
    sides = (
        sizes.get(side.symbol, side) if isinstance(side, Free) else side for side in source.shape
    )
    return replace(source, shape=tuple(sides))
