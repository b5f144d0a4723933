"""A project's size once it is linked, which keeps one copy of each inline function."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cocolab.mlgo.llvm.objects import Size, size_of

# -Bsymbolic, or every function that is called would also cost a stub, to the policy's credit.
_OPTIONS = ("-shared", "-Bsymbolic", "--allow-multiple-definition")
_NO_RUNTIME = "--defsym=__dso_handle=_DYNAMIC"  # the one symbol that C++ needs of the start files


def linked_size(objects: Sequence[bytes]) -> Size | None:
    """As a shared library. None if there is no linker, or it refuses them."""
    if (linker := shutil.which("ld.lld") or shutil.which("ld")) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, contents in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(contents)
        Path(folder, "objects").write_text("\n".join(names))
        command = [linker, *_OPTIONS, _NO_RUNTIME, "-o", "linked", "@objects"]
        if subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode:
            return None
        return size_of(Path(folder, "linked").read_bytes())
