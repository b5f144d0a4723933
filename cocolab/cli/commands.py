"""`demo`, `run`, `bench` and `doctor`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from cocolab.cli import arguments as option
from cocolab.cli import tables
from cocolab.errors import FileError, InputError
from cocolab.explore import rivals
from cocolab.explore.bench import bench as race_runtimes
from cocolab.explore.doctor import run_checks
from cocolab.explore.job import run_job
from cocolab.explore.splits import Split, split_for_calibration
from cocolab.pruning import Recipe, prune
from cocolab.runtime.system import usable_cores
from cocolab.zoo import Preprocessing, describe, load_dataset, load_model

app = typer.Typer(
    help="Prune a network, compile it to SIMD kernels, and measure what that gains.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Weights = Annotated[Path | None, Option(help="A safetensors or torch checkpoint.")]
Save = Annotated[Path | None, Option(help="Write the compiled network to this .coco file.")]
Explain = Annotated[bool, Option("--explain", help="Also list each layer and its kernel.")]

DEMO_CONNECTIVITY = 2.0
BENCH_MODELS, BENCH_RECIPE = ["vgg16-convs", "resnet18"], Recipe(connectivity=3.6)


@app.command()
def demo(
    connectivity: option.Connectivity = DEMO_CONNECTIVITY,
    threads: option.Threads = None,
    save: Save = None,
    explain: Explain = False,
) -> None:
    """Do the whole job on the bundled network and pictures. Needs no download."""
    network, data = "fashion-vgg", "fashion-mnist-sample"
    run(network, data, connectivity=connectivity, threads=threads, save=save, explain=explain)


@app.command()
def run(
    model: Annotated[str, Argument(help="A zoo name, a hub id, or file.py:factory.")],
    data: Annotated[str, Option(help="What to score on: a name, a folder, a tar or an .npz.")],
    calibration: Annotated[
        str | None,
        Option(help="What to calibrate on. By default the data's train split, or a held-out part."),
    ] = None,
    weights: Weights = None,
    classes: Annotated[
        str | None, Option(help="Class names between commas, in the order of the outputs.")
    ] = None,
    save: Save = None,
    explain: Explain = False,
    recipe: option.RecipeFile = None,
    patterns: option.Patterns = None,
    entries: option.Entries = None,
    connectivity: option.Connectivity = None,
    pointwise: option.Pointwise = None,
    block: option.Block = None,
    method: option.Method = "calibrate",
    samples: option.Samples = None,
    threads: option.Threads = None,
    flag: option.FlagList = None,
    size: option.Size = None,
    resize: option.Resize = None,
    mean: option.Mean = None,
    deviation: option.Deviation = None,
    scale: option.Scale = None,
    channels: option.Channels = None,
) -> None:
    """Prune and compile a network, and print accuracy, FLOPs, bytes and latency for both."""
    ratios = {"entries": entries, "connectivity": connectivity, "pointwise": pointwise}
    chosen = option.recipe_from(recipe, Recipe(), patterns, block=block, **ratios)
    flags = option.flags_from(flag, threads)
    if save is not None and (save.is_dir() or not save.parent.is_dir()):
        raise FileError(f"Cannot write {save}: give a file name in a folder that exists.")
    network = load_model(model, weights=weights)
    card = describe(network)
    stated: dict[str, Any] = {
        "size": option.numbers("size", size, int),
        "resize": option.numbers("resize", resize, int),
        "mean": option.numbers("mean", mean, float),
        "deviation": option.numbers("deviation", deviation, float),
        "scale": scale,
        "channels": channels,
    }
    reading: dict[str, Any] = {
        "transform": _transform(card.preprocessing, stated),
        "classes": [name.strip() for name in classes.split(",")] if classes else None,
    }
    scored = load_dataset(data, **reading)
    split = Split(None, scored, "")
    if method == "calibrate":
        split = split_for_calibration(scored, data, calibration, **reading)
    pruning = {"method": method} | ({} if samples is None else {"samples": samples})
    report = run_job(
        network, chosen, split.scored, calibration=split.calibration, pruning=pruning, flags=flags
    )
    how = f"calibrated on {split.note}" if split.note else "by magnitude"
    tables.show_report(card.title, f"{tables.recipe_text(chosen)}, {how}", scored.name, report)
    if explain:
        tables.show_layers(report.compiled)
    if save is not None:
        report.compiled.save(save)
        tables.say(f"Saved {save} ({tables.quantity(save.stat().st_size, 'B')}).")


def _transform(own: Preprocessing | None, stated: dict[str, Any]) -> Preprocessing | None:
    if all(value is None for value in stated.values()):
        return own
    return Preprocessing.from_options(own, **stated)


@app.command()
def bench(
    models: Annotated[
        list[str] | None, Argument(help="By default vgg16-convs and resnet18.")
    ] = None,
    weights: Weights = None,
    shape: Annotated[
        str | None, Option(help="The input, such as 1,3,224,224. By default the network's own.")
    ] = None,
    threads: Annotated[
        list[int] | None, Option(help="Repeatable. By default 1, and all usable cores.")
    ] = None,
    rival: Annotated[
        list[str] | None,
        Option(help="torch, onnxruntime or openvino. Repeatable. By default all those installed."),
    ] = None,
    rounds: Annotated[int, Option(min=2, max=10_000, help="Turns for each runtime.")] = 9,
    recipe: option.RecipeFile = None,
    patterns: option.Patterns = None,
    entries: option.Entries = None,
    connectivity: option.Connectivity = None,
    pointwise: option.Pointwise = None,
    block: option.Block = None,
    flag: option.FlagList = None,
) -> None:
    """Time cocolab beside the dense runtimes, by default at patterns=8, connectivity=3.6."""
    ratios = {"entries": entries, "connectivity": connectivity, "pointwise": pointwise}
    chosen = option.recipe_from(recipe, BENCH_RECIPE, patterns, block=block, **ratios)
    flags = option.flags_from(flag, None)
    counts = [flags.pop("threads")] if "threads" in flags else []
    counts = sorted({*counts, *(threads or ())} or {1, usable_cores()})
    against = rival or [name for name in rivals.PACKAGES if rivals.is_installed(name)]
    if not rival and (missing := [name for name in rivals.PACKAGES if name not in against]):
        tables.complain("Warning", f"Not timed: {', '.join(missing)}. {rivals.HOW_TO_INSTALL}.")
    for source in models or BENCH_MODELS:
        network = load_model(source, weights=weights)
        card = describe(network)
        example = _example(source, option.numbers("shape", shape, int), card.input_shape)
        pruned = prune(network, chosen, example=example)
        results = race_runtimes(
            pruned, example, against=against, thread_counts=counts, rounds=rounds, flags=flags
        )
        subject = f"{tables.recipe_text(chosen)}, by magnitude; float32{list(example.shape)}"
        tables.show_race(card.title, subject, results, flags.get("target", "host"))


def _example(source: str, shape: Any, sample: tuple[int, ...] | None) -> torch.Tensor:
    if shape is None and sample is None:
        raise InputError(f"The input of {source} is not known. Give it, as in --shape 1,3,224,224.")
    try:
        return torch.randn(
            shape or (1, *(sample or ())), generator=torch.Generator().manual_seed(0)
        )
    except (RuntimeError, TypeError) as error:
        raise InputError(f"No input can have the shape {shape}: {error}") from error


@app.command()
def doctor() -> None:
    """Check this machine's kernels against torch."""
    checks = list(run_checks())
    tables.show_checks(checks)
    if not all(check.passed for check in checks):
        raise typer.Exit(1)
