"""Which inlining decisions earned which bytes.

A call that is not inlined keeps its two sides apart. So two compilations of one module differ in
islands: groups of functions that owe their change in size to each other's decisions and to no
others. One pair of compilations thus tells of dozens of experiments, and not of one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cocolab.mlgo.episodes import EVICTION, Episode
from cocolab.mlgo.llvm.channel import Question

Links = defaultdict[str, set[str]]


class Call(NamedTuple):
    caller: str
    callee: str
    inlined: int


class Island(NamedTuple):
    functions: frozenset[str]
    growth: float  # of the cost, from the first compilation to the second


def place_of(question: Question) -> str:
    """A group of mutually recursive functions goes by its first."""
    return question.function.partition(", ")[0]


def calls_of(episode: Episode) -> list[Call]:
    return list(map(Call, map(place_of, episode.questions), episode.callees, episode.choices))


def copies(*episodes: Episode) -> Links:
    """For each function, those that its body went into."""
    found: Links = defaultdict(set)
    for episode in episodes:
        for caller, callee, inlined in calls_of(episode):
            if inlined:
                found[callee].add(caller)
        for group in {question.function for question in episode.questions}:
            head, *others = group.split(", ")
            for other in others:  # which of them a call was in is not known
                _tie(found, head, other)
    return found


def reachable(starts: Iterable[str], links: Links) -> frozenset[str]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = links[waiting.pop()] - found
        found |= new
        waiting += new
    return frozenset(found)


def islands(first: Episode, second: Episode) -> list[Island]:
    if first.problem == EVICTION:  # registers are allocated for one function at a time
        groups = [frozenset([f]) for f in dict.fromkeys(q.function for q in first.questions)]
    else:
        groups = _groups(first, second)
    return [
        Island(group, sum(second.costs.get(f, 0) - first.costs.get(f, 0) for f in group))
        for group in groups
    ]


def _groups(first: Episode, second: Episode) -> list[frozenset[str]]:
    counts = Counter(calls_of(first))
    counts.subtract(calls_of(second))
    differing = [call for call, count in counts.items() if count]
    ties: Links = defaultdict(set)
    for caller, callee, _ in differing:
        if (callee in first.costs) != (callee in second.costs):  # only one of them could drop it
            _tie(ties, caller, callee)
    copied = copies(first, second)
    changed = reachable((call.caller for call in differing), copied)
    for body in changed:
        for caller in copied[body]:
            _tie(ties, body, caller)

    groups, seen = [], set[str]()
    for function in sorted(changed):
        if function not in seen:
            groups.append(reachable([function], ties))
            seen |= groups[-1]
    return groups


def _tie(links: Links, one: str, other: str) -> None:
    links[one].add(other)
    links[other].add(one)
