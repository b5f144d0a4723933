"""LLVM's own answers, for a new policy to imitate."""

import numpy as np

from cocolab.mlgo.inputs import NAN_MEANS, OWN_SLOT
from cocolab.mlgo.llvm.channel import Question


def heuristic(question: Question) -> int:
    """LLVM's own answer. For inlining it sends one, and for eviction this restates its rule.

    That is: of the registers that hold lighter ranges, take the one that breaks the fewest hints
    and then weighs least. It is close to LLVM's, and no more, as the features round things off.
    """
    features = question.features
    if "inlining_default" in (question.layout.names or ()):
        return int(features["inlining_default"])
    weights, legal = np.nan_to_num(features["use_def_density"], nan=NAN_MEANS), question.legal
    lighter = [slot for slot in legal if weights[slot] < weights[OWN_SLOT]]
    if OWN_SLOT in legal and not lighter:
        return OWN_SLOT
    return min(lighter or legal, key=lambda s: (features["nr_broken_hints"][s], weights[s]))
