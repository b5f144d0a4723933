"""Lowers the operators of sequence models."""

from cocolab.compiler.cpu.lowering import CpuLowerer, CpuLowering, Tiles
from cocolab.compiler.limits import always
from cocolab.graph import Node
from cocolab.kernels.kernel import ceil_div
from cocolab.kernels.layout import Grid, Layout
from cocolab.kernels.operators.attention import attention_step
from cocolab.kernels.operators.layer_norm_softmax import normalising_steps
from cocolab.kernels.operators.recurrence import recurrence_steps


def _recurrence(cpu: CpuLowering, node: Node) -> str:
    program, storage, (projected, _, bias, first) = (
        cpu.program,
        cpu.storages[node.name],
        node.inputs,
    )
    places = program.plain(projected).place(), program.plain(first).place()
    program += recurrence_steps(
        node.attrs["cell"],
        storage,
        cpu.array(bias),
        cpu.shape(node.name)[:2],
        (*places, program.new(node.name).place()),
        cpu.lanes,
        cpu.threads,
        backwards=node.attrs["backwards"],
    )
    return storage.kind


def _attention(cpu: CpuLowering, node: Node) -> str:
    pictures = [cpu.program.stored(name, _in_a_row(cpu, name)) for name in node.inputs]
    result = cpu.program.new(node.name, _in_a_row(cpu, node.name))
    settings = node.attrs["heads"], node.attrs["scale"], cpu.threads
    masking = {name: node.attrs[name] for name in ("forgiving", "fills", "clears_nan")}
    cpu.program.append(attention_step(pictures, result, *settings, **masking))
    return "attention"


def _normalise(cpu: CpuLowering, node: Node) -> str:
    program, (x, *affine) = cpu.program, node.inputs
    layout = program.layout_of(x) if program.is_tiled(x) else _in_a_row(cpu, x)
    source, result = program.stored(x, layout), program.new(node.name, layout)
    settings = node.attrs["kind"], list(map(cpu.array, affine)), node.attrs["eps"]
    program += normalising_steps(*settings, source, result, cpu.threads)
    return "normalise"


def _in_a_row(cpu: CpuLowering, name: str) -> Layout:
    """The layout that spends all the lanes on time, so that a vector's tokens are of one sample."""
    shape = cpu.shape(name)
    return Layout(shape, Grid(cols=cpu.lanes), (shape[2], ceil_div(shape[3], cpu.lanes)))


LOWERERS = {
    "recurrence": CpuLowerer(always, _recurrence),
    "attention": CpuLowerer(always, _attention, Tiles.NEEDS),
    "normalise": CpuLowerer(always, _normalise, Tiles.NEEDS),
}
