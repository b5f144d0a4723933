"""The CPU's table of lowerers, by operator. Each file here adds its `LOWERERS` to it."""

from cocolab.compiler.cpu.lowering import CpuLowerer
from cocolab.compiler.lowering import lowerers_in

LOWERERS: dict[str, CpuLowerer] = lowerers_in(__name__)
