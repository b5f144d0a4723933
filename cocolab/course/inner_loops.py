"""The inner loop of the convolution generator: to look at, and to replace with a student's."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cocolab.course.guarding import patiently
from cocolab.graph.windows import Pair, Window
from cocolab.kernels.builder import Builder, Pointer, Vector, Vectors
from cocolab.kernels.convolution.direct import Convolution
from cocolab.kernels.convolution.patch import Patch
from cocolab.kernels.jit.machine_code import assembly, module_of
from cocolab.kernels.targets import target_named
from cocolab.storage.patterns import Pattern
from cocolab.support.plotting import GREY, name_axes, new_figure

Taps = list[Pair]  # each is (down, across)
_MULTIPLY_ADD, _STACK = re.compile(r"fmadd|fmla"), re.compile(r"\(%rsp\)|\[sp\b")


def uses_of_cells(taps: Taps, rows: int, cols: int) -> Counter[Pair]:
    outputs = product(range(rows), range(cols))
    return Counter((row + down, col + across) for row, col in outputs for down, across in taps)


def inside(row: int, col: int, rows: int, cols: int) -> Pair:
    """The cell, checked to lie in the patch. Generated code checks no bounds itself."""
    if row not in range(rows + 2) or col not in range(cols + 2):
        raise IndexError(f"load({row}, {col}) is outside the patch of {rows + 2} x {cols + 2}.")
    return int(row), int(col)


def cells_figure(taps: Taps, rows: int, cols: int) -> Figure:
    figure, panels = new_figure(5.5, 2.6, 2, width_ratios=(1, 2))
    views = {"The pattern": (1, 1), "Multiply-adds that read each cell": (rows, cols)}
    for axes, (title, (height, width)) in zip(panels, views.items(), strict=True):
        uses = np.zeros((height + 2, width + 2))
        for (row, col), count in uses_of_cells(taps, height, width).items():
            uses[row, col] = count
            axes.text(col + 0.5, row + 0.5, count, ha="center", va="center", fontsize=9)
        axes.pcolormesh(uses, cmap="Blues", vmin=0, vmax=2 * len(taps), edgecolor=GREY, lw=0.5)
        axes.set(aspect=1, ylim=(height + 2, 0))
        axes.set_axis_off()
        name_axes(axes, title=title)
    return figure


def inner_loop(taps: Taps, rows: int, cols: int, target: str) -> str:
    """The assembly of a pattern's inner loop, under a line that counts its instructions."""
    pattern = tuple(3 * down + across for down, across in taps)
    patch = Patch.under((Window(3), Window(3)), rows, cols)
    kernel = Convolution(patch, 1, (pattern,), len(taps), dense=False, reorder=True, pool=False)
    blocks = re.split(r"^\S+:.*$", assembly(kernel, target_named(target)), flags=re.MULTILINE)
    hottest = max(blocks, key=lambda block: len(_MULTIPLY_ADD.findall(block)))
    lines = [line.strip().expandtabs(14) for line in hottest.strip().splitlines()]
    last = max(n for n, line in enumerate(lines) if _MULTIPLY_ADD.search(line))
    end = next((n for n in range(last, len(lines)) if re.match(r"j|b\.|cb", lines[n])), len(lines))
    code = "\n".join(lines[: end + 1])
    return (
        f"; {len(code.splitlines())} instructions: {len(_MULTIPLY_ADD.findall(code))} multiply and "
        f"add, and {len(_STACK.findall(code))} touch the stack\n{code}"
    )


@dataclass(frozen=True)
class _WithInnerLoop(Convolution):
    add_kernel: Any = field(default=None, repr=False, compare=False)
    digest: str = ""  # of the IR. Code is cached by a kernel's fields, and a function is no key.

    def add_taps(
        self, b: Builder, pattern: Pattern, channel: Pointer, weights: Pointer, sums: Vectors
    ) -> Vectors:
        def load(row: int, col: int) -> Vector:
            row, col = inside(row, col, self.patch.down.outputs, self.patch.across.outputs)
            return b.load(channel + (row * self.patch.width + col) * b.lanes)

        taps = [divmod(tap, 3) for tap in pattern]
        factors = [b.splat(weights[n]) for n in range(len(taps))]
        totals = dict(zip(self.outputs, sums, strict=False))
        totals = self.add_kernel(taps, factors, totals, load, b.multiply_add)
        return [totals[output] for output in self.outputs] + sums[self.sums :]


def with_inner_loop(add_kernel: Callable[..., Any]) -> Callable[[Convolution], Convolution]:
    """A change for `OneLayer.build` that makes `add_kernel` the convolution's inner loop."""

    def changed(kernel: Convolution) -> Convolution:
        settings = {each.name: getattr(kernel, each.name) for each in fields(kernel)}
        own = _WithInnerLoop(**settings, add_kernel=add_kernel)
        module = patiently(module_of, {"kernel": own}, target_named("host"))
        return replace(own, digest=hashlib.sha256(str(module).encode()).hexdigest())

    return changed
