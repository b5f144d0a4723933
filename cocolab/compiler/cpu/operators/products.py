"""Lowers the matrix products that are no layer, as in linear attention."""

import math

import numpy as np

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering
from cocolab.compiler.limits import takes_with_fast_math
from cocolab.graph import Node
from cocolab.graph.operators.layers import Matmul
from cocolab.graph.pieces import Piece, offsets_of
from cocolab.kernels.layout import Stored
from cocolab.kernels.operators.move import move_step
from cocolab.kernels.operators.product import matmul_step


def _matmul(cpu: CpuLowering, node: Node) -> str:
    program, flipped = cpu.program, node.attrs["flipped"]
    left, right = Matmul.factors(node, *map(cpu.shape, node.inputs))
    left, right = left if left[1:] else (1, *left), right if right[1:] else (*right, 1)
    first, second = map(program.plain, node.inputs)
    if flipped[1]:  # the kernel wants whole vectors along its rows
        *batch, down, across = offsets_of(cpu.shape(node.inputs[1]))
        piece = Piece.between("", [*batch, across, down], offsets_of(right))
        given, second = {"": second}, Stored.new(second.layout)
        program.append(move_step([piece], given, second, cpu.lanes, cpu.threads))
    each = (np.arange(0, math.prod(x), x[-2] * x[-1]).reshape(x[:-2]) for x in (left, right))
    places = first.place(), second.place(), program.new(node.name).place()
    settings = list(np.broadcast(*each)), (*left[-2:], right[-1]), cpu.lanes, cpu.threads
    program.append(matmul_step(places, *settings, left_is_flipped=flipped[0]))
    return "product"


LOWERERS = {"matmul": CpuLowerer(takes_with_fast_math, _matmul)}
