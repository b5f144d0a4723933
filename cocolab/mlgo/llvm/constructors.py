"""Static constructors and destructors, put where linkers look for them.

llvmlite cannot ask LLVM for `.init_array`, so it gets the obsolete `.ctors`, which lists them
backwards. lld links those without a word, and they never run. No machine code changes here.
"""

import re
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from cocolab.errors import InputError

_OBSOLETE = re.compile(rb"(\.rela?)?\.([cd])tors(?:\.(\d+))?\0")
_ON_ARM = re.compile(rb"(\.rel)?\.(init|fini)_array(?:\.(\d+))?\0")  # well named, but backwards
_ARM = (b"\x28\0", b"\0\x28")  # the 32-bit machine's number, in either byte order
_INIT, _FINI = (b".init_array", 14), (b".fini_array", 15)  # name, and section type
_MODERN = {b"c": _INIT, b"init": _INIT, b"d": _FINI, b"fini": _FINI}
_LAST_PRIORITY = 65535
_SYMTAB, _RELA, _REL, _GROUP = 2, 4, 9, 17
_FIRST_RESERVED_SECTION = 0xFF00
_OF_MACH_O_AND_MSVC = (b"__mod_init_func", b"__mod_term_func", b".CRT$XCU", b".CRT$XTX")


def with_init_arrays(object_code: bytes) -> bytes:
    if not object_code.startswith(b"\x7fELF"):
        _refuse_if_backwards(object_code)
        return object_code
    backwards = _ON_ARM if object_code[18:20] in _ARM else _OBSOLETE
    if not backwards.search(object_code):
        return object_code
    elf = _Elf(object_code)
    found = {
        number: match
        for number, start in enumerate(elf.sections["name"].tolist())
        if (match := backwards.match(elf.names, start))
    }
    for number, match in found.items():
        relocations, kind, rank = match.groups(b"")
        name, section_type = _MODERN[kind]
        if backwards is _OBSOLETE:
            priority = b".%d" % (_LAST_PRIORITY - int(rank)) if rank else b""
            elf.rename(number, relocations + name + priority)
        if not relocations:
            elf.sections["type"][number] = section_type
            elf.reverse_pointers(number)
    # Each inline variable has a section of its own, and those are backwards too.
    elf.move_to_end(sorted(found, key=lambda number: (bool(found[number][1]), -number)))
    return elf.finished()


def _refuse_if_backwards(object_code: bytes) -> None:
    with llvm.ObjectFileRef.from_data(object_code) as file:
        lists = [(s.name(), s.size()) for s in file.sections() if s.name() in _OF_MACH_O_AND_MSVC]
    if len(dict(lists)) < len(lists) or any(size > 8 for _, size in lists):
        raise InputError(
            "This file has several static constructors or destructors, which would run in the "
            "wrong order on this target. Compile it with clang itself, or for an ELF target."
        )


class _Elf:
    """An object file of either width and byte order. Its arrays are views, to be written to."""

    def __init__(self, object_code: bytes) -> None:
        self._bytes = bytearray(object_code)
        self._is_wide, order = object_code[4] == 2, "<" if object_code[5] == 1 else ">"
        half, word, address = (f"{order}u{n}" for n in (2, 4, 8 if self._is_wide else 4))
        self._half, self._word, self._address = map(np.dtype, (half, word, address))
        header: list[Any] = [("", "V24"), ("", address, 2), ("sections", address), ("", "V12")]
        header += [("count", half), ("names", half)]
        self._header = np.frombuffer(self._bytes, header, 1)[0]
        section: list[Any] = [("name", word), ("type", word), ("", address, 2)]
        section += [("offset", address), ("size", address), ("link", word), ("info", word)]
        section += [("", address), ("entry_size", address)]
        if not (count := int(self._header["count"])):  # which is how a longer count is marked
            raise InputError(f"The object has over {_FIRST_RESERVED_SECTION:,} sections. Split it.")
        self.sections = np.frombuffer(self._bytes, section, count, int(self._header["sections"]))
        self.names = self._contents(self._header["names"], np.dtype("u1")).tobytes()

    def rename(self, number: int, name: bytes) -> None:
        self.sections["name"][number] = len(self.names)
        self.names += name + b"\0"

    def reverse_pointers(self, number: int) -> None:
        pointers = self._contents(number, self._address)
        pointers[:] = pointers[::-1]
        for other in np.flatnonzero(self._are(_REL, _RELA) & (self.sections["info"] == number)):
            relocations = self._rows(other, self._address)
            relocations[:, 0] = pointers.nbytes - pointers.itemsize - relocations[:, 0]
            relocations[:] = relocations[::-1]

    def move_to_end(self, numbers: list[int]) -> None:
        """Puts these sections last in the table, which is the order that a linker takes them in."""
        order = [*np.delete(np.arange(len(self.sections)), numbers), *numbers]
        renumbered = np.arange(1 << 16)
        renumbered[order] = np.arange(len(order))
        for group in np.flatnonzero(self._are(_GROUP)):
            members = self._contents(group, self._word)[1:]
            members[:] = renumbered[members]
        for table in np.flatnonzero(self._are(_SYMTAB)):
            homes = self._rows(table, self._half)[:, 3 if self._is_wide else 7]
            homes[:] = renumbered[homes]
        relocating = self._are(_REL, _RELA)
        self.sections["info"][relocating] = renumbered[self.sections["info"][relocating]]
        self.sections["link"] = renumbered[self.sections["link"]]
        self._header["names"] = renumbered[self._header["names"]]
        self.sections[:] = self.sections[order]

    def finished(self) -> bytes:
        """The object's bytes. The table of names has grown, so it goes last."""
        table = self.sections[self._header["names"]]
        table["offset"], table["size"] = len(self._bytes), len(self.names)
        return bytes(self._bytes) + self.names

    def _are(self, *types: int) -> np.ndarray:
        return np.isin(self.sections["type"], types)

    def _contents(self, number: Any, item: np.dtype[Any]) -> np.ndarray:
        offset, size = (int(self.sections[field][number]) for field in ("offset", "size"))
        return np.frombuffer(self._bytes, item, size // item.itemsize, offset)

    def _rows(self, number: Any, item: np.dtype[Any]) -> np.ndarray:
        width = int(self.sections["entry_size"][number]) // item.itemsize
        return self._contents(number, item).reshape(-1, width)
