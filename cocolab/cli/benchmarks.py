"""The commands that only time: `bench` and `ablation`."""

from typing import Annotated

import torch
from torch import Tensor, nn
from typer import Argument, Option

from cocolab.cli import arguments as option
from cocolab.cli import console, tables
from cocolab.cli.groups import (
    COMPILER,
    Given,
    RecipeChoice,
    flag_options,
    recipe_options,
    with_groups,
)
from cocolab.errors import InputError
from cocolab.explore.bench import rivals
from cocolab.explore.bench.ablation import ablate
from cocolab.explore.bench.benchmark import bench as race_runtimes
from cocolab.explore.bench.benchmark import entries_for
from cocolab.explore.study.settings import describe_recipe
from cocolab.pruning import Recipe, prune
from cocolab.support.cores import usable_cores
from cocolab.zoo import describe, load_model

MODELS, RECIPE = ["vgg16-convs", "resnet18"], Recipe(connectivity=3.6)

Shape = Annotated[
    str | None, Option(help="The input, such as 1,3,224,224. By default the network's own.")
]
Rounds = Annotated[int, Option(min=2, max=10_000, help="Turns for each contender.")]
TimedRecipe = Annotated[RecipeChoice, recipe_options(RECIPE)]


@with_groups
def bench(
    models: Annotated[
        list[str] | None, Argument(help="By default vgg16-convs and resnet18.")
    ] = None,
    weights: option.Weights = None,
    shape: Shape = None,
    threads: Annotated[
        list[int] | None, Option(help="Repeatable. By default 1, and all usable cores.")
    ] = None,
    rival: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(rivals.RIVALS)}. Repeatable. By default all installed but tvm."),
    ] = None,
    tvm_seconds: Annotated[
        int, Option(min=0, help="Adds tvm, tuned so long for each network and count of threads.")
    ] = 0,
    rounds: Rounds = 9,
    *,
    pruning: TimedRecipe,
    flags: Annotated[Given, COMPILER.without("threads")],
) -> None:
    """Time cocolab beside other runtimes, by default at patterns=8, connectivity=3.6."""
    chosen = pruning.recipe
    counts = [flags.pop("threads")] if "threads" in flags else []
    counts = sorted({*counts, *(threads or ())} or {1, usable_cores()})
    against = rival or rivals.installed()
    if tvm_seconds and "tvm" not in against:
        against = [*against, "tvm"]
    for name, runtime in () if rival else rivals.RIVALS.items():
        if not runtime.needs_tuning and (advice := runtime.missing()):
            console.complain("Warning", f"{name} is not timed. {advice}")
    for source in models or MODELS:
        network = load_model(source, weights=weights)
        example = example_for(network, shape)
        race = race_runtimes(
            rivals.Subject(
                prune(network, chosen, example=example, method="magnitude"), example, tvm_seconds
            ),
            ours=entries_for(flags),
            against=against,
            thread_counts=counts,
            rounds=rounds,
        )
        title, subject = describe(network).title, _describe(chosen, example)
        if flags.get("target") == "opencl":
            tables.show_device_race(title, subject, race, flags.get("precision", "float32"))
        else:
            tables.show_race(title, subject, race, flags.get("target", "host"))
        for (name, count), effort in race.efforts.items():
            console.say(f"{name} on {count} thread(s) {effort}")


@with_groups
def ablation(
    model: option.Model = "resnet18",
    weights: option.Weights = None,
    shape: Shape = None,
    tune: Annotated[float, Option(min=0, help="Seconds of tuning; 0 leaves its row out.")] = 30,
    rounds: Rounds = 9,
    *,
    pruning: TimedRecipe,
    flags: Annotated[Given, flag_options(threads=1, target="host").without("flag")],
) -> None:
    """Time the compiler's optimisations one on top of another, beside CSR and dense kernels."""
    chosen, threads = pruning.recipe, flags["threads"]
    if flags["target"] == "opencl":
        raise InputError(
            "The ablation counts the loads of the CPU's kernels. To turn an optimisation off on a "
            "device, run `cocolab bench --target opencl --flag reorder=false`."
        )
    network = load_model(model, weights=weights)
    example = example_for(network, shape)
    pruned = prune(network, chosen, example=example, method="magnitude")
    rows = ablate(pruned, example, tune=tune, rounds=rounds, flags=flags)
    subject = f"{_describe(chosen, example)}; {threads} thread(s)"
    tables.show_ablation(describe(network).title, subject, rows, flags["target"])


def _describe(recipe: Recipe, example: Tensor) -> str:
    kind = str(example.dtype).removeprefix("torch.")
    return f"{describe_recipe(recipe)}, by magnitude; {kind}{list(example.shape)}"


def example_for(network: nn.Module, text: str | None) -> Tensor:
    card, shape = describe(network), option.numbers("shape", text, int)
    if shape is None and card.input_shape is None:
        raise InputError(
            f"The input of {card.name} is not known. Give it, as in --shape 1,3,224,224."
        )
    shape, generator = shape or (1, *(card.input_shape or ())), torch.Generator().manual_seed(0)
    try:
        if card.tokenizer:  # every vocabulary has these ids, and all take the same time
            return torch.randint(2, shape, generator=generator)
        return torch.randn(shape, generator=generator)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"No input can have the shape {shape}: {error}") from error
