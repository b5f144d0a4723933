"""A graph of `Value`s that can be changed in place, at a cost that is local."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from cocolab.graph.dataflow import AnyGraph, Dataflow
from cocolab.graph.node import Node, Ref, fill, map_attrs
from cocolab.graph.value import Value


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause Python's garbage collector.

    Nearly all that a pass makes stays alive, so Python's collector would search it in vain.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Dag:
    """A graph of values that rules change in place.

    Each value knows its users. The results are the operands of `end`, which keeps them alive.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.end = Value("end", (), {}, None)
        self.end.dag = self
        self.inputs: list[Value] = []
        self.opset: int | None = None
        self.memory: dict[Any, Any] = {}  # for rules that look beyond one node
        self._names = dict.fromkeys(taken, 0)

    @classmethod
    def of(cls, graph: Dataflow) -> "Dag":
        """Link the values of a bound graph, and change nothing."""
        dag = cls(graph.types)
        dag.opset = graph.opset
        values = dag.leaves(graph, [graph.types[source.name] for source in graph.inputs])
        for position, node in enumerate(graph.nodes, 1):
            kind = graph.types[node.name]
            if "." in node.op:
                value = Value.call(node.op, resolved(dict(node.attrs), values), kind)
            else:
                value = Value(node.op, [values[name] for name in node.inputs], node.attrs, kind)
            values[node.name] = value
            dag.adopt(value, node.name, node.layer, position)
        dag.finish([values[name] for name in (*graph.output_names, *graph.guard_names)])
        return dag

    def leaves(self, graph: Dataflow, types: Iterable[Any]) -> dict[str, Any]:
        """Take in the graph's inputs, which are of these types, and its constants."""
        values = {name: Value.constant(tensor, name) for name, tensor in graph.constants.items()}
        for source, kind in zip(graph.inputs, types, strict=True):
            values[source.name] = Value("input", (), {}, kind)
            self.inputs.append(values[source.name])
        for name, value in values.items():
            value.name, value.dag = name, self
        return values

    def adopt(self, root: Value, name: str, layer: str, position: int) -> list[Value]:
        """Take in all that is new in an expression, and list it, operands first."""
        fresh = list(in_order([root], lambda value: value.dag is None))
        for value in fresh:
            value.dag, value.position = self, position
            if value.is_constant:
                value.name = value.name or name.lstrip("%")
            else:
                value.name = name if value is root else self.new_name(name)
                value.layer = value.layer or layer
            self._link(value)
        return fresh

    def new_name(self, like: str) -> str:
        return unused_name(like, self._names)

    def finish(self, results: list[Value]) -> None:
        self.end.operands = results
        self._link(self.end)

    def replace(self, old: Value, new: Value) -> list[Value]:
        """Make every user of `old` read `new`. Gives the values that are dead because of it."""
        for user, times in old.users.items():
            user.operands = [new if operand is old else operand for operand in user.operands]
            new.users[user] = new.users.get(user, 0) + times
        old.users = {}
        dead = [old]
        for value in dead:  # it grows as we go
            for operand in dict.fromkeys(value.operands):
                del operand.users[value]
                if not operand.users:
                    dead.append(operand)
        return dead

    def values(self) -> list[Value]:
        """All that the results depend on, in the order of the source as far as possible."""
        live = sorted(in_order(self.end.operands), key=lambda value: value.position)
        return list(in_order(live))

    def graph(self, like: AnyGraph) -> AnyGraph:
        """A graph that is called as `like` is, and whose tensors stand where those of `like` do."""
        values, names = self.values(), {value: value.name for value in self.inputs}
        names |= {value: value.name for value in values if not value.is_constant}
        # A new constant inherits the name of the one that it was made from, if that one is gone.
        taken = dict.fromkeys(names.values(), 0)
        for value in sorted((v for v in values if v.is_constant), key=lambda v: v.position):
            names[value] = unused_name(value.name, taken)
        nodes: list[Node] = [
            value.as_node([names[operand] for operand in value.operands])
            for value in values
            if value.op not in ("input", "constant")
        ]
        results = iter(self.end.operands)
        return replace(
            like,
            nodes=nodes,
            constants={names[value]: value.tensor for value in values if value.is_constant},
            result=fill(like.result, lambda _: Ref(names[next(results)])),
            types={name: value.type for value, name in names.items()},
        )

    @staticmethod
    def _link(value: Value) -> None:
        for operand in value.operands:
            operand.users[value] = operand.users.get(value, 0) + 1


def unused_name(like: str, taken: dict[str, int]) -> str:
    """Take the name `like`, or else `like~1`, `like~2`... `taken` counts each stem's tries."""
    name, stem = like, like.rpartition("~")[0] or like
    while name in taken:
        taken[stem] = taken.get(stem, 0) + 1
        name = f"{stem}~{taken[stem]}"
    taken[name] = 0
    return name


def resolved(attrs: Any, values: dict[str, Any]) -> Any:
    return map_attrs(attrs, lambda leaf: values[leaf.name] if type(leaf) is Ref else leaf)


def in_order(
    roots: Iterable[Value], enters: Callable[[Value], bool] = lambda _: True
) -> Iterator[Value]:
    """Yield each value once, after its operands. It does not recurse, as graphs can be deep."""
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        parent, operands = stack[-1]
        for value in operands:
            if value not in seen and enters(value):
                seen.add(value)
                stack.append((value, iter(value.operands)))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent
