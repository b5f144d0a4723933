"""Measures object code: a file, each of its functions, and a project once it is linked."""

import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from cocolab.errors import InputError

_ELF, _MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
_TABLES = (
    *(b".eh_frame", b".gcc_except_table", b".rodata"),
    *(b"__eh_frame", b"__compact_unwind", b"__gcc_except_tab"),
    *(b"__const", b"__cstring", b"__literal"),
)
_FUNCTION = 2  # a kind of ELF symbol
_SYMBOL_TABLE = 2  # a load command of Mach-O's
_IN_A_SECTION, _KIND = 0x0E, 0xEE  # a kind of Mach-O symbol, and the bits that tell it
# -Bsymbolic, or every function that is called would also cost a stub, to the policy's credit.
_LINKER_OPTIONS = ("-shared", "-Bsymbolic", "--allow-multiple-definition")
_NO_RUNTIME = "--defsym=__dso_handle=_DYNAMIC"  # the one symbol that C++ needs of the start files


class Size(NamedTuple):
    code: int
    tables: int  # for unwinding, and constants; inlining changes these too


def size_of(object_code: bytes) -> Size:
    """The size of an object file or a linked one."""
    code = tables = 0
    with llvm.ObjectFileRef.from_data(object_code) as file:
        for section in file.sections():
            if section.is_text():
                code += section.size()
            elif (section.name() or b"").startswith(_TABLES):
                tables += section.size()
    return Size(code, tables)


def linked_size(objects: Sequence[bytes]) -> Size | None:
    """The size of the objects as one shared library, which keeps one copy of each inline function.

    None if there is no linker, or it refuses them.
    """
    if (linker := shutil.which("ld.lld") or shutil.which("ld")) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, contents in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(contents)
        Path(folder, "objects").write_text("\n".join(names))
        command = [linker, *_LINKER_OPTIONS, _NO_RUNTIME, "-o", "linked", "@objects"]
        if subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode:
            return None
        return size_of(Path(folder, "linked").read_bytes())


def function_sizes(object_code: bytes) -> dict[str, float]:
    """Bytes of each function, under its name in the IR."""
    if not object_code.startswith((_ELF, _MACH_O)):
        raise InputError(
            "Training and searching read each function's size, which needs ELF or 64-bit Mach-O "
            "objects. Compile for such a target, as with --target=x86_64-linux-gnu."
        )
    read = _elf_functions if object_code.startswith(_ELF) else _mach_o_functions
    # An alias is a second name for the same bytes. Of C++'s, the last is the body's own.
    bodies = {(each.section, each.address): each for each in sorted(read(object_code)) if each.size}
    return {each.name: each.size for each in bodies.values()}


class _Function(NamedTuple):
    name: str
    section: int
    address: int
    size: int


def _elf_functions(object_code: bytes) -> Iterator[_Function]:
    with llvm.ObjectFileRef.from_data(object_code) as file:
        tables = {
            s.name(): s.data() for s in file.sections() if s.name() in (b".symtab", b".strtab")
        }
    symbols, order = tables.get(b".symtab", b""), "<" if object_code[5] == 1 else ">"
    if object_code[4] == 2:  # 64 bits
        rows = list(struct.iter_unpack(f"{order}IBxHQQ", symbols))
    else:
        narrow = struct.iter_unpack(f"{order}IIIBxH", symbols)
        rows = [(name, kind, section, at, size) for name, at, size, kind, section in narrow]
    for name, kind, section, address, size in rows:
        if kind & 0xF == _FUNCTION:
            yield _Function(_name_at(name, tables[b".strtab"]), section, address, size)


def _mach_o_functions(object_code: bytes) -> Iterator[_Function]:
    """Mach-O's functions. No size is stored, so each ends at the next or with its section."""
    with llvm.ObjectFileRef.from_data(object_code) as file:
        numbered = enumerate(file.sections(), 1)
        ends = {number: s.address() + s.size() for number, s in numbered if s.is_text()}
    symbols = list(_mach_o_symbols(object_code))
    for section, end in ends.items():
        here = [(name, address) for name, home, address in symbols if home == section]
        following = dict(pairwise(sorted({end, *(address for _, address in here)})))
        for name, address in here:
            if not name.startswith("ltmp"):  # the assembler's own label for a section
                size = following.get(address, end) - address
                yield _Function(name.removeprefix("_"), section, address, size)


def _mach_o_symbols(object_code: bytes) -> Iterator[tuple[str, int, int]]:
    """The name, section and address of each symbol that the object defines."""
    (commands,), place = struct.unpack_from("<I", object_code, 16), 32
    for _ in range(commands):
        command, length = struct.unpack_from("<II", object_code, place)
        if command == _SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<III", object_code, place + 8)
            table = object_code[start : start + 16 * count]
            for name, kind, section, address in struct.iter_unpack("<IBBxxQ", table):
                if kind & _KIND == _IN_A_SECTION:
                    yield _name_at(names + name, object_code), section, address
        place += length


def _name_at(start: int, names: bytes) -> str:
    return names[start : names.index(b"\0", start)].decode(errors="replace")
