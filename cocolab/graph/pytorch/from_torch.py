"""Translates an exported torch program into a graph."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from cocolab.errors import InputError
from cocolab.graph import sizes
from cocolab.graph.calls import torch_calls
from cocolab.graph.calls.recurrences import TRUE_NAMES
from cocolab.graph.calls.torch_calls import GUARD
from cocolab.graph.graph import Graph
from cocolab.graph.inputs import Free, Input, free_names
from cocolab.graph.node import Node, Ref, TensorType
from cocolab.graph.pytorch.guards import dropped_guards
from cocolab.graph.pytorch.in_place import out_of_place_name
from cocolab.graph.pytorch.recomposing import recomposed
from cocolab.graph.signature import Arguments
from cocolab.support.torch_private import OpOverload, pytree, schema_of

_PYTHON_NAMES = {function: name for name, function in torch_calls.PYTHON_FUNCTIONS.items()}

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Min": sizes.smaller,
    "Max": sizes.larger,
}

# The same values, without a demand on how the input lies in memory.
_SYNONYMS = {
    "aten.view.default": ("aten.reshape.default", {"size": "shape"}),
    "aten._unsafe_view.default": ("aten.reshape.default", {"size": "shape"}),
    "aten.view_as.default": ("aten.reshape_as.default", {}),
    "aten._adaptive_avg_pool2d.default": ("aten.adaptive_avg_pool2d.default", {}),
    # Any values will do for these, and a file may not ask for memory that was never written.
    "aten.empty_like.default": ("aten.zeros_like.default", {}),
    "aten.new_empty.default": ("aten.new_zeros.default", {}),
    **{stand_in: (op, {}) for stand_in, op in TRUE_NAMES.items()},
}


def import_program(program: Any, arguments: Arguments) -> Graph:
    """The program's graph. Conditions that it keeps as Python source are the caller's concern."""
    _refuse_state(program)
    leaves, nesting = pytree.tree_flatten(arguments)
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = {}
    given: list[Any] = []
    constants, inputs = {}, []
    tied: dict[Any, str] = {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            tensor = stored[spec.target].detach()
            values[node] = Ref(tied.setdefault(_place_of(tensor), spec.target))
            # What is not in the state may lie outside the module, and so was not copied with it.
            constants[spec.target] = tensor if spec.target in program.state_dict else tensor.clone()
            continue
        values[node] = leaves[len(given)]
        if isinstance(values[node], Tensor):
            values[node] = Ref(f"%{node.name}")
            inputs.append(_input(node, program.range_constraints))
        given.append(values[node])

    nodes = {node.name: node for node in dropped_guards(program, inputs)}
    if any(torch_calls.reads_memory(str(node.target)) for node in program.graph.nodes):
        if any(str(node.target) in TRUE_NAMES for node in program.graph.nodes):
            raise InputError("A network with a recurrent layer cannot also use as_strided.")
        for node in placeholders:  # the caller's input may lie otherwise than the traced one
            if isinstance(values[node], Ref) and values[node].name not in constants:
                order = {"self": values[node], "memory_format": torch.contiguous_format}
                values[node] = Ref(f"%{node.name}.contiguous")
                nodes[values[node].name] = Node.call(values[node].name, "aten.clone.default", order)
    for node in program.graph.nodes:
        if node.op == "call_function":
            values[node] = Ref(f"%{node.name}")
            nodes[values[node].name] = recomposed(_call(node, values), nodes)
            nodes |= {guard.name: guard for guard in _squeeze_guards(node, values)}
        elif node.op == "get_attr":
            values[node] = None  # a nested graph; the call that takes it is refused

    outputs = fx.map_arg(program.graph.output_node().args[0], values.__getitem__)
    specs = zip(outputs, program.graph_signature.output_specs, strict=True)
    returned = [value for value, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    result = pytree.tree_unflatten(returned, program.call_spec.out_spec)
    signature, symbols = pytree.tree_unflatten(given, nesting), set(free_names(inputs))
    calls = (node for node in program.graph.nodes if node.op == "call_function" and symbols)
    types = {values[node].name: _type(node, symbols) for node in calls}
    return Graph(tuple(inputs), [], constants, signature, result, types).rebuilt(nodes.values())


def _place_of(tensor: Tensor) -> Any:
    """Return a key for the tensor's memory, which is the same for tied weights."""
    if tensor.layout != torch.strided:
        return object()
    return tensor.data_ptr(), TensorType.of(tensor), tensor.stride(), tensor.is_conj()


def _type(node: fx.Node, symbols: set[str]) -> Any:
    """The result's type in the inputs' sizes, as export worked it out."""

    def formula(expression: Any) -> sizes.Dim:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and str(expression) in symbols:
            return sizes.symbol(str(expression))
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return sizes.product([formula(expression.base)] * int(expression.exp))
        if (function := _ON_SIZES.get(type(expression).__name__)) is None:
            return sizes.unknown(str(expression))
        return functools.reduce(function, map(formula, expression.args))

    def of_tensor(tensor: Tensor) -> TensorType:
        sides = (s.node.expr if isinstance(s, torch.SymInt) else s for s in tensor.shape)
        return TensorType(tuple(s if type(s) is int else formula(s) for s in sides), tensor.dtype)

    example = node.meta.get("val")
    try:
        return (
            pytree.tree_map(of_tensor, example) if torch_calls.result_is_tensors(example) else None
        )
    except sizes.Undecided:
        return None


def _refuse_state(program: Any) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise InputError(f"The network changes {spec.target!r} when it runs; pass state in.")


def _input(node: fx.Node, ranges: Any) -> Input:
    def side(size: int | torch.SymInt) -> int | Free:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        symbol = size.node.expr
        least, most = ranges[symbol].lower, ranges[symbol].upper
        return Free(str(symbol), int(least), int(most) if most.is_Integer else None)

    example = node.meta["val"]
    return Input(f"%{node.name}", tuple(map(side, example.shape)), example.dtype)


def _call(node: fx.Node, values: dict[fx.Node, Any]) -> Node:
    args, kwargs = _plain(fx.map_arg((node.args, node.kwargs), values.__getitem__))
    modules = list(node.meta.get("nn_module_stack", {}).values())
    name, layer = f"%{node.name}", modules[-1][0] if modules else ""
    if node.target in _PYTHON_NAMES:
        return Node.call(name, _PYTHON_NAMES[node.target], {"args": args}, layer)
    if not isinstance(node.target, OpOverload):
        raise InputError(f"Layer {layer or node.name!r} calls {node.target}, which is no operator.")
    arguments = arguments_by_name(node.target, args, kwargs)
    op = out_of_place_name(node)
    if op == "cocolab.winograd2d.default":
        *operands, padding = arguments.values()
        reads = tuple(ref.name for ref in operands if ref is not None)
        return Node(name, "winograd2d", reads, {"padding": tuple(padding)}, layer)
    op, renamed = _SYNONYMS.get(op, (op, {}))
    return Node.call(name, op, {renamed.get(key, key): v for key, v in arguments.items()}, layer)


def arguments_by_name(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call of an operator, with the defaults filled in."""
    schema = schema_of(target).arguments
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    return defaults | dict(zip((a.name for a in schema), args, strict=False)) | kwargs


def _squeeze_guards(node: fx.Node, values: dict[fx.Node, Any]) -> Iterator[Node]:
    """Assert that no free size which `squeeze` was asked about is 1.

    Export never squeezes a free size, and the Python after it has seen that many dimensions.
    """
    if not str(node.target).startswith(("aten.squeeze.", "aten.squeeze_")):
        return
    source = node.all_input_nodes[0]
    shape, asked = source.meta["val"].shape, (*node.args[1:], node.kwargs.get("dim"))[0]
    for axis in range(len(shape)) if asked is None else pytree.tree_leaves(_plain(asked)):
        if shape and isinstance(shape[axis], torch.SymInt) and not shape[axis].node.expr.is_number:
            name = f"%{node.name}.{axis}"
            yield Node.call(name, "aten.sym_size.int", {"self": values[source], "dim": axis})
            yield Node.call(f"{name}.stays", "operator.ne", {"args": [Ref(name), 1]})
            yield Node.call(
                f"{name}.guard", GUARD, {"self": Ref(f"{name}.stays"), "assert_msg": ""}
            )


def _plain(value: Any) -> Any:
    """Ordinary lists and dicts for fx's immutable ones."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
