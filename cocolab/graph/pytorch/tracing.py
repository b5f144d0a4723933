"""Runs `torch.export` on a private copy of a module, leaving as many sizes free as asked."""

import contextlib
import functools
import io
import itertools
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.errors import InputError
from cocolab.graph.graph import Graph
from cocolab.graph.hugging_face.models import leading_by_position, refuse_caches
from cocolab.graph.inputs import symbols_of
from cocolab.graph.metadata import metadata_of
from cocolab.graph.node import TensorType
from cocolab.graph.operators import is_random
from cocolab.graph.pytorch.agreement import Answer, agree, answer, fresh, with_noise
from cocolab.graph.pytorch.from_torch import import_program
from cocolab.graph.pytorch.guards import UNSTATED
from cocolab.graph.pytorch.in_place import without_hidden_writes
from cocolab.graph.pytorch.modules import declaring, plain_copy, require_eval, with_open_outputs
from cocolab.graph.pytorch.sequence_layers import (
    PACKED,
    choose_attention,
    exportable_layers,
    has_picture,
    reads_sequences,
)
from cocolab.graph.signature import Arguments, arguments_of, match
from cocolab.graph.to_module.module import GraphModule, graph_of, is_as_built
from cocolab.support import torch_private
from cocolab.support.copying import with_the_same_tensors
from cocolab.support.outputs import leaves_of_output
from cocolab.support.torch_private import pytree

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
    return trace(private_copy(module), arguments_of(example), Freedom.BATCH).bind_to(example)


def general_graph(module: nn.Module, example: Any = None) -> Graph:
    """An unbound graph with weights of its own. A module from a graph needs no example.

    That one then takes the shapes that its source declared, unless the example has another batch.
    """
    twin = private_copy(module)
    if is_as_built(twin):
        with contextlib.suppress(InputError):
            graph = graph_of(twin)
            if example is not None:
                symbols_of(graph.inputs, graph.types_in(example))
            return graph
    if example is None:
        which = "that has gained hooks or other layers " if isinstance(twin, GraphModule) else ""
        raise InputError(f"A module {which}can only be traced with an example of its input.")
    return trace(twin, arguments_of(example), Freedom.BATCH)


def private_copy(module: nn.Module) -> nn.Module:
    """A copy to trace: an export disturbs a module that is in use."""
    _refuse_torch_compile()
    require_eval(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("TorchScript cannot be traced. Give the module that it was made from.")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name!r} has no values yet. Load them, or run the network once.")
    with torch.inference_mode(False):  # export cannot take tensors that were made in that mode
        twin = plain_copy(module).cpu().eval()
        for tensor in twin.parameters():
            tensor.data = tensor.data.contiguous()
    return twin


def usual_freedom(module: nn.Module, types: Sequence[TensorType]) -> Freedom:
    """Choose the sizes to leave free: sequences vary in length, and pictures seldom in size."""
    return Freedom.ALL if reads_sequences(module) and not has_picture(types) else Freedom.BATCH


def trace(module: nn.Module, arguments: Arguments, freedom: Freedom | None = None) -> Graph:
    """An unbound graph that shares the module's weights, with less freedom if it must."""
    if is_as_built(module):  # it came from a graph, which knows more than an export could find
        return graph_of(module, arguments)
    _refuse_torch_compile()
    refuse_caches(arguments)
    if any(map(_is_packed, pytree.tree_leaves(arguments, is_leaf=_is_packed))):
        raise InputError(PACKED)
    arguments = leading_by_position(module, *arguments)
    tensors = (leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor))
    freedom = freedom or usual_freedom(module, list(map(TensorType.of, tensors)))
    with tracing() as said:
        graph = _freest(module, arguments, freedom)
        if any("assigned during export" in str(warning.message) for warning in said):
            _refuse_memory(module, arguments)
        return replace(graph, metadata=metadata_of(module))


def refuse_changes(module: nn.Module, graph: Graph, arguments: Arguments) -> None:
    """Refuse a module that its trace no longer fits. A copy shares its global variables."""
    probe = with_noise(arguments)
    with tracing():
        if _contradicts(graph, answer(graph, probe), _answer_of_module(module, probe)):
            raise InputError(
                "The network has changed since it was compiled, in something that it reads from "
                "outside itself, such as a global variable. Compile it again."
            )


@contextlib.contextmanager
def tracing() -> Iterator[list[warnings.WarningMessage]]:
    """Put torch in the state that an export needs, and collect its warnings."""
    with (
        EXCLUSIVE,
        torch_private.clearing_export_caches(),
        quietly() as said,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield said


def _contradicts(graph: Graph, found: Answer, expected: Answer) -> bool:
    comparable = bool(expected and found) and not any(map(is_random, graph.nodes))
    return comparable and not agree(expected, found, least_size=1)


def _refuse_torch_compile() -> None:
    """Refuse to export inside torch.compile, whose symbolic sizes that would spoil for good."""
    if torch_private.is_inside_torch_compile():
        raise InputError(
            "A network cannot be traced while torch.compile is tracing. To make cocolab its "
            "backend, write torch.compile(model, backend='cocolab')."
        )


def _is_packed(value: object) -> bool:
    return isinstance(value, nn.utils.rnn.PackedSequence)


def _freest(module: nn.Module, arguments: Arguments, freedom: Freedom) -> Graph:
    """The trace with the most free sizes that gives the module's answer on the example.

    Python can tell a free size from a number, as by `isinstance`, and export does not notice.
    """
    fixed = functools.cache(lambda: _fixed(module, arguments))
    if freedom is Freedom.NONE:
        return fixed()
    probe = with_noise(arguments)
    expected = functools.cache(lambda: _answer_of_module(module, probe))
    for graph in _free_traces(module, arguments, freedom):
        if agree(expected(), found := answer(graph, probe)):
            return graph
        if agree(answer(fixed(), probe), found):  # the free sizes are not the cause
            break
    else:
        graph, found = fixed(), answer(fixed(), probe)
    if _contradicts(graph, found, expected()):
        raise InputError(
            "The network's trace gives another answer than the network. Take out any Python that "
            "asks whether it is being traced, or that draws random numbers without torch."
        )
    return graph


def _free_traces(module: nn.Module, arguments: Arguments, freedom: Freedom) -> Iterator[Graph]:
    """Yield the traces that can be made and that take their own example, the freest first."""
    for level in range(freedom.value, 0, -1):
        try:
            graph = _imported(_export(module, arguments, Freedom(level)), arguments)
            # It may not hold for its own example, if a free size is 1 and broadcasts or squeezes.
            given = match(graph.signature, arguments)
            graph.bind([TensorType.of(given[source.name]) for source in graph.inputs])
        except Exception:  # whatever the cause, fewer free sizes may do
            continue
        yield graph


def _answer_of_module(module: nn.Module, arguments: Arguments) -> Answer:
    """Run a copy, as a call may leave state behind, by the routines that a trace records."""
    twin = plain_copy(module)
    with torch.compiler.set_stance("force_eager"), exportable_layers(), with_open_outputs(twin):
        return answer(twin, arguments)


def _fixed(module: nn.Module, arguments: Arguments) -> Graph:
    try:
        program = _export(module, arguments, Freedom.NONE)
    except InputError:
        raise
    except Exception as error:
        raise _diagnosis(module, fresh(arguments), error) from error
    return _imported(program, arguments)


def _imported(program: Any, arguments: Arguments) -> Graph:
    try:
        _refuse_unstated_conditions(program)
        return import_program(program, arguments)
    finally:
        torch_private.free_symbolic_sizes(program)


def _refuse_unstated_conditions(program: Any) -> None:
    free = [size for size in program.range_constraints if not size.is_number]
    if (free and torch_private.guard_code(program)) or not all(size.is_Symbol for size in free):
        raise InputError(UNSTATED)


def _refuse_memory(module: nn.Module, arguments: Arguments) -> None:
    """Refuse a network that keeps state in an attribute. A mere cache there is allowed."""
    twin, answers = plain_copy(module), []
    for _ in range(2):
        args, kwargs = fresh(arguments)
        with torch.random.fork_rng(devices=[]):
            leaves = leaves_of_output(twin(*args, **kwargs))
        answers.append([leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)])
    try:
        torch.testing.assert_close(answers[0], answers[1], equal_nan=True)
    except AssertionError:
        raise InputError(
            "The network keeps a tensor from one call to the next, and its answer changes with "
            "it; pass state in."
        ) from None


def _export(module: nn.Module, arguments: Arguments, freedom: Freedom) -> Any:
    """Run `torch.export`, with the sizes free that `freedom` names."""
    arguments = fresh(arguments)  # an export that fails leaves its inputs marked as free
    module = with_the_same_tensors(module)  # or what it keeps of a call would be fake tensors
    free: Any = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(arguments):
        if isinstance(tensor, Tensor) and tensor.ndim:
            axes = range(tensor.ndim if freedom is Freedom.ALL else freedom.value)
            free[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    with torch_private.sizes_may_be_one():
        with exportable_layers(), with_open_outputs(module), declaring(module, arguments[1]):
            program = torch.export.export(
                module,
                *arguments,
                dynamic_shapes=None if freedom is Freedom.NONE else free,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        choose_attention(program)
        return without_hidden_writes(program)


def _diagnosis(module: nn.Module, arguments: Arguments, error: Exception) -> InputError:
    """Tell a wrong example from a network that cannot be traced."""
    try:
        with with_open_outputs(module):
            result = module(*arguments[0], **arguments[1])
    except Exception as cause:
        shapes = [list(t.shape) for t in pytree.tree_leaves(arguments) if isinstance(t, Tensor)]
        return InputError(f"The network cannot run on an input of shape {shapes}: {cause}")
    for verb, tree in (("takes", arguments), ("returns", result)):
        for leaf in pytree.tree_leaves(tree):
            if not isinstance(leaf, Tensor | int | float | str | None):
                return InputError(
                    f"The network {verb} a {type(leaf).__name__}, which cannot be traced. Wrap it "
                    f"in a module that {verb} tensors, alone or in a tuple or a dict."
                )
    return InputError(
        "torch.export cannot trace the network; is there Python that depends on a tensor's "
        f"values? It said: {str(error).strip().partition(chr(10))[0]}"
    )


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Silence torch and collect its warnings. A failed export's error says enough."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(record=True, action="always") as said,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield said
    finally:
        logging.disable(level)
