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
from typing import Any

import torch
from torch import nn

import cocolab
from cocolab.errors import CocolabWarning
from cocolab.explore.bench.rivals.desktop import in_onnxruntime
from cocolab.explore.bench.rivals.subject import Contender, digest_of
from cocolab.graph.pytorch.tracing import quietly
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import cpu_name, race
from cocolab.support.files import cache_folder, make_folder
from figures.networks.catalogue import NETWORKS, YOLOX_FILE, Example, network_of

THREADS = (1, 2)
SHARE, HIGHEST_RATE = 1 / 3, 12.0
PATTERNS_RATE = 9 / 4
OPSETS = (20,)
HEADINGS = (
    *("Network", "GFLOPs", "Rows in torch", "ONNX Runtime", "cocolab", "Lead"),
    *("Rate", "Work left", "cocolab, pruned", "Lead"),
)


def pruned_at(rate: float, network: nn.Module, example: Example) -> nn.Module:
    """Keep one weight in so many, in every layer that a recipe reaches by default."""
    recipe = cocolab.Recipe(connectivity=rate / PATTERNS_RATE, pointwise=rate)
    with warnings.catch_warnings(action="ignore", category=CocolabWarning):
        return cocolab.prune(network, recipe, example=example, method="magnitude")


def rate_for_a_third(network: nn.Module, example: Example, dense: int) -> float:
    """The rate that leaves a third of the FLOPs, or else the highest.

    Attention's products, heads and wide windows are not pruned, so what is left is `a + b / rate`.
    """
    rates = 1 / SHARE, HIGHEST_RATE
    most, least = (cocolab.flops(pruned_at(r, network, example), example) / dense for r in rates)
    between = max(0, SHARE - least) / (most - least)
    return 1 / (between / rates[0] + (1 - between) / rates[1])


def onnx_files(name: str, network: nn.Module, example: Example) -> Iterator[Path]:
    """The public file, or else torch's exports, which are kept for later runs."""
    if name == "yolox":
        yield Path(os.environ["COCOLAB_DATA"], YOLOX_FILE)
        return
    source = f"{network} {version('torch')} {version('transformers')}"
    digest = digest_of(source, [*network.state_dict().values(), *example])
    for opset in OPSETS:
        path = cache_folder("rivals") / f"{name}-{digest}-{opset}.onnx"
        if not path.exists():
            make_folder(path.parent)
            unfinished = path.with_suffix(".part")
            settings = {"opset_version": opset, "external_data": False, "verbose": False}
            with quietly():  # torch's newer exporter fails on a view in Swin's attention
                torch.onnx.export(network, example, unfinished, dynamo=name != "swin", **settings)
            unfinished.replace(path)
        yield path


def checked(who: str, runs: list[Contender], network: nn.Module, example: Example) -> dict:
    """The runs, by who makes them and on how many threads."""
    with torch.no_grad():
        wanted = network(*example)
    for run in runs:
        check_answer(who, run(), wanted)
    return {(who, threads): run for threads, run in zip(THREADS, runs, strict=True)}


def row_of(name: str, rounds: int) -> list[Any]:
    network, example = network_of(name)
    flops = cocolab.flops(network, example)
    rate = rate_for_a_third(network, example, flops)
    pruned = pruned_at(rate, network, example)
    contenders, in_torch, files = {}, 0, list(onnx_files(name, network, example))
    for file in files:
        sessions = [in_onnxruntime(file, example, threads) for threads in THREADS]
        contenders |= checked(file.name, sessions, network, example)
    for who, module in {"dense": network, "pruned": pruned}.items():
        fast = cocolab.compile(module, example, threads=THREADS[0])
        in_torch = max(in_torch, sum(fast.explain().kernel == "torch"))
        builds = [fast, *map(fast.with_threads, THREADS[1:])]
        contenders |= checked(who, [partial(each, *example) for each in builds], module, example)
    ms = {entry: timing.median for entry, timing in race(contenders, rounds).items()}
    rival = [min(ms[file.name, threads] for file in files) for threads in THREADS]

    def time_and_lead(who: str) -> list[str]:
        own = [ms[who, threads] for threads in THREADS]
        leads = (theirs / ours for theirs, ours in zip(rival, own, strict=True))
        return [times(own), " / ".join(f"{lead:.2f}x" for lead in leads)]

    left = cocolab.flops(pruned, example) / flops
    return [
        *(name, f"{flops / 1e9:.3g}", in_torch, times(rival), *time_and_lead("dense")),
        *(f"{rate:.1f}", f"{left:.0%}", *time_and_lead("pruned")),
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
