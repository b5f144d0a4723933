"""Print the speed of today's networks beside ONNX Runtime: dense, and with a third of their work.

    python -m figures.networks [NETWORK]... [--rounds 5]

All run in float32 at batch 1, and ONNX Runtime runs the dense network. Each answer is checked
against torch's.
"""

import argparse
import os
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.explore.bench.rivals.desktop import in_onnxruntime
from cocolab.explore.bench.rivals.subject import Contender, digest_of
from cocolab.graph import Graph, capture
from cocolab.graph.folding import fold_constants
from cocolab.graph.pytorch.tracing import quietly
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import cpu_name, race
from cocolab.support.files import cache_folder, make_folder
from figures.networks.catalogue import NETWORKS, YOLOX_FILE, Example, network_of

THREADS = (1, 2)
SHARE, HIGHEST_RATE = 1 / 3, 12.0
PATTERNS_RATE = 9 / 4
OPSETS = (20, 23)  # the second has attention and norms as single operators. The quicker counts
HEADINGS = (
    *("Network", "GFLOPs", "Rows in torch", "ONNX Runtime", "cocolab", "Lead"),
    *("Rate", "Work left", "cocolab, pruned", "Lead"),
)


class Form(NamedTuple):
    """A network with its trace. Tracing is slow, so a pruned form borrows the dense one's."""

    network: nn.Module
    graph: Graph
    example: Example

    @property
    def flops(self) -> int:
        """As `cocolab.flops` counts them."""
        return fold_constants(self.graph).flops

    def pruned(self, rate: float) -> "Form":
        """With one weight in so many, in every layer that a recipe reaches by default."""
        recipe = cocolab.Recipe(connectivity=rate / PATTERNS_RATE, pointwise=rate)
        with warnings.catch_warnings(action="ignore", category=CocolabWarning):
            network = cocolab.prune(self.network, recipe, example=self.example, method="magnitude")
        graph = self.graph.with_weights(network.state_dict()).bind_to(self.example)
        return Form(network, graph, self.example)


def rate_for_a_third(dense: Form) -> float:
    """The rate that leaves a third of the FLOPs, or else the highest.

    Attention's products, heads and wide windows are not pruned, so what is left is `a + b / rate`.
    """
    rates = 1 / SHARE, HIGHEST_RATE
    most, least = (dense.pruned(rate).flops for rate in rates)
    between = max(0, SHARE * dense.flops - least) / (most - least)
    return 1 / (between / rates[0] + (1 - between) / rates[1])


def onnx_files(name: str, network: nn.Module, example: Example) -> Iterator[Path]:
    """The public file, or else torch's exports, which are kept for later runs."""
    if name == "yolox":
        yield Path(os.environ["COCOLAB_DATA"], YOLOX_FILE)
        return
    source = f"{network} {version('torch')} {version('transformers')}"
    digest = digest_of(source, [*network.state_dict().values(), *example])
    is_traced = name == "swin"  # torch's newer exporter fails on a view in its attention
    for opset in OPSETS[: 1 if is_traced else None]:
        path = cache_folder("rivals") / f"{name}-{digest}-{opset}.onnx"
        if not path.exists():
            make_folder(path.parent)
            unfinished = path.with_suffix(".part")
            settings = {"opset_version": opset, "external_data": False, "verbose": False}
            with quietly():
                torch.onnx.export(network, example, unfinished, dynamo=not is_traced, **settings)
            unfinished.replace(path)
        yield path


def checked(who: str, runs: list[Contender], form: Form) -> dict[tuple[str, int], Contender]:
    """The runs, by who makes them and on how many threads."""
    with torch.no_grad():
        wanted = form.network(*form.example)
    for run in runs:
        check_answer(who, run(), wanted)
    return {(who, threads): run for threads, run in zip(THREADS, runs, strict=True)}


def row_of(name: str, rounds: int) -> list[Any]:
    network, example = network_of(name)
    dense = Form(network, capture(network, example), example)
    pruned = dense.pruned(rate := rate_for_a_third(dense))
    contenders, in_torch, files = {}, 0, list(onnx_files(name, network, example))
    for file in files:
        sessions = [in_onnxruntime(file, example, threads) for threads in THREADS]
        contenders |= checked(file.name, sessions, dense)
    for who, form in {"dense": dense, "pruned": pruned}.items():
        fast = cocolab.compile(form.graph, example, threads=THREADS[0])
        in_torch = max(in_torch, sum(fast.explain().kernel == "torch"))
        builds = [fast, *map(fast.with_threads, THREADS[1:])]
        contenders |= checked(who, [partial(each, *example) for each in builds], form)
    ms = {entry: timing.median for entry, timing in race(contenders, rounds).items()}
    rival = [min(ms[file.name, threads] for file in files) for threads in THREADS]

    def time_and_lead(who: str) -> list[str]:
        own = [ms[who, threads] for threads in THREADS]
        leads = (theirs / ours for theirs, ours in zip(rival, own, strict=True))
        return [times(own), " / ".join(f"{lead:.2f}x" for lead in leads)]

    return [
        *(name, f"{dense.flops / 1e9:.3g}", in_torch, times(rival), *time_and_lead("dense")),
        *(f"{rate:.1f}", f"{pruned.flops / dense.flops:.0%}", *time_and_lead("pruned")),
    ]


def times(ms: list[float]) -> str:
    return " / ".join(f"{each:.3g}" for each in ms)


def show(cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if unknown := [name for name in given.networks if name not in NETWORKS]:
        parser.error(f"there is no {unknown[0]!r}. Choose from {', '.join(NETWORKS)}.")
    print(f"{cpu_name()}. Milliseconds, on {' / '.join(map(str, THREADS))} threads.\n")
    show(HEADINGS)
    print("|---|" + "--:|" * (len(HEADINGS) - 1))
    for each in given.networks or NETWORKS:
        show(row_of(each, given.rounds))
