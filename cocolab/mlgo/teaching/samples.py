"""The two bundled samples, with their questions as plain dicts: from LLVM, or from a recording.

The recording is for systems without FIFOs. It has every way in which the inlining sample can be
answered, so any policy replays exactly. Of the eviction sample it has one way, LLVM's rule.
`python -m cocolab.mlgo.teaching.samples` makes it again, in a few minutes.
"""

import gzip
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from cocolab.errors import InputError
from cocolab.mlgo.corpus import Unit
from cocolab.mlgo.episodes import EVICTION, INLINING, play, ready_for
from cocolab.mlgo.heuristics import heuristic
from cocolab.mlgo.inputs import NAN_MEANS
from cocolab.mlgo.llvm.channel import Question
from cocolab.mlgo.teaching.games import RULES
from cocolab.support.files import write_whole

CALL_FEATURES = (
    *("cost_estimate", "callee_users", "callee_is_linkonce", "last_call_to_static_bonus"),
    *("nr_ctant_params", "callee_basic_block_count"),
)
SLOT_FEATURES = ("use_def_density", "nr_broken_hints", "weighed_reads_by_max", "liverange_size")
_RECORDING = Path(__file__).with_name("recording.json.gz")

CallFeatures = dict[str, int]
SlotFeatures = dict[int, dict[str, float]]  # the legal ones


class SampleEpisode(NamedTuple):
    questions: list[Any]
    answers: list[int]
    cost: float
    places: list[str]  # of each question, in words


def compiled(problem: str, policy: Callable[[Any], int] | None) -> SampleEpisode:
    """Compiles the sample by LLVM itself, whose heuristic decides if there is no policy."""
    plain = _call if problem == INLINING else _slots
    episode = play(problem, _sample(problem), policy and (lambda asked: policy(plain(asked))))
    places = [question.function for question in episode.questions]
    if problem == INLINING:
        places = [f"{a} into {b}" for a, b in zip(episode.callees, places, strict=True)]
    return SampleEpisode(list(map(plain, episode.questions)), episode.choices, episode.cost, places)


def replayed(problem: str, policy: Callable[[Any], int] | None) -> SampleEpisode:
    """What `compiled` gave when the recording was made."""
    recorded = recording()[problem]
    if policy is None:
        return SampleEpisode([], [], recorded["llvm"], [])
    questions, answers, places = list[Any](), list[int](), list[str]()
    while isinstance(found := recorded["after"].get(_key(answers)), list):
        place, asked = found
        questions.append(_unpacked(problem, asked))
        places.append(place)
        answers.append(int(policy(_unpacked(problem, asked))))
    if found is None:
        raise InputError(
            f"The recording does not say what follows the answers {answers}. Only LLVM can, and "
            "it needs FIFOs: Linux, macOS or WSL."
        )
    return SampleEpisode(questions, answers, found, places)


@cache
def recording() -> dict[str, Any]:
    """The recording. Under "after" it maps the answers so far to the next question or the cost."""
    return json.loads(gzip.decompress(_RECORDING.read_bytes()))


def record() -> None:
    by_rule = play(EVICTION, _sample(EVICTION), heuristic).choices
    episodes = {INLINING: _every_episode(), EVICTION: [compiled(EVICTION, following(by_rule))]}
    contents: dict[str, Any] = {"llvm_version": llvm.llvm_version_info[0]}
    for problem, plays in episodes.items():
        after: dict[str, Any] = {}
        for questions, answers, cost, places in plays:
            for n, asked in enumerate(questions):
                packed = list(asked.values()) if problem == INLINING else asked
                after[_key(answers[:n])] = [places[n], packed]
            after[_key(answers)] = cost
        contents[problem] = {"llvm": compiled(problem, None).cost, "after": after}
    text = json.dumps(contents, separators=(",", ":"))
    write_whole(_RECORDING, gzip.compress(text.encode(), mtime=0))


def following(answers: list[int]) -> Callable[[Any], int]:
    """A policy that gives these answers, and then zeros."""
    left = iter(answers)
    return lambda _: next(left, 0)


def _every_episode() -> list[SampleEpisode]:
    episodes, beginnings = [], [list[int]()]
    while beginnings:
        given = beginnings.pop()
        episodes.append(episode := compiled(INLINING, following(given)))
        beginnings += [[*episode.answers[:n], 1] for n in range(len(given), len(episode.answers))]
    return episodes


@cache
def _sample(problem: str) -> Unit:
    name = RULES[problem].sample
    return ready_for(problem, Unit("samples", name, "IR", _RECORDING.with_name(name).read_bytes()))


def _key(answers: list[int]) -> str:
    return " ".join(map(str, answers))


def _call(question: Question) -> CallFeatures:
    return {name: int(question.features[name]) for name in CALL_FEATURES}


def _slots(question: Question) -> SlotFeatures:
    rows = {name: np.nan_to_num(question.features[name], nan=NAN_MEANS) for name in SLOT_FEATURES}
    return {n: {name: float(row[n]) for name, row in rows.items()} for n in question.legal}


def _unpacked(problem: str, asked: Any) -> CallFeatures | SlotFeatures:
    if problem == INLINING:
        return dict(zip(CALL_FEATURES, asked, strict=True))
    return {int(slot): dict(features) for slot, features in asked.items()}


if __name__ == "__main__":
    record()
