"""Print cocolab's speed beside every installed rival, and how it scales, as Markdown.

python -m figures.speed [rivals] [scaling] [--rounds 5] [--tune SECONDS] [--rival NAME]...
    [--input usual|batch|large] [--threads N]...
"""

import argparse
import math
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

import cocolab
from cocolab import Recipe
from cocolab.compiler import Compiled
from cocolab.compiler.variants import InParts
from cocolab.explore.bench import rivals
from cocolab.explore.bench.benchmark import OURS, Race, bench
from cocolab.explore.profile import roofs
from cocolab.kernels.targets import target_named
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import Timing, cpu_name, race
from cocolab.support.text import with_spread
from cocolab.tuning.records import without_records

CASES = (
    ("vgg16-convs", "`connectivity=3.6`", Recipe(connectivity=3.6)),
    ("resnet18", "`connectivity=3.6`", Recipe(connectivity=3.6)),
    ("resnet18", "patterns only", Recipe()),
    ("resnet50", "`connectivity=2, pointwise=4`", Recipe(connectivity=2, pointwise=4)),
    ("mobilenet-v2", "`patterns=None, pointwise=3`", Recipe(patterns=None, pointwise=3)),
    ("resnet50", "unpruned", None),
)
THREADS = (1, 2)
USUAL, BATCH, LARGE = (1, 3, 224, 224), (32, 3, 224, 224), (1, 3, 704, 704)  # 9.9x the pixels
INPUTS = {"usual": USUAL, "batch": BATCH, "large": LARGE}


def network(name: str, recipe: Recipe | None) -> nn.Module:
    model = cocolab.load_model(name)
    return (
        model
        if recipe is None
        else cocolab.prune(model, recipe, example=picture(USUAL), method="magnitude")
    )


def picture(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*headings: str) -> None:
    print_row(*headings)
    print("|---|---" + "|--:" * (len(headings) - 2) + "|")


def milliseconds(timing: Timing | None) -> str:
    return "not timed" if timing is None else with_spread(timing.median, timing.spread)


def beside_rivals(options: argparse.Namespace) -> None:
    against = options.rival or rivals.installed()
    targets = {OURS: "host"}
    shape, thread_counts = INPUTS[options.input], options.threads or THREADS
    if shape == USUAL and target_named("avx2").runs_here:
        targets["cocolab, AVX2"] = "avx2"
    print(", ".join(f"{name} {rivals.RIVALS[name].version}" for name in against))
    print(f"cocolab has `tune={options.tune:g}`.")
    peaks = dict.fromkeys(product(targets, thread_counts), 0.0)
    races, notes = [], []
    for name, _, recipe in CASES:
        for who, threads in peaks:  # again and again, as a busy host can hide half of it
            measured = peak_of(targets[who], threads, targets.values())
            peaks[who, threads] = max(peaks[who, threads], measured)
        found = bench(
            rivals.Subject(network(name, recipe), picture(shape)),
            ours={who: {"target": target, "tune": options.tune} for who, target in targets.items()},
            against=against,
            thread_counts=thread_counts,
            rounds=options.rounds,
        )
        races.append(found)
        notes += [f"{who} is not timed on {name}. {why}" for who, why in found.left_out.items()]
    for (name, threads), peak in peaks.items():
        print(f"- FMA peak of {name} on {threads} thread(s): {peak / 1e9:.0f} GFLOP/s")
    print()
    own = [heading for name in targets for heading in (name, "Beside the fastest", "Of peak")]
    print_headings("Network", "Recipe", "Threads", *against, *own)
    for (name, words, _), found in zip(CASES, races, strict=True):
        for threads in thread_counts:
            print_row(name, words, threads, *race_cells(found, threads, against, peaks))
    print("", *notes, sep="\n")


def peak_of(target: str, threads: int, measured: Iterable[str]) -> float:
    """Targets of one width share a peak, so a slow moment while one is measured does not count."""
    alike = (t for t in map(target_named, measured) if t.lanes == target_named(target).lanes)
    roofs.cache_clear()
    return max(roofs(each, threads).flops_per_second for each in alike)


def race_cells(
    found: Race, threads: int, against: list[str], peaks: dict[tuple[str, int], float]
) -> list[str]:
    timings = {r.runtime: r.timing for r in found.results if r.threads == threads}
    fastest = min((timings[name].median for name in against if name in timings), default=math.nan)
    cells = [milliseconds(timings.get(name)) for name in against]
    for name in (name for name in timings if name not in against):
        timing, flops = timings[name], found.networks[name, threads].explain().flops.sum()
        share = flops / (timing.median / 1e3) / peaks[name, threads]
        cells += [milliseconds(timing), f"{fastest / timing.median:.2f}x", f"{share:.0%}"]
    return cells


def scaling(options: argparse.Namespace) -> None:
    """cocolab alone. Growth is for each pixel, beside one picture of 224x224 in the same rounds."""
    print_headings(
        *("Network", "Recipe", "Input", "Time", "ns a pixel", "Growth"),
        *("Arena, MB", "Bytes a pixel", "Growth"),
    )
    for name, words, recipe in CASES if options.all_cases else (CASES[0], CASES[1], *CASES[3:5]):
        model, inputs = network(name, recipe), {s: picture(s) for s in (USUAL, BATCH, LARGE)}
        networks = {s: cocolab.compile(model, x, threads=1) for s, x in inputs.items()}
        for shape, x in inputs.items():
            ends = sorted({0, len(x) - 1})  # torch would take longer on them all than the race does
            check_answer(OURS, networks[shape](x)[ends], model(x[ends]))
        timings = race({s: partial(networks[s], x) for s, x in inputs.items()}, options.rounds)
        pixels = {shape: math.prod(shape) // shape[1] for shape in inputs}
        times = {shape: 1e6 * timings[shape].median / pixels[shape] for shape in inputs}
        sizes = {shape: arena_bytes(networks[shape]) / pixels[shape] for shape in inputs}
        for shape in inputs:
            time, size = times[shape], sizes[shape]
            print_row(
                *(name, words, "x".join(map(str, shape)), milliseconds(timings[shape])),
                *(
                    f"{time:.0f}",
                    f"{time / times[USUAL]:.2f}x",
                    f"{size * pixels[shape] / 1e6:.1f}",
                ),
                *(f"{size:.0f}", f"{size / sizes[USUAL]:.2f}x"),
            )
    print("\nOn one thread.\n")


def arena_bytes(compiled: Compiled) -> int:
    """Of the plans that really run: a batch may go through a smaller one, in parts."""
    runner = compiled._variants.runner(compiled._example)
    variants = {part for _, part in runner.parts} if isinstance(runner, InParts) else {runner}
    return sum(variant.build.plan.arena_bytes for variant in variants)


PARTS = {"rivals": beside_rivals, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="rivals or scaling; else both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", type=float, default=0, help="seconds, for each of our entries")
    parser.add_argument("--rival", action="append", choices=rivals.RIVALS, help="repeatable")
    parser.add_argument("--input", choices=INPUTS, default="usual", help="beside the rivals")
    parser.add_argument("--threads", type=int, action="append", help="repeatable")
    parser.add_argument("--all-cases", action="store_true", help="scale all six, and not four")
    options = parser.parse_args()
    if not set(options.parts) <= set(PARTS) or options.rounds < 2:
        parser.error(f"the parts are {' and '.join(PARTS)}, and there are at least 2 rounds")
    print(f"{cpu_name()}; milliseconds, the median of {options.rounds} rounds\n")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Loaded .* untrained")
    with torch.no_grad(), without_records():
        main()
