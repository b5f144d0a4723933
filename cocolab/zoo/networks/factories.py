"""The user's own network, named as `file.py:factory`."""

import sys
import uuid
from pathlib import Path
from types import ModuleType

from torch import nn

from cocolab.errors import Error, FileError, InputError
from cocolab.support.options import suggest


def build(file: Path, factory: str) -> nn.Module:
    """Run the file, and call its function or class with no arguments."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {file}: {error.strerror}.") from error
    # Like a script, the file may import its neighbours.
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)
    try:
        model = _call(_run(source, file), factory)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{file}:{factory} failed with {type(error).__name__}: {error}. The file must run when "
            f"imported, and {factory}() must need no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise InputError(f"{file}:{factory} must give an nn.Module, not {type(model).__name__}.")
    return model


def _run(source: bytes, file: Path) -> ModuleType:
    # Not an import, whose caches would hide an edit made between two cells of a notebook.
    module = ModuleType(f"_cocolab_factory_{uuid.uuid4().hex}")
    module.__file__ = str(file.resolve())
    sys.modules[module.__name__] = module  # Dataclasses and torch.export look for it here.
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def _call(module: ModuleType, factory: str) -> object:
    names = [name for name, value in vars(module).items() if callable(value)]
    if factory not in names:
        advice = suggest(factory, names) if names else "Define one that gives the network."
        raise InputError(f"{module.__file__} has no function or class {factory!r}. {advice}")
    found = getattr(module, factory)
    return found if isinstance(found, nn.Module) else found()
