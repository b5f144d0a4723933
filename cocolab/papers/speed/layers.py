"""A network's distinct layers. VGG-16's thirteen convolutions have nine shapes."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from cocolab.kernels.convolution.layer import Layer
from cocolab.papers.speed.claims import Rounds

ALL = "All layers"
IN_PLACE = (
    "Each layer is timed where it stands in the running network, with its ReLU, any pool and "
    "any change of layout. A layer is named by its filters, channels and the side of its "
    "picture, and those of one shape are averaged."
)

Lap = Mapping[str, float]  # the milliseconds of each layer in one round, by its own name


def distinct(layers: Iterable[Layer]) -> dict[str, list[str]]:
    """For each shape, as in "L6 (256, 256, 56)", the names of the layers that have it."""
    names: dict[tuple[int, ...], list[str]] = {}
    for layer in layers:
        names.setdefault((*layer.weight[:2], layer.input[-1]), []).append(layer.name)
    return {f"L{number} {shape}": names[shape] for number, shape in enumerate(names, start=1)}


def by_shape(laps: Sequence[Lap], shapes: Mapping[str, Sequence[str]]) -> dict[str, Rounds]:
    """The rounds of each distinct layer, and of all the layers together."""
    rounds: dict[str, Rounds] = {
        shape: [statistics.fmean(lap[name] for name in names) for lap in laps]
        for shape, names in shapes.items()
    }
    every = [name for names in shapes.values() for name in names]
    return rounds | {ALL: [sum(lap[name] for name in every) for lap in laps]}


def on_two_lines(shapes: Iterable[str]) -> list[str]:
    return [shape.replace(" ", "\n", 1) for shape in shapes]
