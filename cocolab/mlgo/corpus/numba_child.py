"""The program that compiles Numba functions unoptimised: `python numba_child.py JOBS RESULTS`.

Numba reads its level of optimisation once for a process, so this needs one of its own.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import numba


def module_text(function: Any, signature: Any, options: dict[str, Any], is_cfunc: bool) -> str:
    if is_cfunc:
        return numba.cfunc(signature, **options)(function).inspect_llvm()
    bare: dict[str, Any] = options | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.jit(signature, **bare)(function)
    return compiled.inspect_llvm(compiled.signatures[0])


def main(jobs: str, results: str) -> None:
    outcomes = []
    for job in pickle.loads(Path(jobs).read_bytes()):
        try:
            if isinstance(job, str):  # It says why the function could not be sent.
                outcomes.append({"error": job})
            else:
                outcomes.append({"text": module_text(*pickle.loads(job))})
        except Exception as error:  # Unpickling and typing run the user's code.
            outcomes.append({"error": f"{type(error).__name__}: {error}"})
    Path(results).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
