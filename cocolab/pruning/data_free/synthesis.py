"""Changes noise until every BatchNorm sees the mean and variance that it saw in training.

Those statistics are the only record of its data that a trained network keeps.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cocolab.support.copying import true_copy
from cocolab.support.progress import track

LARGEST_BATCH, BATCH_NUMBERS = 32, 2**20  # back-propagation holds all of a batch's activations
RATE, NOISE = 0.2, 0.3
COARSER = (2, 4)


class CannotFit(Exception):
    """Raised where inputs cannot be fitted. The message says why, as a sentence."""


def fit_to_batch_norm(model: nn.Module, noise: Tensor, steps: int) -> Tensor:
    """Optimises `noise` into inputs of its shape and type. The model is left as it is."""
    size = max(1, min(LARGEST_BATCH, BATCH_NUMBERS // noise[0].numel()))
    with torch.inference_mode(False), torch.enable_grad():
        # In single precision, and with no gradients for the weights, which would double the work.
        frozen = true_copy(model).float().requires_grad_(False)
        starts = noise.float().tensor_split(math.ceil(len(noise) / size))
        together = _takes_batches(frozen, starts[0])
        batches = [_SyntheticBatch(start) for start in starts]
        work = [(batch, step) for batch in batches for step in range(steps)]
        for batch, step in track(work, "Fitting inputs"):
            batch.improve(_mismatch(frozen, batch.inputs(), together), step / steps)
        fitted = torch.cat([batch.inputs().detach() for batch in batches]).to(noise.dtype)
    if not fitted.isfinite().all():
        raise CannotFit("Fitting them gave NaN or infinity.")
    return fitted


class _SyntheticBatch:
    """A batch as a sum of details at several scales, with an overall level and contrast.

    Real pictures are mostly coarse shapes, which descent on single pixels is slow to find.
    """

    def __init__(self, noise: Tensor) -> None:
        self.details = [NOISE * noise]
        for factor in COARSER if noise.ndim == 4 else ():
            sides = [math.ceil(side / factor) for side in noise.shape[2:]]
            self.details.append(noise.new_zeros(*noise.shape[:2], *sides))
        self.level, self.log_contrast = noise.new_zeros(()), noise.new_zeros(())
        free = [part.requires_grad_() for part in (*self.details, self.level, self.log_contrast)]
        self.optimiser = torch.optim.Adam(free, RATE, betas=(0.5, 0.9))

    def inputs(self) -> Tensor:
        total, *coarse = self.details
        for detail in coarse:
            total = total + functional.interpolate(detail, total.shape[2:], mode="bilinear")
        return (total + self.level) * self.log_contrast.exp()

    def improve(self, loss: Tensor, share_done: float) -> None:
        self.optimiser.param_groups[0]["lr"] = RATE * (1 - share_done)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()


class _BatchNormRecorder(TorchFunctionMode):
    """Records the statistics of each BatchNorm's input.

    It sees calls, not modules, so that it also finds the BatchNorms of an ONNX file.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each BatchNorm, what it was given: mean and variance, in units of its own statistics.
        self.seen: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm:
            given = dict(zip(("input", "running_mean", "running_var"), args, strict=False)) | kwargs
            if given["running_mean"] is not None and given["input"].requires_grad:
                self._note(given["input"], given["running_mean"], given["running_var"])
        return func(*args, **kwargs)

    def _note(self, values: Tensor, usual_mean: Tensor, usual_variance: Tensor) -> None:
        axes = [0, *range(2, values.ndim)]
        mean = values.mean(axes, keepdim=True)
        variance = (values - mean).square().mean(axes)
        unit = usual_variance + 1e-5
        scaled = (mean.flatten() - usual_mean) * unit.rsqrt(), (variance + 1e-5) / unit
        self.seen[usual_mean.data_ptr()].append(scaled)


def _mismatch(model: nn.Module, inputs: Tensor, together: bool) -> Tensor:
    """The squared Wasserstein distance between normal distributions, summed over the layers."""
    with _BatchNormRecorder() as recorder:
        for part in [inputs] if together else inputs.split(1):
            model(part.clone())  # the network may write to it
    if not recorder.seen:
        raise CannotFit("The network has no BatchNorm with statistics to fit them to.")
    distances = []
    for calls in recorder.seen.values():
        means, variances = map(torch.stack, zip(*calls, strict=True))
        deviation = (variances.mean(0) + means.var(0, correction=0)).sqrt()
        distances.append((means.mean(0).square() + (deviation - 1).square()).mean())
    return torch.stack(distances).sum()


def _takes_batches(model: nn.Module, batch: Tensor) -> bool:
    try:
        with torch.no_grad():
            model(batch.clone())
    except Exception:  # the user's code may refuse in any way
        return False
    return True
