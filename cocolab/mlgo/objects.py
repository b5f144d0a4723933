"""The sizes of things in object code."""

from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from cocolab.errors import InputError

_ELF64_SYMBOL = np.dtype(
    [
        ("name", "<u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("section", "<u2"),
        ("value", "<u8"),
        ("size", "<u8"),
    ]
)
_FUNCTION = 2
_TABLES = (b".eh_frame", b".gcc_except_table", b".rodata")


class Size(NamedTuple):
    code: int
    tables: int  # for unwinding, and constants; inlining changes these too


def size_of(object_code: bytes) -> Size:
    """Of an object file or a linked one."""
    code = tables = 0
    with llvm.ObjectFileRef.from_data(object_code) as file:
        for section in file.sections():
            if section.is_text():
                code += section.size()
            elif (section.name() or b"").startswith(_TABLES):
                tables += section.size()
    return Size(code, tables)


def function_sizes(object_code: bytes) -> dict[str, float]:
    if not object_code.startswith(b"\x7fELF\x02\x01"):
        raise InputError(
            "Training and searching read each function's size, which needs 64-bit little-endian "
            "ELF objects. Compile for such a target, as with --target=x86_64-linux-gnu."
        )
    with llvm.ObjectFileRef.from_data(object_code) as file:
        tables = {
            s.name(): s.data() for s in file.sections() if s.name() in (b".symtab", b".strtab")
        }
    symbols, names = np.frombuffer(tables.get(b".symtab", b""), _ELF64_SYMBOL), tables[b".strtab"]
    functions = symbols[(symbols["info"] & 0xF == _FUNCTION) & (symbols["size"] > 0)]
    # An alias is a second name for the same bytes. Of C++'s, the last is the body's own.
    named = sorted(
        (names[start : names.index(b"\0", start)].decode(errors="replace"), section, value, size)
        for start, _, _, section, value, size in functions.tolist()
    )
    return dict({(section, value): (name, size) for name, section, value, size in named}.values())
