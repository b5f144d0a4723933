"""Turns kernels into machine code, and keeps it in memory and on disk."""

import contextlib
import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from cocolab.files import cache_folder, write_whole
from cocolab.kernels.builder import Builder
from cocolab.kernels.kernel import Kernel
from cocolab.kernels.plain_steps import Plain
from cocolab.kernels.targets import Target

KEPT_IN_MEMORY, KEPT_ON_DISK = 256, 4096
_DIGEST_BYTES = hashlib.sha256().digest_size

# How many kernels this process has "generated", and how many it has "read" from the disk.
history: Counter[str] = Counter()


@dataclass(frozen=True)
class Routine:
    """Code that can be called for as long as its owner is alive."""

    address: int
    owner: Any


def module_of(kernels: dict[str, Kernel], target: Target) -> ir.Module:
    module = ir.Module(context=ir.Context())
    module.triple = target.triple
    for name, kernel in kernels.items():
        Builder(module, name, target.lanes).write(kernel)
    return module


def assembly(kernel: Kernel, target: Target) -> str:
    with _parsed(module_of({"kernel": kernel}, target)) as module:
        return target.machine().emit_assembly(module)


def object_code(module: ir.Module, machine: llvm.TargetMachine) -> bytes:
    """The generators have already unrolled and vectorised, so only LLVM's back end runs."""
    with _parsed(module) as parsed:
        return machine.emit_object(parsed)


@lru_cache(maxsize=KEPT_IN_MEMORY)
def routine_for(kernel: Kernel, target: Target) -> Routine:
    if isinstance(kernel, Plain):
        return Routine(kernel.compiled().address, kernel.compiled())
    key = hashlib.sha256(f"{generator_version()} {kernel} {target}".encode()).hexdigest()
    path = cache_folder("kernels") / f"{key}.o"
    code = _read(path)
    history["generated" if code is None else "read"] += 1
    if code is None:
        code = object_code(module_of({"kernel": kernel}, target), target.machine())
        _write(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    assert address, "the object holds no kernel"
    return Routine(address, engine)


@contextlib.contextmanager
def _parsed(module: ir.Module) -> Any:
    # In a context of its own, because LLVM's global one never frees a constant.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        yield parsed


@cache
def generator_version() -> str:
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), package.parent / "graph" / "windows.py"]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{llvmlite.__version__} {digest.hexdigest()}"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """A damaged object would crash the process, so it counts as missing."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # without a cache everything still works
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, _checksum(path, code), code)
        kept = list(path.parent.glob("*.o"))
        if len(kept) > KEPT_ON_DISK:
            for old in sorted(kept, key=lambda file: file.stat().st_mtime)[: KEPT_ON_DISK // 2]:
                old.unlink()
