"""The runtimes that generate, behind one interface."""

import time
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from cocolab import Compiled
from figures.generation.onnx_decoder import Product, cache_heads, decoder_of


class Run(NamedTuple):
    tokens: list[int]
    moments: np.ndarray  # seconds from the start to each token
    cache: Any  # kept, so that its memory can be measured


class Contender(Protocol):
    weight_bytes: int  # that each token reads

    def generate(self, prompt: Tensor, count: int) -> Run:
        """Choose so many tokens greedily. None stops the text."""

    def logits(self, text: Tensor, known: int) -> Tensor:
        """Give the logits for each token of the text that follows the first `known`."""


class _Stopwatch(list[float]):
    """A streamer of transformers. It gets the prompt first, and then each token."""

    def put(self, _: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class _ThroughTransformers:
    network: Any

    def _continued(self, prompt: Tensor, count: int, **options: Any) -> Any:
        options |= {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
        mask = torch.ones_like(prompt)[None]
        return self.network.generate(
            prompt[None], attention_mask=mask, max_new_tokens=count, **options
        )

    def generate(self, prompt: Tensor, count: int) -> Run:
        start, moments = time.perf_counter(), _Stopwatch()
        result = self._continued(prompt, count, streamer=moments)
        tokens = result.sequences[0, len(prompt) :].tolist()
        return Run(tokens, np.array(moments[1:]) - start, result)


class Torch(_ThroughTransformers):
    def __init__(self, model: Any) -> None:
        self.network, places = model, getattr(model.base_model, "wpe", torch.nn.Identity())
        is_tied = model.lm_head.weight is model.get_input_embeddings().weight
        unread = [*places.parameters(), *([] if is_tied else [model.get_input_embeddings().weight])]
        self.weight_bytes = sum(x.nbytes for x in model.parameters()) - sum(
            x.nbytes for x in unread
        )

    @torch.no_grad()
    def logits(self, text: Tensor, known: int) -> Tensor:
        return self.network(text[None, :-1], logits_to_keep=len(text) - known).logits[0]


class Cocolab(_ThroughTransformers):
    """Any compiled causal model, such as one from `accelerate`."""

    def __init__(self, network: Compiled) -> None:
        self.network, for_a_token = network, network._variants.decoder().builds[-1]
        plan, tables = for_a_token.plan, [x for x in for_a_token.rows if x.kernel == "gather"]
        held = sum(array.nbytes for array in (plan.constants, *plan.borrowed))
        self.weight_bytes = held - sum(table.bytes for table in tables)

    def logits(self, text: Tensor, known: int) -> Tensor:
        """They come from the plans that generate, which are made to follow the text."""

        def follow(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).index_fill_(1, text[ids.shape[1]], 1)

        options = {"logits_processor": [follow], "output_logits": True}
        return torch.cat(self._continued(text[:known], len(text) - known, **options).logits)


class OnnxRuntime:
    """Its loop does nothing but choose the largest logit."""

    def __init__(self, model: Any, product: Product, threads: int) -> None:
        (file, self.weight_bytes), options = decoder_of(model, product), ort.SessionOptions()
        options.intra_op_num_threads = threads
        self._session, self._config = ort.InferenceSession(file, options), model.config

    def _bound(self, room: int) -> tuple[Any, list[Any]]:
        """Bind each layer's cache as both input and output, so that it is written in place."""
        binding, (heads, features) = self._session.io_binding(), cache_heads(self._config)
        binding.bind_output("logits")
        cache = []
        for output in self._session.get_outputs()[1:]:
            zeros = np.zeros((1, heads, room, features), np.float32)
            cache.append(ort.OrtValue.ortvalue_from_numpy(zeros))
            binding.bind_ortvalue_input(output.name.removeprefix("new_"), cache[-1])
            binding.bind_ortvalue_output(output.name, cache[-1])
        return binding, cache

    def _extended(self, binding: Any, ids: list[int], length: int) -> np.ndarray:
        inputs = {
            "ids": np.array([ids]),
            "places": np.arange(length - len(ids), length)[None],
            "last": np.array([length - 1], np.int32),
            "length": np.array([length], np.int32),
        }
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()[0, 0]

    def generate(self, prompt: Tensor, count: int) -> Run:
        start, tokens, moments = time.perf_counter(), list[int](), []
        binding, cache = self._bound(len(prompt) + count)
        for length in range(len(prompt), len(prompt) + count):
            logits = self._extended(binding, tokens[-1:] or prompt.tolist(), length)
            tokens.append(int(logits.argmax()))
            moments.append(time.perf_counter() - start)
        return Run(tokens, np.array(moments), cache)

    def logits(self, text: Tensor, known: int) -> Tensor:
        (binding, _cache), ids = self._bound(len(text)), text.tolist()
        parts = [ids[:known], *([token] for token in ids[known:-1])]
        rows = [self._extended(binding, part, known + n).copy() for n, part in enumerate(parts)]
        return torch.from_numpy(np.stack(rows))
