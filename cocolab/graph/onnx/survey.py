"""A look over a whole ONNX model before it is read: its opset, functions and operators."""

import copy
import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, ModelProto, NodeProto, inliner

from cocolab.errors import FormatError, InputError
from cocolab.graph.calls.onnx_calls import REFERENCES
from cocolab.graph.calls.onnx_schemas import DEFAULT_DOMAINS, NEWEST_OPSET, OLDEST_OPSET

MAX_NESTING = 16  # of branches and loops inside each other
MAX_INLINED_NODES = 1_000_000


def every_node(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """These nodes, and all those in their bodies."""
    if depth > MAX_NESTING:
        raise InputError(f"The model nests branches and loops more than {MAX_NESTING} deep.")
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from every_node(attribute.g.node, depth + 1)


def opset_of(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS]
    if not versions:
        raise FormatError("The model does not say which opset of ONNX it uses.")
    if not OLDEST_OPSET <= (opset := max(versions)) <= NEWEST_OPSET:
        remedy = "convert it with onnx.version_converter" if opset < OLDEST_OPSET else "update onnx"
        raise InputError(
            f"The model uses opset {opset}, and only {OLDEST_OPSET} to {NEWEST_OPSET} are "
            f"supported: {remedy}."
        )
    return opset


def check_operators(model: ModelProto) -> None:
    """Name all the operators that are missing at once, so that nobody finds them one by one."""
    missing = Counter(
        str(node.op_type) if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in every_node(model.graph.node)
        if node.domain not in DEFAULT_DOMAINS
        or (node.op_type not in REFERENCES and node.op_type != "Constant")
    )
    if missing:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise InputError(f"The model has operators that are not supported: {listed}.")


def inlined(model: ModelProto) -> ModelProto:
    """The model with each call of one of its own functions replaced by that function's nodes."""
    if not model.functions:
        return model
    if _inlined_size(model) > MAX_INLINED_NODES:
        raise InputError(f"The model's functions expand to over {MAX_INLINED_NODES:,} nodes.")
    if any(function.attribute_proto for function in model.functions):
        model = _with_defaults(model)
    try:
        return inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # onnx's C++ errors share no other base class
        raise FormatError(f"The model's functions cannot be inlined: {error}") from None


def _with_defaults(original: ModelProto) -> ModelProto:
    """A copy whose calls spell out their functions' default attributes, which the inliner drops."""
    model = copy.deepcopy(original)
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    omitted: set[str] = set()
    handed_on: set[str] = set()
    for owner in (model.graph, *model.functions):
        for node in every_node(owner.node):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                given = {attribute.name: attribute.ref_attr_name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
                omitted.update(name for name in function.attribute if name not in given)
                handed_on.update(given.get(a.name, "") for a in function.attribute_proto)
    if unclear := omitted & handed_on:
        raise InputError(
            f"Functions that hand on an attribute which was left out, {min(unclear)!r}, to one "
            "with a default for it are not supported."
        )
    return model


def _inlined_size(model: ModelProto) -> int:
    def callees(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in every_node(nodes)]

    calls = {(f.domain, f.name, f.overload): callees(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for function in graphlib.TopologicalSorter(calls).static_order():
            sizes[function] = 1 + sum(sizes[callee] for callee in calls.get(function, ()))
    except graphlib.CycleError as error:
        raise FormatError(f"The model's function {error.args[1][0][1]!r} calls itself.") from None
    return sum(sizes.get(callee, 1) for callee in callees(model.graph.node))
