"""Checks that zeros in a copy's weights reach its arithmetic, by putting some in for one run."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cocolab.errors import InputError
from cocolab.graph.signature import Arguments
from cocolab.pruning.analysis.flow import PRODUCTS, probes, tensors_among
from cocolab.pruning.layers import PrunableLayer
from cocolab.support.copying import storage_of
from cocolab.support.torch_private import pytree

SPACING = 11  # of the test zeros: a prime, so that any slice of a kernel gets its share
LIKE_ANOTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")  # they read only its form


def unaffected_layers(
    copy: nn.Module,
    layers: Sequence[PrunableLayer],
    original: nn.Module,
    arguments: Arguments | None,
) -> set[PrunableLayer]:
    """Finds the layers of `copy` whose zeros would save nothing.

    Refuses a copy that runs the original's layers.

    Without arguments on which the whole network runs, each layer is tried alone.
    """
    tracker = _WeightTracker(layers, original)
    owners = {layer: copy.get_submodule(layer.keys[0].rpartition(".")[0]) for layer in layers}
    with _with_test_zeros(layers), contextlib.ExitStack() as hooks:
        for layer, owner in owners.items():
            hooks.enter_context(owner.register_forward_hook(partial(tracker.note_call, layer)))
        ran = tracker.run(copy, _guesses(copy) if arguments is None else [arguments])
        if not ran:
            for owner in owners.values():
                tracker.run(owner, _guesses(owner))
    if tracker.borrowed:
        raise InputError(
            f"A copy of the network still reads the original's {tracker.borrowed[0]!r}, perhaps "
            "through a global variable, so pruning it would change nothing. Call layers as "
            "attributes of self."
        )
    if ran and not tracker.read:
        return set(layers)
    return (tracker.applied - tracker.with_zeros) | (tracker.called - tracker.read)


class _WeightTracker(TorchFunctionMode):
    """Follows each weight, and all that is computed from it, until it meets the data."""

    def __init__(self, layers: Sequence[PrunableLayer], original: nn.Module) -> None:
        super().__init__()
        self.called, self.read = set[PrunableLayer](), set[PrunableLayer]()
        self.applied, self.with_zeros = set[PrunableLayer](), set[PrunableLayer]()
        self.borrowed: list[str] = []  # the original's parameters that were read
        self._theirs = {storage_of(each): name for name, each in original.named_parameters()}
        self._theirs.pop(None, None)
        self._weights = [(layer, _extent(layer.weight)) for layer in layers]
        self._sources = WeakIdKeyDictionary({layer.weight: {layer} for layer in layers})
        self._data = WeakIdKeyDictionary()

    def note_call(self, layer: PrunableLayer, *unused: Any) -> None:
        self.called.add(layer)

    def run(self, module: nn.Module, attempts: Iterable[Arguments]) -> bool:
        """Tries the module on each attempt's arguments, and says whether it ran on any.

        The user's code may refuse in any way.
        """
        for arguments in attempts:
            args, kwargs = pytree.tree_map_only(Tensor, torch.clone, arguments)
            self._data.update(dict.fromkeys(tensors_among((args, kwargs))))
            with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"), self:
                module(*args, **kwargs)
                return True
        return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, given = getattr(func, "__name__", ""), tensors_among((args, kwargs))
        made = given[:1] if name == "__setitem__" else tensors_among(result)
        given = given[:1] if name in LIKE_ANOTHER else given
        if not made:  # it asked for a shape or a type
            return result
        self.borrowed += filter(None, (self._theirs.get(storage_of(each)) for each in given))
        operands = [(each, layers) for each in given if (layers := self._layers_in(each))]
        layers = set[PrunableLayer]().union(*(layers for _, layers in operands))
        self.read |= layers
        if any(each in self._data for each in given) or any(part in name for part in PRODUCTS):
            self._data.update(dict.fromkeys(made))
            self.applied |= layers
            for operand, own in operands:
                if not own <= self.with_zeros and _has_test_zeros(operand):
                    self.with_zeros |= own
        elif layers:
            self._sources.update(dict.fromkeys(made, layers))
        return result

    def _layers_in(self, tensor: Tensor) -> set[PrunableLayer]:
        """The layers whose weights the tensor was computed from.

        A view that was taken before the run is known by its address.
        """
        if tensor in self._data or tensor in self._sources or storage_of(tensor) is None:
            return self._sources.get(tensor, set())
        return {layer for layer, extent in self._weights if tensor.data_ptr() in extent}


def _extent(weight: Tensor) -> range:
    return range(weight.data_ptr(), weight.data_ptr() + weight.nbytes)


def _has_test_zeros(operand: Tensor) -> bool:
    zeros = operand.numel() - int(operand.count_nonzero())
    return 2 * SPACING * zeros >= operand.numel()


@contextlib.contextmanager
def _with_test_zeros(layers: Iterable[PrunableLayer]) -> Iterator[None]:
    """Sets every `SPACING`th weight to zero until the block ends."""

    def restore(weight: Tensor, places: Tensor, values: Tensor) -> None:
        weight.detach().put_(places, values)

    with contextlib.ExitStack() as undo:
        for layer in layers:
            weight, places = layer.weight.detach(), torch.arange(0, layer.weight.numel(), SPACING)
            undo.callback(restore, layer.weight, places, values := weight.take(places))
            weight.put_(places, torch.zeros_like(values))
        yield


def _guesses(module: nn.Module) -> Iterator[Arguments]:
    return (((probe,), {}) for probe in probes(module))
