"""Scores cocolab's networks and the rivals' int8, and times all of them in the same rounds."""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cocolab
from cocolab.compiler.calibration.samples import SAMPLES
from cocolab.explore.bench.benchmark import line_up
from cocolab.explore.bench.rivals import RIVALS, Subject, installed
from cocolab.explore.bench.rivals.subject import FirstOutput
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import race
from figures.headline.network import CALIBRATED_ON, Network, read_json, write_json
from figures.speed import THREADS

Answers = dict[str, Tensor]
DENSE, ROUNDED = "dense", "rounded"


class Score(NamedTuple):
    """Beside the dense network, in points or percent."""

    top1: float
    lost: float
    margin: float  # the standard error of what is lost
    agreement: float

    @classmethod
    def of(cls, found: Answers, dense: Answers) -> "Score":
        ours, theirs = found["logits"].argmax(1), dense["logits"].argmax(1)
        right, was_right = (100 * (x == dense["labels"]).double() for x in (ours, theirs))
        lost, same = was_right - right, 100 * (ours == theirs).double()
        margin = lost.std() / len(lost) ** 0.5
        return cls(*map(float, (right.mean(), lost.mean(), margin, same.mean())))


class Row(NamedTuple):
    """All that is known of a network. A rival is named with its precision, as `ncnn float32`."""

    name: str
    searches: dict[float, dict[str, Any]]  # by their drops
    scores: dict[str, Score]
    rounds: dict[int, dict[str, list[float]]]  # milliseconds, by threads and contender
    left_out: dict[str, str]


def chosen_at(drop: float) -> str:
    return f"drop={drop:g}"


def rivals_of(network: Network, precision: str) -> list[str]:
    # On ViT, LiteRT's int8 is slower than its float32, and far off.
    useless = ("litert", "vit", "int8")
    return [name for name in installed(precision) if (name, network.name, precision) != useless]


def subjects_of(network: Network) -> list[Subject]:
    """What the rivals run, in float32 and in int8."""
    model = network.model
    if hasattr(model, "set_attn_implementation"):
        # transformers' default exports with guards against NaN, which only slow or stop a rival.
        model = network.load()
        model.set_attn_implementation("eager")
        model = FirstOutput(model).eval()
    samples = network.pictures(CALIBRATED_ON, SAMPLES).inputs
    return [Subject(model, network.example.clone(), calibration=x) for x in (None, samples)]


def prepare(network: Network) -> None:
    subjects = subjects_of(network)
    for rival in rivals_of(network, "float32"):
        ready = line_up(subjects[0], ours={}, against=[rival], thread_counts=[1])
        say(f"{network.name}, {rival}: {ready.left_out.get(rival, 'converted')}")
    for who, score in reference_scores(network, lambda: subjects[1]).items():
        say(f"{network.name}, {who}: {score.top1:.1f}%")


def reference_scores(network: Network, in_int8: Callable[[], Subject]) -> dict[str, Score]:
    """The scores that need no search: the dense network's, and each rival's in int8."""

    def on(rival: str) -> Callable[[Tensor], Any]:
        subject = in_int8()
        contender = RIVALS[rival].load(subject, torch.get_num_threads())

        def run(picture: Tensor) -> Any:
            subject.example.copy_(picture)  # a rival reads whatever its example holds
            try:
                return contender()
            finally:
                subject.example.copy_(network.example)

        return run

    found = {DENSE: dense_answers(network)}
    for rival in rivals_of(network, "int8"):
        try:
            answers = network.answers(network.folder, f"{rival}-int8", partial(on, rival))
        except Exception as error:  # each runtime fails with errors of its own
            say(f"{rival} is not scored on {network.name} in int8. {error!r:.200}")
        else:
            found[f"{rival} int8"] = answers
    return {who: Score.of(answers, found[DENSE]) for who, answers in found.items()}


def dense_answers(network: Network) -> Answers:
    return network.answers(
        network.folder,
        DENSE,
        lambda: cocolab.compile(network.model, network.example, threads=torch.get_num_threads()),
    )


def raced(network: Network, rounds: int, *, again: bool) -> Row | None:
    results = map(read_json, sorted(network.folder.glob("drop-*/result.json")))
    if 1 not in (searches := {result["drop"]: result for result in results}):
        say(f"{network.name} is left out. Run `python -m figures.headline search {network.name}`.")
        return None
    files = {who: network.search_folder(1) / f"{who}.coco" for who in (DENSE, ROUNDED)}
    files |= {chosen_at(drop): network.search_folder(drop) / "chosen.coco" for drop in searches}
    files = {who: path for who, path in files.items() if path.exists()}
    subjects = cache(partial(subjects_of, network))

    scores = reference_scores(network, lambda: subjects()[1])
    for who, path in files.items():
        if who != DENSE:
            load = partial(cocolab.load, path, threads=torch.get_num_threads())
            answers = network.answers(path.parent, path.stem, load)
            scores[who] = Score.of(answers, dense_answers(network))

    # A race is kept until a file or a rival changes.
    entrants = [*installed(), *installed("int8"), *(p.stat().st_mtime for p in files.values())]
    times, left_out = {}, {}
    for threads in THREADS:
        kept = read_json(path := network.folder / f"race-on-{threads}.json")
        if again or not kept or kept["entrants"] != entrants:
            say(f"Racing {network.name} on {threads} thread(s)")
            kept = {"entrants": entrants, **one_race(network, subjects(), files, threads, rounds)}
            write_json(path, kept)
        times[threads] = kept["rounds"]
        left_out |= kept["left_out"]
    return Row(network.name, searches, scores, times, left_out)


def one_race(
    network: Network, subjects: list[Subject], files: dict[str, Path], threads: int, rounds: int
) -> dict[str, Any]:
    contenders, left_out = {}, {}
    for subject in subjects:
        precision = subject.precision
        ours = {who: {} for who in files if precision == "float32"}
        against = rivals_of(network, precision)
        ready = line_up(subject, ours=ours, against=against, thread_counts=[threads], sources=files)
        for (who, _), run in ready.contenders.items():
            contenders[who if who in ours else f"{who} {precision}"] = run
        left_out |= {f"{who} {precision}": why for who, why in ready.left_out.items()}
    # A file is checked against its own graph, so this shows that it holds the rivals' network.
    check_answer("the dense file", contenders[DENSE](), subjects[0].model(subjects[0].example))
    timings = race(contenders, rounds)
    return {"rounds": {who: list(t.rounds) for who, t in timings.items()}, "left_out": left_out}


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
