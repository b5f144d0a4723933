"""The program that compiles: `python child.py DESCRIPTOR FOLDER LLVM_OPTION...`.

LLVM's options hold for a whole process, and a bad answer aborts it, so it gets one of its own.
This imports nothing of cocolab's, and so starts quickly.
"""

import os
import re
import shutil
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import llvmlite.binding as llvm

OUTSIDE_USERS = 64
_APPLES_PROBE = re.compile(r'(?<="probe-stack"=")_+chkstk_darwin(?=")')
_HOLDER = "cocolab.outside.users"
_ALWAYS_KEPT = (llvm.Linkage.external, llvm.Linkage.weak_odr)


def compile_module(
    parent: Connection,
    code: bytes,
    *,
    triple: str,
    machine: dict[str, Any],
    optimise: bool,
    emit: bool = True,
    assembly: bool = False,
    for_speed: bool = False,
    show_linkage: bool = False,
) -> bytes:
    """Object code, assembly or bitcode. Before any question, the parent is told of the module."""
    with llvm.create_context() as context, _parsed(code, context, for_speed) as module:
        module.verify()
        known = module.triple not in ("", "unknown-unknown-unknown")
        family = llvm.Target.from_triple(triple or (module.triple if known else _host()))
        target = family.create_target_machine(**machine)
        module.triple, module.data_layout = target.triple, str(target.target_data)

        defined = [function for function in module.functions if not function.is_declaration]
        parent.send({f.name: f.linkage.name for f in defined if show_linkage})
        kept = [f.name for f in defined if f.linkage in _ALWAYS_KEPT and f.name and show_linkage]
        if kept:
            module.link_in(llvm.parse_assembly(_outside_users(kept, module), context))
        if optimise:
            _optimise(module, target, drop_holder=bool(kept))
        if assembly:
            return target.emit_assembly(module).encode()
        return target.emit_object(module) if emit else module.as_bitcode()


def _host() -> str:
    return llvm.get_process_triple()


def _parsed(code: bytes, context: llvm.ContextRef, for_speed: bool) -> llvm.ModuleRef:
    """Parses a module. Attributes can be changed only in text, so bitcode may go by that."""
    if code.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b")):
        module = llvm.parse_bitcode(code, context)
        if not for_speed and "-apple-" not in module.triple:
            return module
        with module:
            text = str(module)
    else:
        text = code.decode("utf-8-sig", errors="replace")
    # Only Apple's LLVM can call Xcode's routine. Inline probes touch the same pages of the stack.
    text = _APPLES_PROBE.sub("inline-asm", text)
    if for_speed:  # all that tells -Oz from -O2 is these two attributes
        text = re.sub(r"(?m)^(attributes #|define ).*", _without_size_attributes, text)
    return llvm.parse_assembly(text, context)


def _without_size_attributes(line: re.Match[str]) -> str:
    kept_or_dropped = r'("[^"]*")| (?:minsize|optsize)(?= )'
    plain = re.sub(kept_or_dropped, lambda found: found[1] or "", line[0])
    return re.sub(r"= \{ *\}", '= { "speed" }', plain)  # a group may not be empty


def _outside_users(names: list[str], module: llvm.ModuleRef) -> str:
    """A table that mentions each function many times.

    Inlining the last call to a function pays only if the function then goes. LLVM's features do
    not say whether it will, but they count its users. So those that must stay are given many.
    """
    symbols = ['@"' + re.sub(r'["\\]', lambda c: f"\\{ord(c[0]):02X}", n) + '"' for n in names]
    uses = ", ".join(f"ptr {symbol}" for symbol in symbols * OUTSIDE_USERS)
    return "\n".join(
        [
            f'target triple = "{module.triple}"',
            f'target datalayout = "{module.data_layout}"',
            *(f"declare void {symbol}() unnamed_addr" for symbol in symbols),
            f"@{_HOLDER} = constant [{len(symbols) * OUTSIDE_USERS} x ptr] [{uses}]",
        ]
    )


def _optimise(module: llvm.ModuleRef, target: llvm.TargetMachine, drop_holder: bool) -> None:
    """Optimises as clang's -Oz in functions marked `minsize`, and as its -O2 in others."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.slp_vectorization = True
    builder = llvm.create_pass_builder(target, tuning)
    builder.getModulePassManager().run(module, builder)
    if drop_holder:
        module.get_global_variable(_HOLDER).linkage = "available_externally"  # is never emitted


def _end_with_the_parent(folder: str) -> None:
    """Exits, and removes the folder, once the parent has gone. Left waiting for an answer, LLVM
    would spin for ever. A killed parent cannot tidy up."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(descriptor: str, folder: str, *options: str) -> None:
    watcher = threading.Thread(target=_end_with_the_parent, args=[folder], daemon=True)
    watcher.start()
    for option in options:
        llvm.set_option("cocolab", option)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    try:
        _serve(Connection(int(descriptor)))
    except (EOFError, ConnectionError):  # the parent has gone
        watcher.join()


def _serve(parent: Connection) -> None:
    while True:
        code, settings = parent.recv()
        try:
            parent.send(compile_module(parent, code, **settings))
        except RuntimeError as error:  # how llvmlite refuses a module
            parent.send(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
