"""Runs `torch.export` on a private copy of a module, leaving as many sizes free as asked."""

import contextlib
import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cocolab.errors import InputError
from cocolab.graph.from_torch import import_program
from cocolab.graph.graph import Graph
from cocolab.graph.in_place import without_hidden_writes
from cocolab.graph.modules import plain_copy, require_eval
from cocolab.graph.signature import Arguments, arguments_of

# Held while tracing or compiling, because torch.export and LLVM keep state in globals. A fork
# waits for it, so that no child inherits that state half changed.
EXCLUSIVE = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=EXCLUSIVE.acquire,
        after_in_parent=EXCLUSIVE.release,
        after_in_child=EXCLUSIVE._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Freedom(Enum):
    """Which dimensions of the inputs may differ from the example's. More is slower to trace."""

    NONE = 0
    BATCH = 1
    ALL = 2


def capture(module: nn.Module, example: Any) -> Graph:
    """The module's graph, bound to the example's shapes."""
    return trace(private_copy(module), arguments_of(example)).bind_to(example)


def private_copy(module: nn.Module) -> nn.Module:
    """A copy to trace: an export disturbs a module that is in use."""
    require_eval(module)
    with torch.inference_mode(False):  # export cannot take tensors that were made in that mode
        twin = plain_copy(module).cpu().eval()
        for tensor in twin.parameters():
            tensor.data = tensor.data.contiguous()
    return twin


def trace(module: nn.Module, arguments: Arguments, freedom: Freedom = Freedom.BATCH) -> Graph:
    """An unbound graph that shares the module's weights, with less freedom if it must."""
    with EXCLUSIVE, quietly(), torch.inference_mode(False), torch.no_grad():
        arguments = pytree.tree_map_only(
            Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), arguments
        )
        for level in range(freedom.value, 0, -1):
            with contextlib.suppress(Exception):  # whatever the cause, fewer free sizes may do
                return import_program(_export(module, arguments, Freedom(level)), arguments)
        try:
            program = _export(module, arguments, Freedom.NONE)
        except Exception as error:
            raise _diagnosis(module, arguments, error) from error
        return import_program(program, arguments)


def _export(module: nn.Module, arguments: Arguments, freedom: Freedom) -> Any:
    from torch.fx.experimental import _config as symbolic

    free: Any = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(arguments):
        if isinstance(tensor, Tensor) and tensor.ndim:
            axes = range(tensor.ndim if freedom is Freedom.ALL else freedom.value)
            free[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    # By default export assumes that a free size is never 1, and would miss `if batch == 1`.
    with symbolic.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(
            module,
            *arguments,
            dynamic_shapes=None if freedom is Freedom.NONE else free,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        return without_hidden_writes(program)


def _diagnosis(module: nn.Module, arguments: Arguments, error: Exception) -> InputError:
    """Tell a wrong example from a network that cannot be traced."""
    try:
        module(*arguments[0], **arguments[1])
    except Exception as cause:
        shapes = [list(t.shape) for t in pytree.tree_leaves(arguments) if isinstance(t, Tensor)]
        return InputError(f"The network cannot run on an input of shape {shapes}: {cause}")
    return InputError(
        "torch.export cannot trace the network; is there Python that depends on a tensor's "
        f"values? It said: {str(error).strip().partition(chr(10))[0]}"
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed export prints whole graphs and tracebacks, and its error says enough."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
