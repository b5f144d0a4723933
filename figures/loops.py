"""Print how fused element-wise loops and merged transposes compare with eager torch.

python -m figures.loops
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import cocolab
from cocolab.measure.agreement import check_answer
from cocolab.measure.timing import cpu_name, race

ROUNDS = 9


class Formula(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def spelled_out_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(x * 0.70710678))


def between_convolutions(middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(16, 64, 1), middle, nn.Conv2d(64, 16, 1))


def cases() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    mean, deviation = torch.rand(3), torch.rand(3) + 0.5
    to_nchw, to_nhwc = (
        Formula(partial(torch.permute, dims=d)) for d in ((0, 3, 1, 2), (0, 2, 3, 1))
    )
    return {
        "GELU, spelled out": (Formula(spelled_out_gelu), (1, 128, 3072)),
        "A cubic, by Horner's rule": (Formula(lambda x: ((x * 3 + 2) * x - 1) * x + 5), (1, 2**20)),
        "Two operators": (Formula(lambda x: x * torch.sigmoid(x)), (1, 2**20)),
        "Normalising colours": (Formula(lambda x: (x / 255 - mean) / deviation), (1, 512, 512, 3)),
        "SiLU between 1x1 convolutions": (between_convolutions(nn.SiLU()), (1, 16, 112, 112)),
        "GELU between them": (between_convolutions(Formula(functional.gelu)), (1, 16, 112, 112)),
        "A 3x3 convolution on NHWC": (
            nn.Sequential(to_nchw, nn.Conv2d(16, 16, 3, padding=1), to_nhwc),
            (1, 112, 112, 16),
        ),
    }


def main() -> None:
    print(f"{cpu_name()}; the median of {ROUNDS} rounds, in milliseconds\n")
    print("| Network | Input | Threads | cocolab | `fuse=False` | torch | Beside torch |")
    print("|---" * 7 + "|")
    for title, (model, shape) in cases().items():
        x = torch.randn(shape)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            networks = [
                cocolab.compile(model.eval(), x, threads=threads, fuse=f) for f in (True, False)
            ]
            check_answer("cocolab", networks[0](x), model(x))
            runs = {n: partial(network, x) for n, network in enumerate([*networks, model])}
            timings = list(race(runs, ROUNDS).values())
            cells = " | ".join(f"{t.median:.2f} ± {t.spread / 2:.2f}" for t in timings)
            gain = timings[-1].median / timings[0].median
            print(f"| {title} | {'x'.join(map(str, shape))} | {threads} | {cells} | {gain:.1f}x |")


if __name__ == "__main__":
    with torch.no_grad():
        main()
