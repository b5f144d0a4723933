"""`sensitivity`: the table on which `allocation="global"` and `fit` decide."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from cocolab.calibration_data import as_samples
from cocolab.data_defaults import for_network
from cocolab.explore.study.splits import repeatable
from cocolab.graph.pytorch.modules import require_eval
from cocolab.pruning import Recipe
from cocolab.pruning.allocation.spreading import survey
from cocolab.pruning.inputs import example_from
from cocolab.pruning.planner import Planner
from cocolab.pruning.recipe import require_recipe

if TYPE_CHECKING:
    import pandas as pd


@torch.inference_mode(False)  # it goes backwards through the network
def sensitivity(
    model: nn.Module, recipe: Recipe, *, data: Any, scheme: str | None = None
) -> "pd.DataFrame":
    """The damage that pruning each layer alone would do, for the layers that the recipe reaches.

    There is a row for each `layer` and share of its weights `kept`, with its `flops` for one
    sample, the `damage`, and the `fields` that would ask for it in `Recipe.layers`. `scheme` is as
    for `prune`.
    """
    import pandas as pd  # which is slow, and so not imported with cocolab

    require_eval(model)
    data = repeatable(as_samples(for_network(data, model, labelled=False), model))
    require_recipe(recipe)
    recipe = replace(recipe, allocation="global")  # under which any layer may be converted
    planner = Planner(model, recipe, scheme, example_from(data))
    planner.plan(recipe, {}, advise=True)
    ladders = planner.ladders(recipe, planner.scheme, {})
    rows = [
        (k.name, level.share, round(2 * ladders.work[k] * level.share), damage, level.changes)
        for k, damages in survey(ladders, data).items()
        for level, damage in zip(ladders.levels[k], damages, strict=True)
    ]
    return pd.DataFrame(rows, columns=["layer", "kept", "flops", "damage", "fields"])
