"""Runs new tokens through the plans, and keeps each sequence's keys and values."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cocolab.compiler.backend import Build
from cocolab.compiler.flags import Flags
from cocolab.compiler.generation.tracing import PART, Traces, decoding_graph
from cocolab.compiler.passes.legalise.sequences.caches import CACHE, SPAN
from cocolab.compiler.stages import backend_for
from cocolab.errors import InputError
from cocolab.graph import Graph
from cocolab.graph.operators.cached_attention import PAGE
from cocolab.kernels.kernel import ceil_div
from cocolab.runtime.memory import aligned_zeros

_FEWEST_FOR_A_PART = 4  # tokens; fewer are quicker one by one


class Context:
    """The keys and values of one sequence's tokens so far."""

    def __init__(self, page: tuple[int, ...]) -> None:
        self.length, self.pages = 0, np.zeros((0, *page), np.float32)

    def pages_for(self, tokens: int) -> np.ndarray:
        """The pages, doubled if they hold fewer. Memory that no token has touched costs nothing."""
        pages = self.pages
        if (needed := ceil_div(tokens, PAGE)) > len(pages):
            shape, full = (2 * needed, *pages.shape[1:]), pages
            pages = aligned_zeros(4 * int(np.prod(shape))).view(np.float32).reshape(shape)
            pages[: len(full)], self.pages = full, pages
        return pages

    def copy(self) -> "Context":
        twin = Context(self.pages.shape[1:])
        twin.length, twin.pages = self.length, self.pages[: ceil_div(self.length, PAGE)].copy()
        return twin


class Decoder:
    """Two plans serve every length: one for a part of a prompt, and one for a token."""

    def __init__(self, traces: Traces, flags: Flags, build: Callable[[Graph], Build]) -> None:
        backend = backend_for(flags)
        if flags.is_opencl or not backend.runs_here:
            raise InputError("Generating needs this machine's processor. Use target='host'.")
        self.traces = traces
        self.builds = [build(decoding_graph(graph, traces.positions)) for graph in traces.graphs]
        self._executors = list(map(backend.runner, self.builds))
        self.needs_torch = any(x.kernel == "torch" for built in self.builds for x in built.rows)
        self._page = self.builds[0].graph.types[CACHE].shape[1:]
        for built, times in zip(self.builds, (PART, 1), strict=True):
            types = built.graph.types
            sides = {types[x.inputs[0]].shape[2] for x in built.graph.nodes if CACHE in x.inputs}
            if sides != {times} or types[CACHE].shape[1:] != self._page:
                raise InputError("Its traces for a prompt and for a token do not agree.")

    def new_context(self) -> Context:
        return Context(self._page)

    def extend(self, context: Context, ids: Sequence[int], places: Sequence[int]) -> Tensor:
        """Add tokens at these positions, and give the logits for the one after them."""
        # The kernels trust these two, so they are read once, whatever other threads do meanwhile.
        known = context.length
        self._refuse_outsiders(known, ids, places)
        pages = context.pages_for(known + len(ids))
        if pages.shape[1:] != self._page:
            raise InputError("This cache comes from another network.")
        start = 0
        while start < len(ids):
            count = min(len(ids) - start, PART) if len(ids) - start >= _FEWEST_FOR_A_PART else 1
            own = slice(start, start := start + count)
            logits = self._run(pages, known + own.start, ids[own], places[own])
        context.length = known + len(ids)
        return logits

    def _run(
        self, pages: np.ndarray, known: int, ids: Sequence[int], places: Sequence[int]
    ) -> Tensor:
        is_token = len(ids) == 1
        graph, padding = self.builds[is_token].graph, [0] * (0 if is_token else PART - len(ids))
        given = zip(graph.inputs, (ids, places), strict=False)
        inputs = {source.name: torch.tensor([[*padding, *numbers]]) for source, numbers in given}
        inputs[SPAN] = torch.tensor([known, len(ids)])
        inputs[CACHE] = torch.from_numpy(pages)
        values = self._executors[is_token].run(graph.constants | inputs)
        return values[graph.output_names[0]][0, -1]

    def _refuse_outsiders(self, known: int, ids: Sequence[int], places: Sequence[int]) -> None:
        _, positions, vocabulary, _ = self.traces
        if (length := max(known + len(ids), max(places) + 1)) > positions:
            raise InputError(
                f"The text would have {length:,} tokens, and this model takes {positions:,} at "
                "most. Shorten the prompt, or ask for fewer new tokens."
            )
        if min(places) < 0:
            raise InputError(f"position_ids holds {min(places)}, and none may be negative.")
        if wrong := [number for number in ids if not 0 <= number < vocabulary]:
            raise InputError(
                f"input_ids holds {wrong[0]}, but the model's tokens are 0 to {vocabulary - 1}. "
                "Use the model's own tokenizer."
            )
