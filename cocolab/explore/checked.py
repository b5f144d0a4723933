"""What every experiment does with a compiled network before it reports a figure."""

from typing import Any

import torch
from torch import Tensor, nn

from cocolab.compiler import Compiled
from cocolab.compiler.flags import Flags
from cocolab.errors import InputError
from cocolab.measure.agreement import check_answer


def compiler_options(flags: Flags, calibration: Any) -> dict[str, Any]:
    """The keywords of `compile`."""
    if flags.precision != "int8":
        return flags.by_name
    if calibration is None:
        raise InputError("precision='int8' needs calibration data. Give calibration=.")
    return flags.by_name | {"data": calibration}


def checked(fast: Compiled, model: nn.Module, example: Tensor, flags: Flags) -> Compiled:
    """The compiled network, once it has given the module's answer.

    int8 is not meant to give it, and its score shows how near it comes.
    """
    if flags.precision != "int8":
        with torch.no_grad():
            check_answer("the compiled network", fast(example), model(example.clone()))
    return fast


def size_of(network: Compiled) -> dict[str, int]:
    layers = network.explain()
    return {name: int(layers[name].sum()) for name in ("flops", "bytes")}
