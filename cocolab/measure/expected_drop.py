"""How much top-1 accuracy a changed network loses, estimated without labels.

If the dense network's probabilities are right, a changed answer costs the probability of the old
class less that of the new. But few answers change, so that sum is noisy. Each sample therefore
stands for many neighbours, whose logits are shifted at random, and alike in both networks.
"""

import torch
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

CONTENDERS = 16  # of each network's best classes; the rest can hardly win
NEIGHBOURS, SPREAD = 256, 1.0
LEAST_CONFIDENCE, MOST_CONFIDENCE = 0.75, 0.9


def expected_drops(logits: Tensor, dense: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample, the chance of a right answer that is lost, and that of a changed one."""
    logits, dense = _contenders(logits.double(), dense.double())
    dense = dense * _sharpness(dense)
    logits = logits * _matching_sharpness(logits, dense)
    generator = torch.Generator().manual_seed(0)
    lost, changed = torch.zeros(2, len(dense), dtype=dense.dtype)
    for _ in range(NEIGHBOURS):
        shift = SPREAD * torch.randn(dense.shape, generator=generator)
        chances, answers = (dense + shift).softmax(1), (logits + shift).argmax(1, keepdim=True)
        cost = chances.amax(1) - chances.gather(1, answers)[:, 0]
        lost += cost
        changed += cost > 0
    return lost / NEIGHBOURS, changed / NEIGHBOURS


def _contenders(logits: Tensor, dense: Tensor) -> tuple[Tensor, Tensor]:
    """Both networks' logits for the dense one's best classes, and for the other's answer."""
    merit = dense.scatter(1, logits.argmax(1, keepdim=True), torch.inf)
    best = merit.topk(min(CONTENDERS, dense.shape[1])).indices
    return logits.gather(1, best), dense.gather(1, best)


def _sharpness(dense: Tensor) -> float:
    """The factor that brings the network's mean confidence into the range that is believed."""

    def confidence(log_factor: float) -> float:
        return float((dense * 2**log_factor).softmax(1).amax(1).mean())

    wanted = min(max(confidence(0), LEAST_CONFIDENCE), MOST_CONFIDENCE)
    if not confidence(-40) < wanted < confidence(40):  # its best classes tie
        return 1.0
    return 2 ** brentq(lambda x: confidence(x) - wanted, -40, 40)


def _matching_sharpness(logits: Tensor, dense: Tensor) -> float:
    """The factor that brings the logits nearest to the dense ones. It changes no answer."""
    chances, start = dense.softmax(1), dense.std(1).mean() / logits.std(1).mean().clamp(min=1e-30)

    def surprise(factor: float) -> float:
        return -float((chances * (logits * start * factor).log_softmax(1)).sum())

    return float(start * minimize_scalar(surprise, bounds=(0.5, 2), method="bounded").x)
