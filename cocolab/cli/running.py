"""`cocolab run` and `cocolab demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cocolab.cli import arguments as option
from cocolab.cli import console, tables
from cocolab.cli.loading import Reading, at_most, load_split
from cocolab.errors import InputError
from cocolab.explore.study.settings import Settings, describe_recipe
from cocolab.explore.study.study import Study, unless_busy
from cocolab.measure.timing import TURN_SECONDS
from cocolab.pruning import Recipe
from cocolab.support.files import require_writable
from cocolab.support.text import quantity
from cocolab.zoo import load_model

Save = Annotated[Path | None, Option(help="Write the compiled network to this .coco file.")]
Explain = Annotated[bool, Option("--explain", help="Also list each layer and its kernel.")]

DEMO_CONNECTIVITY, ROUNDS = 2.0, 7
HOW = {"calibrate": "calibrated on {}", "admm": "trained on {}", "data-free": "with no data"}


def demo(
    connectivity: option.Connectivity = DEMO_CONNECTIVITY,
    threads: option.Threads = None,
    save: Save = None,
    explain: Explain = False,
) -> None:
    """Do the whole job on the bundled network and pictures. Needs no download."""
    network, data = "fashion-vgg", "fashion-mnist-sample"
    run(network, data, connectivity=connectivity, threads=threads, save=save, explain=explain)


def run(
    model: option.Model,
    data: option.Data,
    calibration: option.Calibration = None,
    weights: option.Weights = None,
    classes: option.Classes = None,
    scored: option.Scored = None,
    save: Save = None,
    explain: Explain = False,
    recipe: option.RecipeFile = None,
    patterns: option.Patterns = None,
    entries: option.Entries = None,
    connectivity: option.Connectivity = None,
    pointwise: option.Pointwise = None,
    block: option.Block = None,
    allocation: option.Allocation = None,
    method: option.Method = "calibrate",
    samples: option.Samples = None,
    epochs: option.Epochs = None,
    threads: option.Threads = None,
    eviction: option.Eviction = None,
    flag: option.FlagList = None,
    preprocessing: option.Preprocessing = None,
    size: option.Size = None,
    resize: option.Resize = None,
    mean: option.Mean = None,
    deviation: option.Deviation = None,
    scale: option.Scale = None,
    channels: option.Channels = None,
) -> None:
    """Prune and compile a network, and print accuracy, FLOPs, bytes and latency for both."""
    ratios = {"entries": entries, "connectivity": connectivity, "pointwise": pointwise}
    chosen = option.recipe_from(
        recipe, Recipe(), patterns, block=block, allocation=allocation, **ratios
    )
    flags = option.flags_from(flag, threads, eviction)
    settings = Settings(recipe=chosen, method=method).changed(flags)
    if epochs is not None and method != "admm":
        raise InputError(f"--epochs is for the method 'admm', not {method!r}.")
    if samples is not None and method not in ("calibrate", "data-free"):
        raise InputError(f"--samples is for 'calibrate' and 'data-free', not {method!r}.")
    require_writable(save, model, weights, recipe, data, calibration, str(settings.flags.eviction))
    network = load_model(model, weights=weights)
    reading = Reading(classes, size, resize, mean, deviation, scale, channels, preprocessing)
    split = load_split(network, data, calibration, reading, calibrates=settings.reads_data)
    study = Study(
        network,
        at_most(scored, split.scored),
        calibration=split.calibration,
        calibration_samples=samples,
        synthetic_samples=samples,
        epochs=epochs,
    )
    dense_score = study.dense_score  # data that does not suit should fail before the long part
    scores = dense_score, study.score(settings)
    latencies = unless_busy(lambda: study.latencies(settings, ROUNDS, TURN_SECONDS))
    how = HOW.get(method, f"by {method}").format(split.note)
    if settings.flags.precision == "int8":
        how += f"; int8, with ranges from {split.note}"
    what = describe_recipe(chosen, has_3x3=study.has_3x3)
    tables.show_run(study, settings, f"{what}, {how}", data, scores, latencies)
    if explain:
        tables.show_layers(study.compiled(settings))
    if save is not None:
        study.compile_to_save(study.pruned(settings), settings.flags).save(save)
        console.say(f"Saved {save} ({quantity(save.stat().st_size, 'B')}).")
