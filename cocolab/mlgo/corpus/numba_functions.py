"""Units from Numba functions, compiled again so that no call is inlined yet."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from cocolab.errors import CocolabWarning, Error, InputError
from cocolab.mlgo.corpus.unit import Unit

PROJECT = "numba"
_CHILD = Path(__file__).with_name("numba_child.py")
_UNOPTIMISED = {"NUMBA_OPT": "0", "NUMBA_CPU_NAME": "generic"}


class Specialisation(NamedTuple):
    function: Any  # made by `njit` or `cfunc`
    signature: Any
    name: str


def is_numba_function(value: Any) -> bool:
    from numba.extending import is_jitted

    return is_jitted(value) or _is_cfunc(value)


def specialisations_of(function: Any) -> list[Specialisation]:
    name = function.__name__
    signatures = [function._sig] if _is_cfunc(function) else function.nopython_signatures
    if not signatures:
        raise InputError(f"Numba has not compiled {name} yet. Call it, or give njit a signature.")
    if len(signatures) == 1:
        return [Specialisation(function, signatures[0], name)]
    return [
        Specialisation(function, s, f"{name}({', '.join(map(str, s.args))})") for s in signatures
    ]


def numba_units(wanted: Sequence[Specialisation]) -> list[Unit]:
    """A unit for each specialisation, in order."""
    outcomes = _compile_in_a_child([_job(each) for each in wanted]) if wanted else []
    return [
        Unit(PROJECT, each.name, "Numba", _for_size(done.get("text") or _as_it_is(each, done)))
        for each, done in zip(wanted, outcomes, strict=True)
    ]


def _is_cfunc(value: object) -> bool:
    from numba.core.ccallback import CFunc

    return isinstance(value, CFunc)


def _job(wanted: Specialisation) -> bytes | str:
    """The function pickled, or else the reason why it cannot be."""
    from numba import cloudpickle

    function, is_cfunc = wanted.function, _is_cfunc(wanted.function)
    compiler = function._compiler
    options = compiler.targetoptions | {"locals": dict(compiler.locals)}
    try:
        return cloudpickle.dumps((compiler.py_func, wanted.signature, options, is_cfunc))
    except Exception as error:  # It may refer to anything.
        return f"{type(error).__name__}: {error}"


def _compile_in_a_child(jobs: list[bytes | str]) -> list[dict[str, str]]:
    environment = {name: text for name, text in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= _UNOPTIMISED | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch, "jobs"), Path(scratch, "results")
        given.write_bytes(pickle.dumps(jobs))
        command = [sys.executable, "-P", str(_CHILD), str(given), str(results)]
        done = subprocess.run(command, env=environment, input=b"", capture_output=True)
        if not results.exists():
            said = done.stderr.decode(errors="replace")[-1000:]
            raise Error(f"Numba's process ended with status {done.returncode}. {said}")
        return json.loads(results.read_text())


def _as_it_is(wanted: Specialisation, failure: dict[str, str]) -> str:
    """Numba's optimised module, which will do for evictions but leaves little to inline."""
    function = wanted.function
    problem = f"Cannot compile {wanted.name} in another process ({failure['error'][:300]})"
    if _is_cfunc(function):
        is_at_hand, arguments = not function.cache_hits, []
    else:
        is_at_hand = function.signatures and not function.stats.cache_hits
        arguments = [wanted.signature.args] if is_at_hand else []
    if not is_at_hand:
        raise InputError(f"{problem}, and its IR is not at hand. Compile it with cache=False.")
    message = f"{problem}. It is taken as Numba optimised it, so few calls are left to inline."
    warnings.warn(message, CocolabWarning, stacklevel=2)
    return function.inspect_llvm(*arguments)


def _for_size(text: str) -> bytes:
    """Bitcode in which every function may be inlined, and is marked as `clang -Oz` marks it."""
    text = re.sub(r"(?m)^attributes #.*", _without_bans, text)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        for function in module.functions:
            if not function.is_declaration:
                function.add_function_attribute("minsize")
                function.add_function_attribute("optsize")
        return module.as_bitcode()


def _without_bans(group: re.Match[str]) -> str:
    allowed = re.sub(r" (noinline|optnone)(?= )", "", group[0])
    return allowed.replace("{ }", "{ optsize }")  # A group may not be empty.
