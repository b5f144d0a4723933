"""Applies rules until none fits.

It stops when a sweep with all rules fires none, and it always stops: a rule may fire only a number
of times that is linear in the graph's size, so even rules that undo each other run out.
"""

import itertools
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cocolab.errors import CocolabWarning
from cocolab.graph.dag import Dag, uncollected
from cocolab.graph.graph import Graph, Rewrite
from cocolab.graph.rewriting.formulas import formula
from cocolab.graph.rewriting.layouts import Layouts
from cocolab.graph.rewriting.rule import Rule
from cocolab.graph.sizes import Undecided
from cocolab.graph.value import Value

FIRINGS_FOR_EACH_NODE, SPARE_FIRINGS = 8, 256
_FEW_USERS = 2


@uncollected()
def rewrite(
    graph: Graph, rules: Sequence[Rule], *, fast_math: bool, limit: int | None = None
) -> Graph:
    """A bound graph at the rules' fixed point, or after the first `limit` firings."""
    engine = Engine(graph, rules, fast_math)
    fired = list(itertools.islice(engine.run(), limit))
    return replace(engine.dag.graph(graph), rewrites=[*graph.rewrites, *fired])


def _nodes(values: list[Value]) -> tuple[str, ...]:
    return tuple(value.name for value in values if value.op not in ("input", "constant"))


class Engine:
    def __init__(self, graph: Graph, rules: Sequence[Rule], fast_math: bool) -> None:
        self.dag, self.fast_math = Dag.of(graph), fast_math
        self.rules = [rule for rule in rules if rule.exact or fast_math]
        self._layouts = Layouts()
        self._firings: Counter[Rule] = Counter()
        self._most_firings = FIRINGS_FOR_EACH_NODE * len(graph.nodes) + SPARE_FIRINGS

    def run(self) -> Iterator[Rewrite]:
        # A user's pattern is written against the source, so it sees that before others change it.
        if first := [rule for rule in self.rules if not rule.built_in]:
            yield from self._to_fixed_point(first)
        yield from self._to_fixed_point(self.rules)

    def _to_fixed_point(self, rules: Sequence[Rule]) -> Iterator[Rewrite]:
        """Sweeps from the inputs and from the outputs take turns. The latter try every rule."""
        forwards = [rule for rule in rules if not rule.moves_back]
        while True:
            yield from self._sweep(self.dag.values(), forwards)
            firings = self._firings.total()
            yield from self._sweep(self.dag.values()[::-1], rules)
            if self._firings.total() == firings:
                return

    def _sweep(self, values: list[Value], rules: Sequence[Rule]) -> Iterator[Rewrite]:
        by_op: dict[str, list[Rule]] = {"input": [], "constant": []}
        pending = deque(values)
        visited: set[Value] = set()
        while pending:
            value = pending.popleft()
            visited.add(value)
            if value.op not in by_op:
                by_op[value.op] = [rule for rule in rules if rule.looks_at(value.op)]
            for rule in by_op[value.op] if value.users else ():
                if (fired := self._fire(rule, value)) is not None:
                    record, added, neighbours = fired
                    again = [neighbour for neighbour in neighbours if neighbour in visited]
                    pending.extendleft(reversed([*added, *again]))
                    yield record
                    break

    def _fire(self, rule: Rule, old: Value) -> tuple[Rewrite, list[Value], list[Value]] | None:
        """The record, the new values, and the old ones that deserve another look."""
        if self._firings[rule] >= self._most_firings:
            return None
        try:
            new = rule.apply(old)
        except Undecided:  # it would hold for some sizes only
            return None
        if new is None or new is old or not (rule.knows_better or new.type == old.type):
            return None
        exact = rule.exact and (rule.same_layout or self._layouts.keeps_bits(old, new))
        if not (exact or self.fast_math):
            return None
        self._count(rule)
        added = self.dag.adopt(new, self.dag.new_name(old.name), old.layer, old.position)
        removed = self.dag.replace(old, new)
        # Rules may now fit the readers of the new value, and those of a value that lost one.
        touched = [new, *(operand for value in removed for operand in value.operands)]
        neighbours = [user for v in touched if len(v.users) <= _FEW_USERS for user in v.users]
        texts = formula(old, set(removed)), formula(new, set(added))
        return Rewrite(rule.name, exact, *texts, _nodes(removed), _nodes(added)), added, neighbours

    def _count(self, rule: Rule) -> None:
        self._firings[rule] += 1
        if self._firings[rule] == self._most_firings:
            warnings.warn(
                f"The rule {rule.name!r} fired {self._most_firings} times and was switched off. "
                "Does it match its own result, or does another rule undo it?",
                CocolabWarning,
                stacklevel=2,
            )
