"""Lowers the norms of pictures."""

from dataclasses import replace
from functools import partial

import numpy as np

from cocolab.compiler.flags import Flags
from cocolab.compiler.limits import Verdict, require, takes_batch_norm, takes_group_norm
from cocolab.compiler.lowering import Lowerer
from cocolab.compiler.opencl.device import USUAL_GROUP
from cocolab.compiler.opencl.kernels.elementwise import Operand, map_launch
from cocolab.compiler.opencl.kernels.instance_norm import instance_norm_launch
from cocolab.compiler.opencl.lowering import DeviceLowering
from cocolab.graph import Graph, Node
from cocolab.graph.folding import scale_and_shift
from cocolab.graph.operators import UNBOUNDED, weighted_inputs
from cocolab.kernels.operators.loop import Instruction

_SCALE_AND_SHIFT = [Instruction("fma", (0, 1, 2))]


def _batch_norm(gpu: DeviceLowering, node: Node) -> str:
    program, source = gpu.program, gpu.program.place(node.inputs[0])
    statistics = [gpu.graph.constants[name] for name in node.inputs[1:]]
    by_channel = (1, -1, *[1] * (len(source.shape) - 2))
    affine = scale_and_shift(statistics, node.attrs["eps"])
    operands: list[Operand] = [source, *(t.numpy().reshape(by_channel) for t in affine)]
    program.append(map_launch(_SCALE_AND_SHIFT, operands, program.new(node.name), program.numbers))
    return "map"


def _takes_instance_norm(graph: Graph, flags: Flags, node: Node) -> Verdict:
    return takes_group_norm(graph, flags, node) and require(
        node.attrs["groups"] == graph.types[node.name].shape[1],
        "its groups are of several channels",
    )


def _instance_norm(gpu: DeviceLowering, node: Node) -> str:
    program, (x, *affine, residual) = gpu.program, weighted_inputs(node, node.inputs)
    other = program.picture(residual) if residual else None
    places = program.picture(x), program.new(node.name), other
    weights = np.stack([gpu.graph.constants[name].numpy() for name in affine])
    settings = weights, node.attrs["eps"], node.attrs.get("clamp", UNBOUNDED)
    launch = partial(instance_norm_launch, *settings, places, program.numbers)
    # The code is the same for any size of work-group, and the driver says how large one may be.
    items, *_ = gpu.device.group_of(replace(launch(USUAL_GROUP), group=None))
    program.append(launch(items))
    return "instance_norm"


LOWERERS = {
    "batch_norm": Lowerer(takes_batch_norm, _batch_norm, is_cheap=True),
    "group_norm": Lowerer(_takes_instance_norm, _instance_norm),
}
