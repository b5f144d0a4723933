"""Sequitur (Nevill-Manning and Witten, 1997): a grammar whose rules are a sequence's repeats.

It appends one symbol at a time, and restores two invariants. No pair of neighbours occurs twice:
a repeat becomes a rule. And every rule is used twice: one that is not is written out again.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Name:
    """A symbol that stands for a rule."""

    number: int

    def __str__(self) -> str:
        return f"R{self.number}"


START = Name(0)


@dataclass(frozen=True)
class Grammar:
    """Rules, each after the rules that it uses, so that `START` is the last."""

    rules: dict[Name, tuple[Any, ...]]

    def expansion(self, symbol: Any = START) -> tuple[Any, ...]:
        if not isinstance(symbol, Name):
            return (symbol,)
        return tuple(leaf for part in self.rules[symbol] for leaf in self.expansion(part))

    def frequencies(self) -> Counter[Any]:
        """How often each rule and each leaf occurs in the whole sequence."""
        counts = Counter[Any]({START: 1})
        for name, body in reversed(self.rules.items()):
            for part in body:
                counts[part] += counts[name]
        return counts


def sequitur(sequence: Iterable[Hashable]) -> Grammar:
    builder = _Builder()
    for symbol in sequence:
        builder.append(symbol)
    return builder.grammar()


class _Link:
    """One place in a rule's body. The body is a ring, closed by the rule itself."""

    def __init__(self, symbol: Any) -> None:
        self.symbol, self.before, self.after, self.is_live = symbol, self, self, True

    @property
    def pair(self) -> tuple[Any, Any] | None:
        is_end = isinstance(self, _Rule) or isinstance(self.after, _Rule)
        return (self.symbol, self.after.symbol) if self.is_live and not is_end else None


class _Rule(_Link):
    def __init__(self) -> None:
        super().__init__(None)
        self.uses: list[_Link] = []

    @property
    def body(self) -> list[_Link]:
        links = [self.after]
        while links[-1] is not self:
            links.append(links[-1].after)
        return links[:-1]


class _Builder:
    def __init__(self) -> None:
        self._start = _Rule()
        self._seen: dict[tuple[Any, Any], list[_Link]] = defaultdict(list)  # some may be stale
        self._unchecked: list[_Link] = []

    def append(self, symbol: Hashable) -> None:
        self._splice(self._start.before, [symbol], self._start)
        while self._unchecked:
            self._check(self._unchecked.pop())

    def grammar(self) -> Grammar:
        names, rules = {self._start: START}, {}

        def written(symbol: Any) -> Any:
            if (
                isinstance(symbol, _Rule)
                and names.setdefault(symbol, Name(len(names))) not in rules
            ):
                rules[names[symbol]] = tuple(written(link.symbol) for link in symbol.body)
            return names[symbol] if isinstance(symbol, _Rule) else symbol

        written(self._start)
        return Grammar(rules)

    def _check(self, link: _Link) -> None:
        if (pair := link.pair) is None:
            return
        others = [other for other in self._seen[pair] if other.pair == pair and other is not link]
        self._seen[pair] = [*others, link]
        # In "a a a" the two pairs overlap, and neither could be replaced without the other.
        if twin := next((x for x in others if x not in (link.before, link.after)), None):
            self._make_a_rule(twin, link, pair)

    def _make_a_rule(self, twin: _Link, link: _Link, pair: tuple[Any, Any]) -> None:
        whole = next((x for x in (twin, link) if self._is_a_whole_rule(x)), None)
        rule: Any = _Rule() if whole is None else whole.before
        if whole is None:
            self._splice(rule, pair, rule)
        for place in (twin, link):
            if place is not whole:
                self._splice(place.before, [rule], place.after.after)
        for part in pair:
            if isinstance(part, _Rule) and len(part.uses) == 1:
                (use,), body = part.uses, [inner.symbol for inner in part.body]
                self._splice(part, [], part)
                self._splice(use.before, body, use.after)

    def _is_a_whole_rule(self, link: _Link) -> bool:
        is_alone = link.before is link.after.after and isinstance(link.before, _Rule)
        return is_alone and link.before is not self._start

    def _splice(self, before: _Link, symbols: Iterable[Any], after: _Link) -> None:
        """Put these symbols in place of all that lies between two links."""
        old = before.after
        while old is not after:
            old.is_live = False
            if isinstance(old.symbol, _Rule):
                old.symbol.uses.remove(old)
            old = old.after
        links = [before, *map(_Link, symbols)]
        for link, following in zip(links, [*links[1:], after], strict=True):
            link.after, following.before = following, link
            if link is not before and isinstance(link.symbol, _Rule):
                link.symbol.uses.append(link)
        self._unchecked += reversed(links)
