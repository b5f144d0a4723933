"""Moves 3x3 layers into the Winograd domain, where `scheme="winograd"` puts its zeros."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.graph.pytorch.agreement import with_noise
from cocolab.graph.signature import Arguments
from cocolab.graph.winograd import MARK, WinogradConv2d
from cocolab.pruning.analysis.flow import Flow, tensors_among
from cocolab.pruning.jobs import WINOGRAD, layer_recipe_of, plan, scheme_of
from cocolab.pruning.layers import PrunableLayer
from cocolab.pruning.recipe import Recipe
from cocolab.pruning.schemes import Scheme
from cocolab.support.torch_private import pytree

# By the square, the least side of a picture that has enough squares to fill the lanes of a vector.
LEAST_SIDES = {4: 15, 2: 5}
FEWEST_CHANNELS = 8  # with fewer, the transforms cost more than the multiplications that they save


class Conversion(NamedTuple):
    """The names of the layers that were converted, and of those that are to stay dense.

    The second would keep all of their places, and the compiler runs a plain layer as quickly.
    """

    converted: Collection[str] = ()
    spared: Collection[str] = ()


def convert_layers(
    model: nn.Module,
    layers: Sequence[PrunableLayer],
    recipe: Recipe,
    scheme: str | Scheme,
    flow: Flow,
    *,
    is_real: bool,
) -> Conversion:
    """Converts, in place, each layer under the winograd scheme that gains by that form.

    The network answers as before. `is_real` says that the flow is of the user's own input, so
    that its pictures' sizes can be trusted. A global allocation may yet prune any layer, and so
    spares none.
    """
    wanted = [layer for layer in layers if scheme_of(recipe, layer, scheme) == WINOGRAD]
    if not wanted:
        return Conversion()
    jobs = plan(layers, recipe, flow, scheme, {}, advise=False)
    reached = [job.layer for job in jobs if job.layer in wanted]
    owners = {layer: owner for layer in reached if (owner := _sole_owner(model, layer))}
    sides, uses = _picture_sides(model, owners, flow), Counter(use.layer for use in flow.uses)
    squares, spared = dict[nn.Module, int](), []
    for layer, owner in owners.items():
        if flow.arguments is not None and len(sides[layer]) != uses[layer]:
            continue  # another module multiplies by its weight, and expects taps
        asked = layer_recipe_of(recipe, layer, first=layer in flow.first)
        square = asked.square_side or _best_square(layer, sides[layer] if is_real else None)
        if square is None:
            continue
        if recipe.allocation != "global" and asked.multiplications >= (1 + 2 / square) ** 2:
            spared.append(layer.name)
        else:
            squares[owner] = square
    if squares and flow.arguments is not None:
        squares = _unnoticed(model, squares, with_noise(flow.arguments))
    for owner, square in squares.items():
        WinogradConv2d.convert(owner, square)
    return Conversion([layer.name for layer in owners if owners[layer] in squares], spared)


def _best_square(layer: PrunableLayer, sides: Sequence[int] | None) -> int | None:
    """The square for pictures with these sides, or None if the layer is quicker with its taps."""
    if layer.shape[1] < FEWEST_CHANNELS:
        return None
    if sides is None:
        raise InputError(
            "scheme='winograd' chooses each layer's square by the size of its pictures. Give "
            "data= or example=, or choose yourself with Recipe(square='4x4') or '2x2'."
        )
    side = max(sides, default=0)
    return next((square for square, least in LEAST_SIDES.items() if side >= least), None)


def _sole_owner(model: nn.Module, layer: PrunableLayer) -> nn.Module | None:
    """The convolution to convert, if it suits and no other module is tied to its weight."""
    holders = [m for m in model.modules() if any(p is layer.weight for p in m.parameters(False))]
    return holders[0] if len(holders) == 1 and WinogradConv2d.suits(holders[0]) else None


def _picture_sides(
    model: nn.Module, owners: dict[PrunableLayer, nn.Module], flow: Flow
) -> dict[PrunableLayer, list[int]]:
    """The shorter side of each layer's output, for each time that its module is called."""
    sides = defaultdict[PrunableLayer, list[int]](list)

    def note(layer: PrunableLayer, module: nn.Module, args: Any, output: Tensor) -> None:
        sides[layer].append(min(output.shape[-2:]))

    if flow.arguments is not None:
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, flow.arguments)
        with ExitStack() as hooks:
            for layer, owner in owners.items():
                hooks.enter_context(owner.register_forward_hook(partial(note, layer), prepend=True))
            model(*args, **kwargs)
    return sides


def _unnoticed(
    model: nn.Module, squares: dict[nn.Module, int], arguments: Arguments
) -> dict[nn.Module, int]:
    """Leaves out each layer whose weight, padding or class the network's other code goes by."""

    def answer(tried: dict[nn.Module, int]) -> list[Tensor] | None:
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, arguments)
        with ExitStack() as undo, torch.random.fork_rng(devices=[]):
            for conv, square in tried.items():
                undo.enter_context(_seemingly_converted(conv, square))
            with suppress(Exception):  # the user's code may fail in any way
                return tensors_among(model(*args, **kwargs))
        return None

    def is_noticed(tried: dict[nn.Module, int]) -> bool:
        found = answer(tried)
        if found is None or wanted is None:
            return True
        return len(found) != len(wanted) or not all(map(torch.equal, found, wanted))

    wanted = answer({})
    if not is_noticed(squares) or is_noticed({}):  # an answer that never repeats tells nothing
        return squares
    return {conv: square for conv, square in squares.items() if not is_noticed({conv: square})}


@contextmanager
def _seemingly_converted(conv: Any, square: int) -> Iterator[None]:
    """Converts the layer for a while, but has it compute as before, so that no bit need change."""
    kind, taps, padding = type(conv), conv.weight, conv.padding
    WinogradConv2d.convert(conv, square)
    conv.forward = partial(functional.conv2d, weight=taps, bias=conv.bias, padding=padding)
    try:
        yield
    finally:
        del conv.forward
        delattr(conv, MARK)
        conv.__class__, conv.weight, conv.padding = kind, taps, padding
