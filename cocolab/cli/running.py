"""`cocolab run` and `cocolab demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cocolab.cli import arguments as option
from cocolab.cli import console, tables
from cocolab.cli.grids import named_function
from cocolab.cli.groups import (
    COMPILER,
    USUAL_METHOD,
    FlagOptions,
    Given,
    MethodOptions,
    RecipeChoice,
    RecipeOptions,
    Scheme,
    recipe_options,
    with_groups,
)
from cocolab.cli.loading import ReadingOptions, at_most, load_split
from cocolab.errors import InputError
from cocolab.explore.study.settings import Settings, describe_recipe, name_of_scheme
from cocolab.explore.study.study import Study, unless_busy
from cocolab.measure.timing import TURN_SECONDS
from cocolab.pruning import Recipe
from cocolab.support.files import require_writable
from cocolab.support.text import quantity
from cocolab.zoo import load_model

Save = Annotated[Path | None, Option(help="Write the compiled network to this .coco file.")]
Explain = Annotated[bool, Option("--explain", help="Also list each layer, its kernel and time.")]

DEMO_RECIPE, ROUNDS = Recipe(connectivity=2), 7
HOW = {"calibrate": "calibrated on {}", "admm": "trained on {}", "data-free": "with no data"}


@with_groups
def demo(
    pruning: Annotated[RecipeChoice, recipe_options(DEMO_RECIPE).only("connectivity")],
    flags: Annotated[Given, COMPILER.only("threads")],
    save: Save = None,
    explain: Explain = False,
) -> None:
    """Do the whole job on the bundled network and pictures. Needs no download."""
    given = {"connectivity": pruning.recipe.connectivity, **flags}
    run(model="fashion-vgg", data="fashion-mnist-sample", save=save, explain=explain, **given)


@with_groups
def run(
    model: option.Model,
    data: option.Data,
    calibration: option.Calibration = None,
    weights: option.Weights = None,
    scored: option.Scored = None,
    save: Save = None,
    explain: Explain = False,
    scheme: Scheme = None,
    *,
    pruning: RecipeOptions,
    fitting: MethodOptions,
    flags: FlagOptions,
    reading: ReadingOptions,
) -> None:
    """Prune and compile a network, and print accuracy, FLOPs, bytes and latency for both."""
    method = fitting.get("method", USUAL_METHOD)
    samples, epochs = fitting.get("samples"), fitting.get("epochs")
    chosen = named_function(scheme)
    settings = Settings(recipe=pruning.recipe, scheme=name_of_scheme(chosen), method=method)
    settings = settings.changed(flags)
    if epochs is not None and method != "admm":
        raise InputError(f"--epochs is for the method 'admm', not {method!r}.")
    if samples is not None and method not in ("calibrate", "data-free"):
        raise InputError(f"--samples is for 'calibrate' and 'data-free', not {method!r}.")
    policy = str(settings.flags.eviction)
    require_writable(save, model, weights, pruning.file, data, calibration, policy, scheme)
    network = load_model(model, weights=weights)
    split = load_split(network, data, calibration, reading, calibrates=settings.reads_data)
    study = Study(
        network,
        at_most(scored, split.scored),
        calibration=split.calibration,
        calibration_samples=samples,
        synthetic_samples=samples,
        epochs=epochs,
        scheme=chosen,
    )
    dense_score = study.dense_score  # data that does not suit should fail before the long part
    scores = dense_score, study.score(settings)
    latencies = unless_busy(lambda: study.latencies(settings, ROUNDS, TURN_SECONDS))
    how = HOW.get(method, f"by {method}").format(split.note)
    if settings.flags.precision == "int8":
        how += f"; int8, with ranges from {split.note}"
    what = describe_recipe(settings.recipe, settings.scheme, has_3x3=study.has_3x3)
    tables.show_run(study, settings, f"{what}, {how}", data, scores, latencies)
    if explain:
        tables.show_layers(study.compiled(settings))
    if save is not None:
        study.compile_to_save(study.pruned(settings), settings.flags).save(save)
        console.say(f"Saved {save} ({quantity(save.stat().st_size, 'B')}).")
