"""Opens JupyterLab on the user's own copy of the notebooks."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from cocolab.errors import FileError
from cocolab.files import write_whole

FIRST_NOTEBOOK = "workbench.ipynb"


def shipped_notebooks() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return next(path for home in (package, package.parent) if (path := home / "notebooks").is_dir())


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy those that are missing. One that is there may hold the user's edits, and is left."""
    shipped, copied = shipped_notebooks(), []
    for source in sorted(shipped.rglob("*.ipynb")):
        copy = folder / source.relative_to(shipped)
        if ".ipynb_checkpoints" in source.parts or os.path.lexists(copy):
            continue
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot make the folder {copy.parent}: {error.strerror}.") from error
        write_whole(copy, source.read_bytes())
        copied.append(copy)
    return copied


def jupyter_command(folder: Path, options: Sequence[str]) -> list[str]:
    """Jupyter's token, and its listening on this machine alone, are left as they are."""
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    opening = [
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{FIRST_NOTEBOOK}",
    ]
    return [sys.executable, "-m", "jupyterlab", *opening, *as_root, *options]


def become(command: list[str]) -> None:
    """Hand this process over, so that signals reach Jupyter and torch's memory is given back."""
    sys.stdout.flush()
    if sys.platform == "win32":  # where exec would return to the prompt at once
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)
