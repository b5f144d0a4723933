"""Presents a decoder as a model of `transformers`, whose own loop then chooses the tokens.

Importing this module imports `transformers`.
"""

import contextlib
from itertools import accumulate, compress, pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from cocolab.compiler.generation.decoder import Context, Decoder
from cocolab.errors import InputError
from cocolab.runtime.system import torch_on_this_thread

# transformers 5 renamed the argument.
_CACHE = next(
    x for x in ("cache", "past_key_values") if x in CausalLMOutputWithPast.__annotations__
)
_UNKNOWN = ("output_attentions", "output_hidden_states", "inputs_embeds", "cache_implementation")


class Contexts(transformers.Cache):
    """A context for each row of a batch. Padding takes no room in one."""

    is_compileable, is_croppable = False, True

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.rows: list[Context] = []
        self.lengths: list[list[int]] = []  # of each row, after each column of the batch

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self.lengths[0]) if self.rows else 0

    def reorder_cache(self, beam_idx: Any) -> None:
        chosen = beam_idx.tolist()
        self.rows = [
            self.rows[row] if chosen.index(row) == n else self.rows[row].copy()
            for n, row in enumerate(chosen)
        ]
        self.lengths = [list(self.lengths[row]) for row in chosen]

    def crop(self, columns: int) -> None:
        """Keep so many, or drop so many if the number is not positive."""
        self.keep(columns if columns > 0 else max(self.get_seq_length() + columns, 0))

    def keep(self, columns: int) -> None:
        for row, lengths in zip(self.rows, self.lengths, strict=True):
            del lengths[columns:]
            row.length = lengths[-1] if lengths else 0


class Generator(transformers.PreTrainedModel, transformers.GenerationMixin):
    main_input_name = "input_ids"
    device, dtype = torch.device("cpu"), torch.float32  # it has no parameter to tell them by

    def __init__(self, decoder: Decoder) -> None:
        _, positions, vocabulary, settings = decoder.traces
        sizes: dict[str, Any] = {"max_position_embeddings": positions, "vocab_size": vocabulary}
        super().__init__(transformers.PreTrainedConfig(**sizes))
        settings = settings | {"cache_implementation": None}
        self.decoder, self.generation_config = decoder, transformers.GenerationConfig(**settings)

    def continued(self, *args: Any, **options: Any) -> Any:
        for name in _UNKNOWN:
            if options.get(name) not in (None, False):
                raise InputError(f"A compiled network generates without {name}. Use the module.")
        given = [options.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((each for each in given if each is not None), Contexts())
        if not isinstance(cache, Contexts):
            raise InputError("A compiled network continues only from a cache that it returned.")
        needs_torch = self.decoder.needs_torch or options.get("assistant_model") is not None
        with contextlib.nullcontext() if needs_torch else torch_on_this_thread():
            return self.generate(*args, **options | {_CACHE: cache, "use_cache": True})

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Contexts | None = None,
        past_key_values: Contexts | None = None,
        logits_to_keep: int = 1,
        **_: Any,
    ) -> Any:
        cache, (samples, times) = past_key_values if cache is None else cache, input_ids.shape
        assert cache is not None
        if not cache.rows:
            cache.rows = [self.decoder.new_context() for _ in range(samples)]
            cache.lengths = [[] for _ in range(samples)]
        if len(cache.rows) != samples:
            raise InputError(f"The cache has {len(cache.rows)} rows, and the batch {samples}.")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask[:, -times:]
        places = (
            [None] * samples if position_ids is None else position_ids.expand(samples, -1).tolist()
        )
        rows = zip(
            cache.rows, cache.lengths, input_ids.tolist(), mask.tolist(), places, strict=True
        )
        columns = cache.get_seq_length()
        try:
            logits = [self._row(*row, logits_to_keep) for row in rows]
        except BaseException:  # also Ctrl-C: the caller may go on with a cache that it gave
            cache.keep(columns)
            raise
        fields: dict[str, Any] = {"logits": torch.stack(logits), _CACHE: cache}
        return CausalLMOutputWithPast(**fields)

    def _row(
        self,
        context: Context,
        lengths: list[int],
        ids: list[int],
        mask: list[int],
        places: list[int] | None,
        kept: int,
    ) -> Tensor:
        """Give the logits after each of the last `kept` tokens."""
        if not mask or not all(mask[-kept:]):
            raise InputError(
                "A prompt is empty, or ends in padding. Pad on the left, as with "
                "tokenizer(..., padding=True, padding_side='left')."
            )
        counts = list(accumulate(map(bool, mask), initial=context.length))
        ids, places = (list(compress(each, mask)) for each in (ids, places or counts))
        ends = range(len(ids) - kept + 1, len(ids) + 1)
        logits = [
            self.decoder.extend(context, ids[start:stop], places[start:stop])
            for start, stop in pairwise([0, *ends])
        ]
        lengths += counts[1:]
        return torch.stack(logits)
