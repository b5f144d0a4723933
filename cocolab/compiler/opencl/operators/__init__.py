"""OpenCL's table of lowerers, by operator. Each file here adds its `LOWERERS` to it."""

from cocolab.compiler.lowering import Lowerer, lowerers_in

LOWERERS: dict[str, Lowerer] = lowerers_in(__name__)
