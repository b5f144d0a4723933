"""Credit assignment: which inlining decisions earned which bytes.

A call that is not inlined keeps its two sides apart. So two compilations of one module differ in
connected components: groups of functions that owe their change in size to each other's decisions
and to no others. One pair of compilations thus gives dozens of experiments.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cocolab.mlgo.episodes import EVICTION, Episode
from cocolab.mlgo.llvm.channel import Question

Links = defaultdict[str, set[str]]


class Decision(NamedTuple):
    caller: str
    callee: str
    inlined: int


class Component(NamedTuple):
    functions: frozenset[str]
    growth: float  # of the cost, from the first compilation to the second


def caller_of(question: Question) -> str:
    """The function that a question is in. A mutually recursive group goes by its first."""
    return question.function.partition(", ")[0]


def decisions_of(episode: Episode) -> list[Decision]:
    return list(map(Decision, map(caller_of, episode.questions), episode.callees, episode.choices))


def copies(*episodes: Episode) -> Links:
    """For each function, those that its body went into."""
    found: Links = defaultdict(set)
    for episode in episodes:
        for caller, callee, inlined in decisions_of(episode):
            if inlined:
                found[callee].add(caller)
        for group in {question.function for question in episode.questions}:
            head, *others = group.split(", ")
            for other in others:  # which of them a call was in is not known
                _link(found, head, other)
    return found


def reachable(starts: Iterable[str], links: Links) -> frozenset[str]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = links[waiting.pop()] - found
        found |= new
        waiting += new
    return frozenset(found)


def components(first: Episode, second: Episode) -> list[Component]:
    if first.problem == EVICTION:  # registers are allocated for one function at a time
        groups = [frozenset([f]) for f in dict.fromkeys(q.function for q in first.questions)]
    else:
        groups = _groups(first, second)
    return [
        Component(group, sum(second.costs.get(f, 0) - first.costs.get(f, 0) for f in group))
        for group in groups
    ]


def _groups(first: Episode, second: Episode) -> list[frozenset[str]]:
    counts = Counter(decisions_of(first))
    counts.subtract(decisions_of(second))
    differing = [call for call, count in counts.items() if count]
    links: Links = defaultdict(set)
    for caller, callee, _ in differing:
        if (callee in first.costs) != (callee in second.costs):  # only one of them could drop it
            _link(links, caller, callee)
    copied = copies(first, second)
    changed = reachable((call.caller for call in differing), copied)
    for body in changed:
        for caller in copied[body]:
            _link(links, body, caller)

    groups, seen = [], set[str]()
    for function in sorted(changed):
        if function not in seen:
            groups.append(reachable([function], links))
            seen |= groups[-1]
    return groups


def _link(links: Links, one: str, other: str) -> None:
    links[one].add(other)
    links[other].add(one)
