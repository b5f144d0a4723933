"""Runs a network's own Python on many batches in lockstep, and stops at each product by a weight.

Sequence models are calibrated this way and not on a graph. Their batches may differ in length,
nothing need be traced, and what follows the last layer of interest, such as a language model's
logits, is never computed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cocolab.pruning.calibration.eager import products
from cocolab.pruning.calibration.eager.coroutine import Coroutine
from cocolab.pruning.calibration.eager.products import Product
from cocolab.pruning.calibration.eager.recurrences import recurrence
from cocolab.pruning.inputs import Inputs, run
from cocolab.support.copying import true_copy
from cocolab.support.progress import checkpoint
from cocolab.support.torch_private import pytree, version_of

Products = tuple[Product, ...]  # of one weight: whole, or in thirds that have inputs of their own

READERS: dict[str, Callable[..., Any]] = {
    "linear": products.linear,
    "addmm": products.addmm,
    "winograd2d": products.winograd,
    "multi_head_attention_forward": products.attention,
    **dict.fromkeys(("conv1d", "conv2d"), products.convolution),
    **dict.fromkeys(("gru", "lstm", "rnn_tanh", "rnn_relu"), recurrence),
}
# These neither read nor copy a tensor's values. Dropout does nothing in eval mode.
HARMLESS = ("view", "transpose", "permute", "dropout", "size", "dim", "get")


class _Interceptor(TorchFunctionMode):
    """Calls `pause` for each product by one of the weights, before its output is used."""

    def __init__(self, weights: Collection[Tensor], pause: Callable[[Products], None]) -> None:
        super().__init__()
        self._weights, self._pause = {id(weight) for weight in weights}, pause
        self._waiting: Product | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name not in HARMLESS:
            self.settle(name, args)
        if name in READERS and self._weights & set(map(id, pytree.tree_leaves((args, kwargs)))):
            return READERS[name](self, func, *args, **kwargs)
        return func(*args, **kwargs)

    def inside(self, *thirds: Product) -> None:
        if id(thirds[0].weight) in self._weights:
            self._pause(thirds)

    def last(self, product: Product) -> Tensor:
        """Holds the pause back until the next call, which shows what becomes of the output."""
        if id(product.weight) in self._weights:
            self._waiting = product
        return product.output

    def settle(self, next_call: str = "", args: Sequence[Any] = ()) -> None:
        """Pauses for the product that was held back, and recomputes it if its weight changed."""
        product, self._waiting = self._waiting, None
        if product is None:
            return
        views = [arg for arg in args if _is_view(arg, product.output)]
        product.rectified = next_call == "relu" and bool(views)
        if next_call in ("add", "iadd", "radd") and len(views) == 1 and len(args) == 2:
            product.shortcut = _other_term(product.output, *args)
        version = version_of(product.weight)
        self._pause((product,))
        if version_of(product.weight) != version:
            product.output.copy_(product.apply())


def _is_view(value: Any, output: Tensor) -> bool:
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided
    return is_plain and (value.data_ptr(), value.numel()) == (output.data_ptr(), output.numel())


def _other_term(output: Tensor, left: Any, right: Any) -> Tensor | None:
    """The other term of a sum, with the reshaping that the output went through undone."""
    view, other = (left, right) if _is_view(left, output) else (right, left)
    if not isinstance(other, Tensor) or other.shape != view.shape:
        return None
    arranged = torch.empty_like(output)
    arranged.as_strided(view.shape, view.stride()).copy_(other)
    return arranged


def watch(
    model: nn.Module, weights: Collection[Tensor], inputs: Inputs, see: Callable[[Products], None]
) -> None:
    """Run the network, and show `see` each product by one of the weights."""
    with torch.no_grad():
        with _Interceptor(weights, see) as interceptor:
            run(model, inputs)
        interceptor.settle()


@contextmanager
def in_lockstep(
    model: nn.Module, weights: Collection[Tensor], batches: Sequence[Inputs]
) -> Iterator[Callable[[], list[Products | None]]]:
    """Gives a function that takes every batch to its next product. Weights may change between."""
    shared = [*model.parameters(), *model.buffers()]

    def advance(one: Coroutine[Products]) -> Products | None:
        checkpoint()
        return one.advance()

    with ExitStack() as stack:
        # A network may keep values on itself while it runs, so each run has its own modules.
        copies = (true_copy(model, shared) for _ in batches)
        works = (partial(watch, own, weights, x) for own, x in zip(copies, batches, strict=True))
        runs = [stack.enter_context(closing(Coroutine[Products](work))) for work in works]
        yield lambda: list(map(advance, runs))
