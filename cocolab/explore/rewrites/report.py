"""Simplifies an ONNX file, and measures what that did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto

from cocolab.errors import InputError
from cocolab.explore.rewrites.examples import Example, example_of
from cocolab.explore.rewrites.replay import Change
from cocolab.graph import Graph
from cocolab.graph.graph import Rewrite
from cocolab.graph.onnx.loading import load_model
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.onnx.survey import every_node
from cocolab.graph.operators import UnforeseenShape
from cocolab.graph.simplifier import simplify
from cocolab.graph.to_onnx.export import as_model
from cocolab.graph.to_onnx.writing import save
from cocolab.support.files import refuse_to_overwrite, require_writable
from cocolab.support.torch_private import pytree

_ROUNDING = 1e-3  # of the largest output


@dataclass(frozen=True)
class Outcome:
    """What simplifying a file did, in pairs of before and after.

    `note` says on what inputs it was measured, or why it was not.
    """

    rewrites: Sequence[Rewrite]
    operators: tuple[Counter[str], Counter[str]]
    note: str = ""
    flops: tuple[int, int] | None = None
    change: Change | None = None


def operators_in(model: ModelProto) -> Counter[str]:
    """Count operators, also in branches and loops. A `Constant` is only a stored weight."""
    nodes = every_node(model.graph.node)
    return Counter(node.op_type for node in nodes if node.op_type != "Constant")


def simplify_file(source: Path, target: Path, *, check: bool, **options: Any) -> Outcome:
    """Write the simplified model, unless the check finds it changed. Options are `simplify`'s."""
    original = load_model(source)
    inputs = source, *_data_files(original, source.parent)
    require_writable(target, *inputs)
    refuse_to_overwrite(target.with_name(f"{target.name}.data"), *inputs)
    simplified = simplify(source, **options)
    model = as_model(simplified)
    outcome = Outcome(simplified.rewrites, (operators_in(original), operators_in(model)))
    if check:
        outcome = _checked(outcome, simplified, read_onnx(model))
        _require_only_rounding(outcome, target)
    save(model, target)
    return outcome


def _data_files(model: ModelProto, folder: Path) -> set[Path]:
    """The files that hold a model's external weights."""
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {folder / entry.value for entry in entries if entry.key == "location"}


def _require_only_rounding(outcome: Outcome, target: Path) -> None:
    change = outcome.change
    if change is None or not (change.non_finite or change.largest > _ROUNDING * change.scale):
        return
    how = f"by {change.largest:.2g}, where the largest is {change.scale:.2g}"
    if change.non_finite:
        how = "in where they are NaN or infinite"
    raise InputError(
        f"The outputs differ {how}, {outcome.note}. That is more than rounding, so {target} was "
        "not written. Leave rules out with --without, or give --no-check and check it on your own "
        "data."
    )


def _checked(outcome: Outcome, simplified: Graph, written: Graph) -> Outcome:
    assert simplified.traced is not None
    try:
        example = example_of(simplified.traced, None, None)
        wanted = _outputs(example.graph, example)
    except UnforeseenShape:
        raise
    except InputError as error:
        return replace(outcome, note=f"the original does not run on random inputs. {error}")
    written = written.bind(example.graph.input_types)
    return replace(
        outcome,
        note=f"on random inputs of {', '.join(map(str, written.input_types))}",
        flops=(example.graph.flops, written.flops),
        change=Change.between(wanted, _outputs(written, example)),
    )


def _outputs(graph: Graph, example: Example) -> list[torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for a graph that draws random numbers
        return pytree.tree_leaves(graph(*example.inputs.values()))
