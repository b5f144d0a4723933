"""A compiled network's static forms: one for each shape of input that it has met."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.compiler.backend import Build
from cocolab.compiler.batch_splitting import gains_by_parts, keeps_samples_apart
from cocolab.compiler.flags import Flags
from cocolab.compiler.generation.decoder import Decoder
from cocolab.compiler.generation.tracing import Traces, traces_of
from cocolab.compiler.passes.quantise.ranges import NO_RANGES, Ranges
from cocolab.compiler.passes.widening import narrowed, needs_widening, widened
from cocolab.compiler.stages import backend_for, build
from cocolab.compiler.weight_cache import WeightCache
from cocolab.errors import CocolabWarning, InputError
from cocolab.graph import Graph, TensorType
from cocolab.graph.node import fill
from cocolab.graph.pytorch.dynamic_shapes import for_any_batch, is_taken, one_and_several, too_long
from cocolab.graph.pytorch.sequence_layers import has_picture, reads_sequences
from cocolab.graph.pytorch.tracing import EXCLUSIVE, Freedom, refuse_changes, trace, usual_freedom
from cocolab.graph.rewriting.queries import same_bits
from cocolab.graph.signature import Arguments
from cocolab.runtime.guard import NotCarried, OutOfRange
from cocolab.runtime.own_kernel import UserKernel
from cocolab.support.caching import cached
from cocolab.support.torch_private import pytree
from cocolab.tuning import Report

Types = tuple[TensorType, ...]
Tensors = Mapping[str, Tensor]
Runner = Callable[[Tensors], Any]

KEPT_VARIANTS = 8
_KEPT_VALUES = 1009  # of each input of the example; a prime, so that rows of them differ
# With pictures up to this size, a batch runs with one sample in each lane, which wastes none.
_SMALL_PICTURE = 256 * 256
_LARGE_INTEGER = (
    "An integer reached 2**24 or came of NaN, so torch ran the whole call, at its own speed. "
    "Compute such integers outside the network."
)


class Variant:
    """The network for one set of input types."""

    def __init__(self, graph: Graph, flags: Flags, built: Build) -> None:
        self._graph, self.build = graph, built
        self._is_widened = needs_widening(graph.general, flags)
        backend = backend_for(flags)
        self._executor = backend.runner(built) if backend.runs_here else None

    def __call__(self, inputs: Tensors) -> Any:
        try:
            if not self._is_widened:
                return self._by_kernels(inputs)
            wide = {name: widened(tensor) for name, tensor in inputs.items()}
            return narrowed(self._by_kernels(wide), self._graph)
        except NotCarried as refusal:
            args, kwargs = fill(self._graph.signature, inputs.__getitem__)
            answer = self._graph(*args, **kwargs)  # for a wrong index, this raises the error
            if isinstance(refusal, OutOfRange):
                warnings.warn(_LARGE_INTEGER, CocolabWarning, stacklevel=2)
            return answer

    def _by_kernels(self, inputs: Tensors) -> Any:
        if self._executor is None:
            raise InputError(
                f"This machine cannot run code for target={self.build.plan.target.name!r}. "
                "Compile or load the network with target='host'."
            )
        values = self._executor.run({**self.build.graph.constants, **inputs})
        unshared = set(self.build.fresh)

        def in_fresh_memory(name: str) -> Any:
            """Copy a result of torch's, which may be a view of an input, a weight or another."""
            if name in unshared:
                unshared.remove(name)
                return values[name]
            return pytree.tree_map_only(Tensor, _contiguous_copy, values[name])

        return fill(self.build.graph.result, in_fresh_memory)


@dataclass(frozen=True)
class InParts:
    """Runs a batch a few samples at a time, so that memory and code do not depend on its size."""

    parts: list[tuple[slice, Variant]]

    def __call__(self, inputs: Tensors) -> Any:
        results = [
            variant({name: tensor[samples] for name, tensor in inputs.items()})
            for samples, variant in self.parts
        ]
        return pytree.tree_map(_joined, *results)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _joined(*pieces: Any) -> Any:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else pieces[0]


class Variants:
    """Makes each variant on first use. With the module at hand, any shape can be traced anew."""

    def __init__(
        self,
        traces: list[Graph],
        flags: Flags,
        module: nn.Module | None,
        example: Tensors | None = None,
        ranges: Ranges = NO_RANGES,
        kernel: UserKernel | None = None,
        decoding: Traces | None = None,
    ) -> None:
        self.traces, self._flags, self._module = traces, flags, module
        self.ranges, self.kernel = ranges, kernel
        self._values = {n: x.flatten()[:_KEPT_VALUES].clone() for n, x in (example or {}).items()}
        self._types = {n: TensorType.of(x) for n, x in (example or {}).items()}
        self._variants: dict[tuple[Graph, Types], Variant] = {}
        self._runners: dict[Types, Runner] = {}
        self._weights = WeightCache()
        self._decoding = decoding
        self._decoder: Decoder | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle all but the machine code and addresses, which the copy makes anew."""
        settings = self.ranges, self.kernel, self._decoding
        example = {"_values": self._values, "_types": self._types}
        return (
            Variants,
            (self.traces, self._flags, self._module, None, *settings),
            example,
        )

    def under(self, flags: Flags) -> "Variants":
        """The same traces and ranges, to be built under other flags."""
        twin = copy.copy(self)
        twin._flags = flags
        return twin

    def runner(self, types: Types) -> Runner:
        if (known := self._runners.get(types)) is not None:
            return known
        with EXCLUSIVE:
            return cached(self._runners, types, lambda: self._new_runner(types), size=KEPT_VARIANTS)

    def tuned_runner(self, types: Types) -> Runner:
        """Make a runner, and spend the seconds of `tune=` on it. Others use what is on record."""
        with EXCLUSIVE:
            make = partial(self._new_runner, types, self._flags.tune)
            return cached(self._runners, types, make, size=KEPT_VARIANTS)

    def decoding(self) -> Traces:
        """The traces that generate text. They are made on first use."""
        with EXCLUSIVE:
            self._decoding = self._decoding or traces_of(self._module)
            return self._decoding

    def decoder(self) -> Decoder:
        if self._decoder is not None:  # without waiting for another thread's compilation
            return self._decoder
        with EXCLUSIVE:
            flags = replace(self._flags, tune=0)
            make = partial(build, flags=flags, cache=self._weights, ranges=self.ranges)
            self._decoder = self._decoder or Decoder(self.decoding(), flags, make)
            return self._decoder

    def reports(self) -> list[Report]:
        return [v.build.tuning for v in self._variants.values() if v.build.tuning.searched]

    def variant(self, types: Types) -> Variant:
        """Return the variant for the batch as a whole, even where it would run in parts."""
        with EXCLUSIVE:
            return self._variant(self.bind(types))

    def parts(self, types: Types) -> Counter[Variant]:
        """The variants that one call runs, and how often it runs each."""
        runner = self.runner(types)
        if isinstance(runner, InParts):
            return Counter(variant for _, variant in runner.parts)
        return Counter([self.variant(types)])

    def bind(self, types: Types) -> Graph:
        refusals = []
        for traced in self.traces:
            try:
                return traced.bind(types)
            except InputError as refusal:
                refusals.append(refusal)
        wanted = [source.dtype for source in self.traces[0].inputs]
        if wanted != [given.dtype for given in types]:
            raise refusals[0]
        if self._module is None:
            raise too_long(self.traces, types) or refusals[0]
        is_sequence = reads_sequences(self._module) or not has_picture(types)
        try:
            traced = self._trace(self._module, types, Freedom.ALL if is_sequence else Freedom.BATCH)
        except InputError as failure:
            if (clearer := too_long(self.traces, types)) is None:
                raise
            raise clearer from failure
        self.traces = [self.traces[0], *self.traces[1:][1 - KEPT_VARIANTS :], traced]
        return traced.bind(types)

    def freest(self, types: Types) -> Graph:
        """Bind the network with as many sizes free as one trace allows, to take these types too."""
        traced = self.bind(types).general
        return traced.bind() if traced.opset else for_any_batch(traced, types, self._module)

    def most_general(self, types: Types) -> list[Graph]:
        """Return traces that take these types, and as many others as can be, without the module."""
        if self._module is None:
            return self.traces
        if usual_freedom(self._module, types) is Freedom.ALL:
            return self._for_every_length(self._module, types)
        traces = [self._trace(self._module, types, Freedom.ALL), *self.traces]
        first_shape = traces[0].inputs[0].shape or ()
        if first_shape[:1] == (1,):  # one sample is special, as it is to `squeeze()`
            pair = tuple(replace(t, shape=(2, *t.shape[1:])) if t.shape else t for t in types)
            with contextlib.suppress(InputError):
                traces.append(self._trace(self._module, pair, Freedom.ALL))
        return traces

    def _for_every_length(self, module: nn.Module, types: Types) -> list[Graph]:
        traces = list(self.traces)
        for probe in one_and_several(traces[0].inputs, types):
            if not is_taken(traces, probe):
                with contextlib.suppress(InputError):
                    traces.append(self._trace(module, probe, Freedom.ALL))
        return traces

    def _trace(self, module: nn.Module, types: Types, freedom: Freedom) -> Graph:
        first = self.traces[0]
        if self._types:
            refuse_changes(module, first, self._arguments(self._types))
        names = (source.name for source in first.inputs)
        traced = trace(module, self._arguments(dict(zip(names, types, strict=True))), freedom)
        # A trace copies the tensors that are not in the module's state. One copy will do for all.
        shared = {
            name: known
            for name, tensor in traced.constants.items()
            if (known := first.constants.get(name)) is not None
            and known.data_ptr() != tensor.data_ptr()
            and same_bits(known, tensor)
        }
        return replace(traced, constants=traced.constants | shared)

    def _arguments(self, types: Mapping[str, TensorType]) -> Arguments:
        inputs = {name: self.like_the_example(name, kind) for name, kind in types.items()}
        return fill(self.traces[0].signature, inputs.__getitem__)

    def like_the_example(self, name: str, kind: TensorType) -> Tensor:
        """Repeat the example's values. A trace is checked on them, and zeros hide a factor."""
        if (values := self._values.get(name)) is None or not len(values):
            return torch.zeros(kind.shape, dtype=kind.dtype)
        return values.repeat(kind.size // len(values) + 1)[: kind.size].view(kind.shape)

    def _variant(self, graph: Graph, tune: float = 0) -> Variant:
        """Compile a bound graph and generate its code, unless that has been done."""
        assert graph.traced is not None
        key = graph.traced, tuple(graph.types[source.name] for source in graph.inputs)
        flags = replace(self._flags, tune=tune)
        make = partial(build, graph, flags, self._weights, ranges=self.ranges, kernel=self.kernel)
        return cached(
            self._variants, key, lambda: Variant(graph, flags, make()), size=KEPT_VARIANTS
        )

    def _new_runner(self, types: Types, tune: float = 0) -> Runner:
        """Build the batch as a whole, or in parts where that is quicker and gives the same."""
        whole = self.bind(types)
        batch = types[0].shape[0] if types[0].shape else 0
        gains = batch > 1 and gains_by_parts(whole, fast_math=self._flags.fast_math)
        single = self._part(whole, types, 1) if gains else None
        if single is None:
            return self._variant(whole, tune)
        backend = backend_for(self._flags)
        lanes = backend.samples_at_once
        small = types[0].size // batch <= _SMALL_PICTURE * (*types[0].shape, 1)[1]
        if backend.takes_fewer_samples and small and batch <= lanes:
            return self._variant(whole, tune)
        grouped = self._part(whole, types, lanes) if small and batch >= lanes else None
        parts, rest = [], 0
        tune /= 2 if grouped is not None and batch % lanes else 1
        if grouped is not None:
            rest, variant = batch - batch % lanes, self._variant(grouped, tune)
            parts += [(slice(n, n + lanes), variant) for n in range(0, rest, lanes)]
        if rest < batch:
            variant = self._variant(single, tune)
            parts += [(slice(n, n + 1), variant) for n in range(rest, batch)]
        return InParts(parts)

    @staticmethod
    def _part(whole: Graph, types: Types, samples: int) -> Graph | None:
        """Bind the graph for so many samples, if the batch may be run in such parts."""
        with contextlib.suppress(InputError):
            part = whole.bind([replace(t, shape=(samples, *t.shape[1:])) for t in types])
            if keeps_samples_apart(whole, part):
                return part
        return None
