"""A whole plan as one object file that needs nothing but the C library.

It defines one function, which takes `count` of the plan's steps, from `first` on:

    void entry(int64_t first, int64_t count, char *constants, char *arena, char *scratch,
               int64_t seat, int64_t seats, char *counters, int64_t *bell, int64_t until)

The other arguments are those of `walker.walk`. Any number of threads may take the same steps, each
with its own seat and scratch, and will share the work.
"""

import re

import llvmlite.binding as llvm
from llvmlite import ir

from cocolab.errors import InputError
from cocolab.graph import Node
from cocolab.kernels.builder import I32, I64, POINTER
from cocolab.kernels.convolution.plain_steps import Plain
from cocolab.kernels.jit.machine_code import module_of
from cocolab.runtime.own_kernel import Own
from cocolab.runtime.plan import Plan
from cocolab.runtime.walker import WORD, compiled_walk

_LINKABLE = {"reloc": "pic", "codemodel": "small"}


def emit_object(plan: Plan, entry: str = "cocolab_run") -> bytes:
    if in_torch := sorted({action.op for action in plan.actions if isinstance(action, Node)}):
        raise InputError(f"These operators run through torch: {', '.join(in_torch)}.")
    if Plain() in plan.kernels:
        raise InputError("The plain kernels need Numba; compile with vectorize=True.")
    if any(isinstance(kernel, Own) for kernel in plan.kernels):
        raise InputError("A kernel of your own needs Python; compile without kernel=.")
    if plan.borrowed:
        raise InputError(
            "This plan's weights lie outside its block, so it runs only in this process."
        )
    walker = compiled_walk(use_cache=False)
    machine = plan.target.machine(**_LINKABLE)
    module = llvm.parse_assembly(str(_module_with_entry(plan, entry, walker.native_name)))
    # The walker's IR is for the host, but holds nothing except int64 arithmetic and calls.
    walk = llvm.parse_assembly(re.sub(r'"(target|tune)-\w+"="[^"]*"', "", walker.inspect_llvm()))
    for part in (module, walk):
        part.triple, part.data_layout = plan.target.triple, str(machine.target_data)
    module.link_in(walk)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != entry:
            symbol.linkage = "internal"
    module.verify()
    if plan.allocator is not None:
        return plan.allocator.object_code(str(module), plan.target, **_LINKABLE)
    return machine.emit_object(module)


def _module_with_entry(plan: Plan, entry_name: str, walker_name: str) -> ir.Module:
    kernels = {f"kernel_{number}": kernel for number, kernel in enumerate(plan.kernels)}
    module = module_of(kernels, plan.target)

    def array(name: str, element: ir.Type, values: list[ir.Value]) -> ir.Value:
        variable = ir.GlobalVariable(module, ir.ArrayType(element, len(values)), name)
        variable.initializer = ir.Constant(variable.value_type, values)
        variable.global_constant = True
        return variable

    steps = array("steps", I64, [I64(word) for word in plan.steps.ravel().tolist()])
    addresses = array("kernels", POINTER, [module.get_global(name) for name in kernels])
    give_way = ir.Function(module, ir.FunctionType(I32, []), "sched_yield")
    walk = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 12), walker_name)
    # Pointers and int64 are passed alike on every target.
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 10), entry_name)
    code = ir.IRBuilder(entry.append_basic_block())
    first, count, *memory_and_seat, bell, until = entry.args
    table, routines, yielding = (code.ptrtoint(p, I64) for p in (steps, addresses, give_way))
    start = code.add(table, code.mul(first, I64(plan.steps.shape[1] * WORD)))
    code.call(walk, [start, count, routines, *memory_and_seat, yielding, bell, until])
    code.ret_void()
    return module
