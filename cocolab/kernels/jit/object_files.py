"""Object code: making it from IR, keeping it on disk, and loading it to be called."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from cocolab.kernels.targets import Target
from cocolab.support.files import cache_folder, write_whole

KEPT_ON_DISK = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Routine:
    """Code that can be called for as long as its owner is alive."""

    address: int
    owner: Any


def object_code(module: ir.Module, machine: llvm.TargetMachine) -> bytes:
    """The generators have already unrolled and vectorised, so only LLVM's back end runs."""
    with parsed(module) as checked:
        return machine.emit_object(checked)


@contextlib.contextmanager
def parsed(module: ir.Module) -> Iterator[llvm.ModuleRef]:
    # In a context of its own, because LLVM's global one never frees a constant.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as checked:
        checked.verify()
        yield checked


def loaded(code: bytes, name: str, target: Target) -> Routine:
    """Load object code into this process, and find the function of that name."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    assert address, f"the object holds no {name}"
    return Routine(address, engine)


def cached(topic: str, key: str, generate: Callable[[], bytes]) -> bytes:
    """`key` says all that the code depends on, but for LLVM's version."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {key}".encode()).hexdigest()
    path = cache_folder(topic) / f"{digest}.o"
    if (code := _read(path)) is None:
        code = generate()
        _write(path, code)
    return code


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
