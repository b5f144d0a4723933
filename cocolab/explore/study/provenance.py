"""Names the software that a result was measured with."""

from functools import cache
from importlib.metadata import version

from cocolab.support.digests import package_digest

UNKNOWN_SOFTWARE = "not recorded"


@cache
def software() -> str:
    libraries = (f"{name} {version(name)}" for name in ("torch", "numpy", "numba", "llvmlite"))
    return ", ".join([f"cocolab {version('cocolab')} ({package_digest()[:8]})", *libraries])
