"""Lowers attention over a cache of keys and values."""

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering
from cocolab.compiler.limits import always
from cocolab.graph import Node
from cocolab.kernels.operators.cached_attention import cached_attention_steps


def _cached_attention(cpu: CpuLowering, node: Node) -> str:
    program, queries, cache = cpu.program, node.inputs[0], node.inputs[4]
    places = [(program.address if x == cache else program.plain)(x).place() for x in node.inputs]
    shapes, result = (cpu.shape(queries), cpu.shape(cache)), program.new(node.name).place()
    program += cached_attention_steps(places, result, shapes, cpu.threads, **node.attrs)
    return "attention"


LOWERERS = {"cached_attention": CpuLowerer(always, _cached_attention)}
