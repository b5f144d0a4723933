"""Takes a program that the user exported, with the dynamic dimensions that it declares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, SymIntArgument, TensorArgument

from cocolab.errors import InputError
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input
from cocolab.graph.node import Ref
from cocolab.graph.pytorch.from_torch import arguments_by_name, import_program
from cocolab.graph.pytorch.guards import written_guards
from cocolab.graph.pytorch.in_place import without_hidden_writes
from cocolab.graph.pytorch.tracing import tracing
from cocolab.support.torch_private import OpOverload, guard_code, pytree

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def import_exported(program: ExportedProgram) -> Graph:
    """An unbound graph with weights of its own, which takes the shapes that the program does."""
    _refuse_training(program)
    leaves = list(_examples(program))
    arguments = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    with tracing():
        graph = import_program(_without_writes(program), arguments)
        constants = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in graph.constants.items()
        }
    conditions = [*guard_code(program), *_ties(leaves)]
    guards = written_guards(conditions, _sources(program, graph))
    inputs = tuple(map(_from_one, graph.inputs))
    return replace(graph, inputs=inputs, nodes=[*guards, *graph.nodes], constants=constants)


def refuse_pt2(path: object) -> None:
    """Refuse a saved program. torch unpickles its parts, and evaluates its sizes as Python."""
    if str(path).lower().endswith(".pt2"):
        raise InputError(
            f"Opening {path} could run any code that it holds. If you trust it, give "
            "cocolab.compile or cocolab.simplify the program that torch.export.load(path) returns."
        )


def _refuse_training(program: ExportedProgram) -> None:
    graphs = (
        part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)
    )
    for node in (node for graph in graphs for node in graph.nodes):
        if not isinstance(node.target, OpOverload):
            continue
        given = arguments_by_name(node.target, node.args, node.kwargs)
        drops = given.get("train") and (given.get("p") or given.get("dropout"))
        if drops or (given.get("training") and given.get("running_mean") is not None):
            raise InputError(
                f"The program was exported in training mode, as its {node.name} shows. "
                "Call model.eval(), and export it again."
            )


def _without_writes(program: ExportedProgram) -> ExportedProgram:
    try:
        return without_hidden_writes(program)
    except Exception as error:  # torch raises several kinds
        raise InputError(
            f"The program writes in place, and torch cannot rewrite it: {error!s:.200}. "
            "Give the module itself."
        ) from error


def _examples(program: ExportedProgram) -> Iterator[Any]:
    """What the program was traced with: tensors without values, and constants."""
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        is_known = spec.kind in (InputKind.USER_INPUT, *_STORED)
        if not is_known or isinstance(spec.arg, SymIntArgument):
            raise InputError(f"The program's {node.name!r} is neither a tensor nor a constant.")
        is_tensor = isinstance(spec.arg, TensorArgument)
        if is_tensor and not node.meta["val"].is_cpu:
            raise InputError(f"The program's {node.name!r} is not on the CPU. Export it there.")
        if spec.kind == InputKind.USER_INPUT:
            yield node.meta["val"] if is_tensor else getattr(spec.arg, "value", None)


def _from_one(source: Input) -> Input:
    """torch lets a size be 1 unless a guard forbids it, though its ranges start at 2."""
    sides = (
        replace(side, least=1) if isinstance(side, Free) and side.least == 2 else side
        for side in source.shape or ()
    )
    return replace(source, shape=tuple(sides))


def _ties(leaves: Sequence[Any]) -> Iterator[str]:
    """Conditions for the sides that are derived from a dimension, as `2 * batch + 1` is."""
    sides: list[tuple[str, Any]] = [
        (f"L['flat_args'][{number}].size()[{axis}]", cast(Any, side).node.expr)
        for number, leaf in enumerate(leaves)
        for axis, side in enumerate(leaf.shape if isinstance(leaf, Tensor) else ())
        if isinstance(side, torch.SymInt) and not side.node.expr.is_number
    ]
    roots = {formula: place for place, formula in sides if formula.is_Symbol}
    for place, formula in sides:
        if formula.is_Symbol:
            continue
        root, *others = formula.free_symbols
        line = None if others else formula.as_poly(root)
        if line is None or line.degree() != 1:
            raise InputError(f"A size of the program's input is {formula}. Give it a Dim.")
        factor, offset = line.all_coeffs()
        value = roots.setdefault(root, f"(({place} - {offset}) // {factor})")
        yield f"{place} == {factor} * {value} + {offset}"


def _sources(program: ExportedProgram, graph: Graph) -> dict[str, Ref]:
    """The inputs, by each way in which torch's guards may spell them."""
    signature = program.module_call_graph[0].signature
    names = getattr(signature, "forward_arg_names", None) or ()
    spellings = {}
    for number, (path, leaf) in enumerate(pytree.tree_leaves_with_path(graph.signature)):
        group, place, *inner = cast(Any, path)
        name = place.key if group.idx else (*names[place.idx :], "")[0]
        stem, _, index = name.rpartition("_")  # `args_0` is one of `*args`
        starts = [f"[{name!r}]", f"['kwargs'][{name!r}]"]
        starts += [f"[{stem!r}][{index}]"] if index.isdecimal() else []
        spellings[f"L['flat_args'][{number}]"] = leaf
        spellings |= {f"L{start}{pytree.keystr(tuple(inner))}": leaf for start in starts}
    return {text: leaf for text, leaf in spellings.items() if isinstance(leaf, Ref)}
