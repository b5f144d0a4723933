"""Taking results away: tables, figures, the compiled network, and the code that repeats it."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import safetensors.torch

from cocolab.explore.study.results import Results
from cocolab.explore.study.settings import FLAGS, OWN_SCHEME, USUAL_SCHEME, Settings
from cocolab.explore.study.study import Row, Study
from cocolab.explore.study.training_run import Trained, TrainingRun
from cocolab.explore.study.validation import size_of
from cocolab.lab import plots
from cocolab.lab.workbench.inside import Inside
from cocolab.lab.workbench.sources import Sources, is_name
from cocolab.pruning.recipe import FIELDS
from cocolab.support.files import make_folder, write_whole
from cocolab.support.plotting import save_figure
from cocolab.zoo.data.classes import as_typed

KINDS = {
    "csv": "CSV",
    "latex": "LaTeX",
    "figures": "Figures",
    "coco": ".coco file",
    "python": "Python",
}


def export(
    kind: str, folder: Path, history: Results, inside: Inside, layer: str, sources: Sources
) -> list[Path]:
    """Write new files into the folder, never over an earlier export."""
    _make(folder)
    study, settings = inside.study, inside.settings
    if kind == "figures":
        figures = {
            "accuracy-latency": history.figure(),
            "summary": _summary(study, settings, history.iloc[-1].to_dict()),
            "kernels": inside.kernels(layer),
            "profile": inside.profile(layer),
        }
        paths = [_unused(folder, name, ".pdf") for name in figures]
        for figure, path in zip(figures.values(), paths, strict=True):
            save_figure(figure, path)
        return paths
    if kind == "coco":
        path = _unused(folder, "network", ".coco")
        study.compiled_to_save(settings).save(path)
    elif kind == "python":
        path = _unused(folder, "reproduce", ".py")
        write_whole(path, python_for(study, settings, sources).encode())
    else:
        path = _unused(folder, "history", {"csv": ".csv", "latex": ".tex"}[kind])
        history.save(path)
    return [path]


def export_trained(folder: Path, training: TrainingRun, trained: Trained) -> list[Path]:
    """Write the trained weights, for `load_model` to take, and the compiled network."""
    _make(folder)
    weights, compiled = (_unused(folder, "trained", end) for end in (".safetensors", ".coco"))
    # Copies, since safetensors refuses tied weights.
    state = {key: value.contiguous().clone() for key, value in trained.network.state_dict().items()}
    write_whole(weights, safetensors.torch.save(state))
    training.study.compile(trained.network, training.settings, to_save=True).save(compiled)
    return [weights, compiled]


def _make(folder: Path) -> None:
    make_folder(folder)


def python_for(study: Study, settings: Settings, sources: Sources) -> str:
    """A script that repeats this setting.

    What was passed in as an object keeps the name of its argument. Text goes through `repr`.
    """
    unusual = settings.unusual()
    recipe = {name: repr(value) for name, value in unusual.items() if name in FIELDS}
    flags = {name: repr(value) for name, value in unusual.items() if name in FLAGS}
    if settings.spared:
        flags["float32"] = repr(settings.spared)
    lines = ["import torch", "", "import cocolab", "", *_loading(study, sources)]
    if (allocator := settings.flags.allocator) and allocator.source is None:
        lines.append("# As it was passed to bench.set: eviction")
        flags["eviction"] = "eviction"
    lines += [
        f"example = torch.zeros({list(study.example.shape)}, dtype={study.example.dtype})",
        f"recipe = cocolab.Recipe({_arguments(recipe)})",
        *(_applying(settings, flags) if settings.is_choice else _pruning(study, settings, flags)),
    ]
    if study.scorer.has_own_score:
        metric = {} if study.metric is None else {"metric": "metric"}
        lines.append(f"print(cocolab.evaluate({_arguments(metric, 'fast', 'data')}))")
    return "\n".join([*lines, "print(fast.explain().flops.sum())", ""])


def _applying(settings: Settings, flags: dict[str, str]) -> list[str]:
    chosen = {"recipe": "recipe", "precision": repr(settings.flags.precision)}
    chosen |= {"float32": repr(settings.spared)}
    options = {"choice": "choice"} | {n: value for n, value in flags.items() if n not in chosen}
    return [
        f"choice = cocolab.Choice({_arguments(chosen)})",
        f"result = cocolab.accelerate({_arguments(options, 'model', 'example', 'calibration')})",
        "pruned, fast = result.model, result.compiled",
    ]


def _pruning(study: Study, settings: Settings, flags: dict[str, str]) -> list[str]:
    options = {"method": repr(settings.method)}
    if settings.flags.precision == "int8":
        flags = flags | {"data": "calibration"}
    if settings.scheme != USUAL_SCHEME:
        options["scheme"] = "scheme" if settings.scheme == OWN_SCHEME else repr(settings.scheme)
    if study.pruning.get("scores") is not None:
        options["scores"] = "scores"
    if study.calibration is not None and settings.method != "data-free":
        options["data"] = "calibration"
    if settings.method == "calibrate" and study.calibration_samples:
        options["samples"] = repr(study.calibration_samples)
    return [
        f"pruned = cocolab.prune({_arguments(options, 'model', 'recipe')}, example=example)",
        f"fast = cocolab.compile({_arguments(flags, 'pruned', 'example')})",
    ]


def _loading(study: Study, sources: Sources) -> list[str]:
    def dataset(source: Any, *split: str, classes: Any = None) -> str:
        reading = ["model", repr(os.fspath(source))]
        if (preprocessing := sources.preprocessing) is not None:
            reading.append(repr(preprocessing) if is_name(preprocessing) else "preprocessing")
        given = {"transform": f"cocolab.zoo.preprocessing_for({', '.join(reading)})"}
        if classes is not None:
            given["classes"] = repr(as_typed(classes)) if is_name(classes) else "classes"
        return f"cocolab.load_dataset({_arguments(given, *map(repr, (os.fspath(source), *split)))})"

    lines = []
    if passed := [n for n, s in vars(sources).items() if s is not None and not is_name(s)]:
        lines.append(f"# As they were passed to the workbench: {', '.join(passed)}")
    if is_name(sources.model):
        weights = {"weights": repr(os.fspath(sources.weights))} if sources.weights else {}
        lines.append(
            f"model = cocolab.load_model({_arguments(weights, repr(os.fspath(sources.model)))})"
        )
    if is_name(sources.data):
        lines.append(f"data = {dataset(sources.data, classes=sources.classes)}.for_network(model)")
    held_out = getattr(study.calibration, "indices", None)
    found = sources.calibration is None or is_name(sources.calibration)  # not the user's Subset
    if is_name(sources.data) and found and isinstance(held_out, range):
        lines += [
            f"calibration = torch.utils.data.Subset(data, {held_out})",
            f"scored = [n for n in range(len(data)) if n % {held_out.step}]",
            "data = torch.utils.data.Subset(data, scored)",
        ]
    elif is_name(source := sources.data if sources.calibration is None else sources.calibration):
        split = filter(None, [getattr(study.calibration, "split", None)])
        lines.append(f"calibration = {dataset(source, *split)}.for_network(model, labelled=False)")
    if study.samples is not None and study.scorer.has_own_score:
        lines.append(
            f"data = next(cocolab.batches.batches(data, {study.samples}, limit={study.samples}))"
        )
    return lines


def _arguments(keywords: dict[str, str], *positional: str) -> str:
    return ", ".join([*positional, *(f"{name}={value}" for name, value in keywords.items())])


def _summary(study: Study, settings: Settings, row: Row) -> Any:
    dense = {**dataclasses.asdict(study.dense_score), **size_of(study.dense(settings.flags))}
    both = Results.of([{**row, **dense}, row])
    heading, quality = both.quality()
    columns = {heading: quality, "MFLOPs": both["flops"] / 1e6, "Size (kB)": both["bytes"] / 1e3}
    panels = {
        name: dict(zip(("dense", "pruned"), values, strict=True))
        for name, values in columns.items()
    }
    panels["Latency (ms)"] = {
        "dense,\ntorch": row["torch_latency_ms"],
        "dense,\ncocolab": row["dense_latency_ms"],
        "pruned": row["latency_ms"],
    }
    return plots.summary_figure(
        panels, f"{study.card.title}: {settings.describe(has_3x3=study.has_3x3)}"
    )


def _unused(folder: Path, stem: str, suffix: str) -> Path:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return next(folder / name for name in names if not (folder / name).exists())
