"""What every experiment does with a compiled network before it reports a figure."""

import torch
from torch import Tensor, nn

from cocolab.compiler import Compiled
from cocolab.measure.agreement import check_answer


def checked(fast: Compiled, model: nn.Module, example: Tensor) -> Compiled:
    """The compiled network, once it has given the module's answer."""
    with torch.no_grad():
        check_answer("the compiled network", fast(example), model(example.clone()))
    return fast


def size_of(network: Compiled) -> dict[str, int]:
    layers = network.explain()
    return {name: int(layers[name].sum()) for name in ("flops", "bytes")}
