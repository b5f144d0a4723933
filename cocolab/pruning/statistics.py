"""Measures BatchNorm's statistics again, once training has left the weights as they will stay.

The running averages trail the weights by tens of steps. After a short run, or a hard prune, they
describe another network.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from cocolab.pruning.inputs import Inputs, count_samples, run
from cocolab.support.torch_private import NormBase

MOST_BATCHES = 100  # more would hardly move a mean


@torch.no_grad()
def refresh_statistics(model: nn.Module, batches: Iterable[Inputs]) -> None:
    """Make the running statistics the averages over the batches, and leave the model in eval mode.

    Dropout is off, as it will be in use. A norm keeps its statistics if no batch reaches it, or
    if the network's own `train` holds it in eval mode.
    """
    parts = model.train().modules()
    norms = [p for p in parts if isinstance(p, NormBase) and p.training and p.track_running_stats]
    model.eval()
    if not norms:
        return
    seen = Counter[nn.Module]()

    def weigh_batch(norm: NormBase, args: tuple[Tensor, ...]) -> None:
        count = args[0].numel() if args else 1
        seen[norm] += count
        norm.momentum = count / max(1, seen[norm])

    with ExitStack() as undo:
        undo.callback(model.eval)
        for norm in norms:
            undo.callback(setattr, norm, "momentum", norm.momentum)
            undo.callback(norm.train().register_forward_pre_hook(weigh_batch).remove)
        for inputs in batches:
            if count_samples(inputs) > 1:  # one sample has no spread
                run(model, inputs)
