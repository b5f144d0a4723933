"""cocolab beside other runtimes: the same weights, threads and rounds, answers checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cocolab.compiler import Compiled, compile
from cocolab.errors import InputError
from cocolab.explore.bench.rivals import RIVALS, Contender, Subject, Tuned
from cocolab.explore.study.validation import check_in
from cocolab.measure.agreement import TOLERANCE, relative_error
from cocolab.measure.timing import Timing, race
from cocolab.support.options import refuse_unknown

OURS = "cocolab"
DENSE, ON_THE_CPU = "cocolab, dense kernels", "cocolab, CPU kernels"

Entry = tuple[str, int]  # a runtime and its threads


@dataclass(frozen=True)
class Result:
    runtime: str
    threads: int
    timing: Timing
    error: float  # beside torch's answer, as a share of its largest value


@dataclass(frozen=True)
class Race:
    results: list[Result]
    left_out: dict[str, str]  # the reason, for each rival that could not be timed
    networks: dict[Entry, Compiled]
    efforts: dict[Entry, str]  # the search that each tuned rival had


@dataclass(frozen=True)
class Lineup:
    """Contenders that have given torch's answer, and are ready to be timed."""

    contenders: dict[Entry, Contender]
    errors: dict[Entry, float]
    left_out: dict[str, str]
    networks: dict[Entry, Compiled]

    @property
    def efforts(self) -> dict[Entry, str]:
        runs = self.contenders.items()
        return {entry: run.effort for entry, run in runs if isinstance(run, Tuned)}


def entries_for(flags: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """cocolab's entries in a race, with their flags.

    On a device, it also races its own dense kernels there, and its kernels for the CPU.
    """
    if flags.get("target") != "opencl":
        return {OURS: flags}
    on_the_cpu = {**flags, "target": "host", "precision": "float32"}
    return {OURS: flags, DENSE: {**flags, "storage": "dense"}, ON_THE_CPU: on_the_cpu}


def bench(
    subject: Subject,
    *,
    ours: Mapping[str, Mapping[str, Any]],
    against: Sequence[str],
    thread_counts: Sequence[int],
    rounds: int,
) -> Race:
    """Time cocolab and its rivals, from input tensor to output, with conversions and transfers.

    `ours` gives a name and the compiler's flags for each of cocolab's own entries.
    """
    ready = line_up(subject, ours=ours, against=against, thread_counts=thread_counts)
    timings = race(ready.contenders, rounds, wall_only=uses_a_device(ours))
    entries = sorted(timings, key=lambda entry: entry[1])
    results = [Result(*entry, timings[entry], ready.errors[entry]) for entry in entries]
    return Race(results, ready.left_out, ready.networks, ready.efforts)


def uses_a_device(ours: Mapping[str, Mapping[str, Any]]) -> bool:
    return any(flags.get("target") == "opencl" for flags in ours.values())


def line_up(
    subject: Subject,
    *,
    ours: Mapping[str, Mapping[str, Any]],
    against: Sequence[str],
    thread_counts: Sequence[int],
) -> Lineup:
    refuse_unknown(against, RIVALS, "rival")
    for rival in against:
        if RIVALS[rival].needs_tuning and not subject.tuning_seconds > 0:
            raise InputError(
                f"{rival} is a rival only when tuned. Give it a budget, "
                f"as in `cocolab bench --rival {rival} --{rival}-seconds 600`."
            )
        if advice := RIVALS[rival].missing():
            raise InputError(f"{rival} is not installed. {advice}")
    model, example = subject.model, subject.example
    with torch.no_grad():
        wanted = model(example.clone())
    networks = {
        (name, threads): compile(model, example, **flags, threads=threads)
        for threads in thread_counts
        for name, flags in ours.items()
        if flags.get("target") != "opencl" or threads == thread_counts[0]  # a device has its own
    }
    contenders: dict[Entry, Contender] = {
        entry: partial(network, example) for entry, network in networks.items()
    }
    errors = {
        (name, threads): check_in(ours[name].get("precision", "float32"), name, run(), wanted)
        for (name, threads), run in contenders.items()
    }
    left_out = {}
    for rival in against:
        try:
            runs = {(rival, n): RIVALS[rival].load(subject, n) for n in thread_counts}
            errors |= {entry: relative_error(run(), wanted) for entry, run in runs.items()}
        except Exception as error:  # each runtime fails with errors of its own
            left_out[rival] = str(error).strip().partition("\n")[0] or repr(error)
            continue
        if (worst := max(errors[entry] for entry in runs)) > TOLERANCE:
            left_out[rival] = f"It differs from torch by {worst:.1e} of the largest output."
        else:
            contenders |= runs
    return Lineup(contenders, errors, left_out, networks)
