"""The default corpus, which needs neither clang nor a network: cocolab's kernels and Numba code."""

import contextlib
import hashlib
import io
import json
import sys
import zipfile
import zlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from cocolab.kernels.jit.machine_code import generator_version
from cocolab.kernels.targets import Target, target_named
from cocolab.mlgo.corpus.kernel_samples import kernel_units
from cocolab.mlgo.corpus.numba_functions import Specialisation, numba_units
from cocolab.mlgo.corpus.numba_samples import SIGNATURES
from cocolab.mlgo.corpus.unit import Unit
from cocolab.storage import Blocks
from cocolab.support.files import cache_folder, write_whole

_LIST = "units.json"
_DAMAGE = (OSError, EOFError, ValueError, LookupError, RuntimeError, zipfile.BadZipFile, zlib.error)


def embedded_corpus() -> list[Unit]:
    target = target_named("host")
    path = cache_folder("corpus") / f"embedded-{_key(target)}.zip"
    with contextlib.suppress(*_DAMAGE):
        return _read(path)
    samples = [Specialisation(f, signature, f.__name__) for f, signature in SIGNATURES.items()]
    units = kernel_units(target) + numba_units(samples)
    with contextlib.suppress(OSError):  # Without a cache everything still works.
        _write(path, units)
    return units


def _key(target: Target) -> str:
    """A digest of all that the units depend on. This file's text stands for the format."""
    here = Path(__file__)
    sources = [here, here.with_name("unit.py"), *here.parent.glob("numba_*.py")]
    texts = [path.read_bytes() for path in sorted([*sources, here.with_name("kernel_samples.py")])]
    tools = sys.version, version("numba"), version("numpy"), generator_version(), Blocks.height
    return hashlib.sha256(repr((texts, tools, target)).encode()).hexdigest()[:32]


def _read(path: Path) -> list[Unit]:
    with zipfile.ZipFile(path) as archive:
        listed = json.loads(archive.read(_LIST))
        return [Unit(**fields | {"code": archive.read(fields["code"])}) for fields in listed]


def _write(path: Path, units: list[Unit]) -> None:
    listed = [asdict(unit) | {"code": f"{unit.project}/{unit.name}"} for unit in units]
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_LIST, json.dumps(listed))
        for unit, fields in zip(units, listed, strict=True):
            archive.writestr(fields["code"], unit.code)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content.getvalue())
