"""Turns kernels into machine code, and keeps it in memory and on disk."""

import hashlib
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path

import llvmlite
from llvmlite import ir

from cocolab.kernels.builder import Builder
from cocolab.kernels.kernel import Kernel
from cocolab.kernels.object_files import Routine, cached, loaded, object_code, parsed
from cocolab.kernels.plain_steps import Plain
from cocolab.kernels.targets import Target

KEPT_IN_MEMORY = 256

# How many kernels this process has "generated", and how many it has "read" from the disk.
history: Counter[str] = Counter()


def module_of(kernels: dict[str, Kernel], target: Target) -> ir.Module:
    module = ir.Module(context=ir.Context())
    module.triple = target.triple
    for name, kernel in kernels.items():
        Builder(module, name, target.lanes).write(kernel)
    return module


def assembly(kernel: Kernel, target: Target) -> str:
    with parsed(module_of({"kernel": kernel}, target)) as module:
        return target.machine().emit_assembly(module)


@lru_cache(maxsize=KEPT_IN_MEMORY)
def routine_for(kernel: Kernel, target: Target) -> Routine:
    if isinstance(kernel, Plain):
        return Routine(kernel.compiled().address, kernel.compiled())
    origin = "read"

    def generate() -> bytes:
        nonlocal origin
        origin = "generated"
        return object_code(module_of({"kernel": kernel}, target), target.machine())

    code = cached("kernels", f"{generator_version()} {kernel} {target}", generate)
    history[origin] += 1
    return loaded(code, "kernel", target)


@cache
def generator_version() -> str:
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), package.parent / "graph" / "windows.py"]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{llvmlite.__version__} {digest.hexdigest()}"
