"""cocolab beside the dense runtimes: the same weights, threads and rounds, answers checked."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cocolab.compiler import compile
from cocolab.errors import InputError
from cocolab.explore import rivals
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import Timing, race
from cocolab.options import refuse_unknown

OURS = "cocolab"


@dataclass(frozen=True)
class Result:
    runtime: str
    threads: int
    timing: Timing
    error: float  # beside torch's answer, as a share of its largest value


def bench(
    model: nn.Module,
    example: Tensor,
    *,
    against: Sequence[str],
    thread_counts: Sequence[int],
    rounds: int,
    flags: Mapping[str, Any],
) -> list[Result]:
    """Each time runs from the input tensor to the output tensor, conversions included."""
    refuse_unknown(against, rivals.PACKAGES, "rival")
    for rival in against:
        if not rivals.is_installed(rival):
            raise InputError(f"{rival} is not installed. {rivals.HOW_TO_INSTALL}.")
    contenders: dict[tuple[str, int], rivals.Contender] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        onnx_file = Path(folder, "network.onnx")
        for threads in thread_counts:
            fast = compile(model, example, **flags, threads=threads)
            contenders[OURS, threads] = partial(fast, example)
            for rival in against:
                if rival == "torch":
                    contenders[rival, threads] = rivals.on_torch(model, example, threads)
                    continue
                if not onnx_file.exists():
                    rivals.export_onnx(model, example, onnx_file)
                contenders[rival, threads] = rivals.FROM_ONNX[rival](onnx_file, example, threads)
        with torch.no_grad():
            wanted = model(example.clone())
        errors = {key: check_answer(key[0], run(), wanted) for key, run in contenders.items()}
        timings = race(contenders, rounds)
    return [Result(*key, timings[key], errors[key]) for key in contenders]
