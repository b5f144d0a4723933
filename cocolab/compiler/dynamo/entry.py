"""What `torch.compile(model, backend="cocolab")` calls for each graph that it captures.

Dynamo passes the weights as arguments, and gives one graph to all modules of a class. Kernels need
their values, so nothing is compiled until a call shows them, and each call looks for changes.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, fx

from cocolab.compiler.compiled import Compiled, compile
from cocolab.compiler.dynamo.captured import Captured, Role
from cocolab.compiler.dynamo.rehearsal import Layout, NeedsTorch, laid_out, rehearse
from cocolab.compiler.dynamo.snapshot import Snapshot, address_of
from cocolab.compiler.flags import Flags
from cocolab.compiler.stages import backend_for
from cocolab.errors import CocolabWarning, Error, InputError
from cocolab.graph.pytorch.tracing import EXCLUSIVE
from cocolab.support.caching import cached
from cocolab.support.torch_private import is_transforming

_KEPT_SHAPES = 64
_WORTHWHILE_CALLS = 10  # weights that change after fewer were not worth compiling


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Give a function that answers as `module` does. `options` are the compiler's flags."""
    flags = _flags(options or {}, mode)
    graph = Captured(module, examples)
    if not graph.has_layers:
        return module.forward
    if reason := graph.obstacle():
        _leave_to_torch(reason)
        return module.forward
    return Dispatcher(graph, flags).run


def _flags(options: Mapping[str, Any], mode: str | None) -> Flags:
    if mode is not None:
        raise InputError(f"cocolab has no mode={mode!r}. Give its flags as options={{...}}.")
    if options.get("precision") == "int8":
        raise InputError(
            "torch.compile has no data to calibrate int8 on. Use cocolab.compile(model, example, "
            "precision='int8', data=...), whose result can be called inside torch.compile."
        )
    flags = Flags.of(options)
    if not backend_for(flags).runs_here:
        raise InputError(f"This machine cannot run code for target={flags.target!r}.")
    return flags


def _leave_to_torch(reason: object) -> None:
    warnings.warn(f"cocolab leaves a graph to torch. {reason}", CocolabWarning, stacklevel=2)


@dataclass
class Version:
    """One module's weights as they were at one time, and the kernels that were made of them."""

    weights: Snapshot
    numbers: list[Any]
    calls_to_wait: int
    compiled: Compiled | None = None
    calls: int = 0  # that the kernels have served
    watchers: list[Any] = field(default_factory=list)


class Dispatcher:
    """Sends each call of one graph to the kernels for its weights, or else to torch."""

    def __init__(self, graph: Captured, flags: Flags) -> None:
        self._graph, self._flags = graph, flags
        self._layouts: dict[Hashable, list[Layout | None] | None] = {}  # None: torch runs it
        self._versions: dict[Hashable, Version] = {}  # by the addresses of the weights
        self._patience = 0  # for how many calls new weights must last before they are compiled

    def run(self, *args: Any) -> Any:
        in_torch = partial(self._graph.module.forward, *args)
        if is_transforming():
            _leave_to_torch("It runs under autocast, forward-mode gradients or torch.func.")
            return in_torch()
        inputs, numbers = self._graph.picked(Role.INPUT, args), self._graph.numbers(args)
        shapes = *((x.shape, x.stride()) for x in inputs), *numbers
        layouts = cached(self._layouts, shapes, partial(self._rehearse, args), size=_KEPT_SHAPES)
        if layouts is None:
            return in_torch()
        try:
            compiled = self._kernels_for(args, numbers)
            results = None if compiled is None else compiled(*inputs)
        except Error as refusal:
            answer = in_torch()  # if the inputs are at fault, this raises torch's own error
            self._layouts[shapes] = None
            _leave_to_torch(refusal)
            return answer
        return in_torch() if results is None else laid_out(results, layouts)

    def _rehearse(self, args: Sequence[Any]) -> list[Layout | None] | None:
        try:
            return rehearse(self._graph.module, args)
        except NeedsTorch as reason:
            _leave_to_torch(reason)
            return None

    def _kernels_for(self, args: Sequence[Any], numbers: list[Any]) -> Compiled | None:
        """The network for the weights as they are now, or None while they keep changing."""
        version = self._version(self._graph.picked(Role.WEIGHT, args), numbers)
        if version.calls_to_wait > 0:
            version.calls_to_wait -= 1
            return None
        if version.compiled is None:
            with EXCLUSIVE:
                version.compiled = version.compiled or self._compile(version.weights, args)
        version.calls += 1
        return version.compiled

    def _compile(self, weights: Snapshot, args: Sequence[Any]) -> Compiled:
        module, inputs = (
            self._graph.frozen(weights.copies, args),
            self._graph.picked(Role.INPUT, args),
        )
        return compile(module, inputs, **self._flags.by_name)

    def _version(self, weights: list[Tensor], numbers: list[Any]) -> Version:
        key = tuple(map(address_of, weights))
        known = self._versions.get(key)
        if known is not None and known.numbers == numbers and known.weights.matches(weights):
            return known
        self._retire(key)
        version = self._versions[key] = Version(Snapshot(weights), numbers, self._patience)
        version.watchers = [
            weakref.ref(weight.untyped_storage(), lambda _: self._retire(key)) for weight in weights
        ]
        return version

    def _retire(self, key: Hashable) -> None:
        """Forget weights that have changed or been freed. If that came soon, wait longer next."""
        version = self._versions.pop(key, None)
        if version is not None and version.compiled is not None:
            was_wasted = version.calls < _WORTHWHILE_CALLS
            self._patience = max(1, 2 * self._patience) if was_wasted else 0
