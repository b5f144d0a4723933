"""Whether an answer is right."""

import math
from typing import Any

import torch

from cocolab.errors import Error
from cocolab.graph.hugging_face.models import is_cache
from cocolab.support.outputs import leaves_of_output, opened
from cocolab.support.torch_private import pytree

TOLERANCE = 1e-4


class WrongAnswerError(Error):
    """A runtime's answer is not torch's, so its speed means nothing."""


def relative_error(answer: Any, wanted: Any) -> float:
    """The largest difference over the largest wanted value; infinite for other shapes or NaN."""
    found, right = (
        [
            torch.as_tensor(leaf).detach().double()
            for leaf in pytree.tree_leaves(opened(tree), is_leaf=is_cache)
            if leaf is not None and not is_cache(leaf)
        ]
        for tree in (answer, wanted)
    )
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in right]:
        return math.inf
    ours, theirs = (torch.cat([tensor.flatten() for tensor in side]) for side in (found, right))
    difference = float((ours - theirs).abs().max())
    if difference == 0:
        return 0.0
    error = difference / max(float(theirs.abs().max()), math.ulp(0))
    return math.inf if math.isnan(error) else error


def tolerance_of(wanted: Any) -> float:
    """The relative error that is allowed.

    An answer in float16 or bfloat16 has torch's own rounding in it, from every layer.
    """
    tensors = (leaf for leaf in leaves_of_output(wanted) if isinstance(leaf, torch.Tensor))
    steps = [torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point()]
    return max(TOLERANCE, 16 * max(steps, default=0))


def check_answer(who: str, answer: Any, wanted: Any) -> float:
    error = relative_error(answer, wanted)
    if error > (allowed := tolerance_of(wanted)):
        raise WrongAnswerError(
            f"The answer of {who} differs from torch's by {error:.1e} of the largest output, "
            f"and {allowed:.0e} is allowed. Check the network for NaN, and run `cocolab doctor`."
        )
    return error
