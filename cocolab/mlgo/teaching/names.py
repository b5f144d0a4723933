"""C++'s and Numba's mangled names, as their authors wrote them."""

import contextlib
import ctypes
import re
from functools import cache, lru_cache

_RUNTIMES = ("libstdc++.so.6", "libc++abi.dylib")
_LONGEST_MANGLED = 1000


@lru_cache(4096)
def demangled(name: str) -> str:
    """The name as its author wrote it, or unchanged where the system has no C++ runtime."""
    if not name.startswith("_Z") or len(name) > _LONGEST_MANGLED or not (runtime := _runtime()):
        return name
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    if not (found := demangle(name.encode(), None, None, None)):
        return name
    plain = ctypes.string_at(found).decode(errors="replace")
    runtime.free(found)
    return re.sub(r"\[abi:[^]]*\]", "", plain)


def short_name(name: str) -> str:
    """The name without its result, parameters, template arguments and outer namespaces."""
    if (plain := demangled(name)) == name:
        return name
    plain, operator, *_ = *re.split(r"(\boperator\b(?:\(\)|[^(]*))", plain, maxsplit=1), ""
    count = 1
    while count:
        plain, count = re.subn(r"<[^<>]*>|\([^()]*\)( const)?", "", plain)
    return "::".join(plain.rpartition(" ")[2].strip().split("::")[-2:]).lstrip(":") + operator


@cache
def _runtime() -> ctypes.CDLL | None:
    for library in _RUNTIMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(library)
    return None
