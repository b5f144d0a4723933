"""Apache TVM, tuned for this machine and these threads by its own search, MetaSchedule."""

import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from cocolab.explore.bench.rivals.subject import (
    CONVERTERS,
    ConversionError,
    Subject,
    Tuned,
    run_converter,
)

FEW_TRIALS = 64  # for each kernel: a single round of MetaSchedule as it comes
_ON_FAST_CORES = 1


def on_tvm(subject: Subject, threads: int) -> Tuned:
    # Its pool cannot grow later, and by default it pins threads, the caller's among them.
    os.environ.update(TVM_NUM_THREADS=str(max(threads, os.cpu_count() or 1)), TVM_BIND_THREADS="0")
    import tvm

    seconds = subject.tuning_seconds

    def tune(folder: Path) -> None:
        result = folder / "network.so"
        arguments = subject.onnx, result, threads, seconds
        run_converter(sys.executable, CONVERTERS / "to_tvm.py", *arguments, result=result)

    set_threads = tvm.get_global_func("runtime.config_threadpool")
    set_threads(_ON_FAST_CORES, threads)
    if tvm.runtime.num_threads() != threads:
        raise ConversionError(f"Its pool cannot have {threads} threads.")
    search = f"{llvm.get_host_cpu_name()}-{threads}-threads-{seconds:g}-s"
    folder = subject.converted(f"tvm-{version('apache-tvm')}-{search}", tune)
    library = tvm.runtime.load_module(str(folder / "network.so"))
    network = tvm.runtime.vm.VirtualMachine(library, tvm.cpu())["main"]
    example = subject.example.numpy()

    def run() -> list[np.ndarray]:
        if tvm.runtime.num_threads() != threads:  # one pool serves every network
            set_threads(_ON_FAST_CORES, threads)
        answer = network(tvm.runtime.tensor(example))
        results = [answer] if isinstance(answer, tvm.runtime.Tensor) else answer
        return [result.numpy() for result in results]

    trials = json.loads((folder / "trials.json").read_text())
    effort = f"had {seconds:g} s of tuning: {sum(trials)} trials for its {len(trials)} kernels."
    if sum(trials) < FEW_TRIALS * len(trials):
        effort += f" That is under {FEW_TRIALS} a kernel, so it may be far from its best."
    return Tuned(run, effort)


def missing_linker() -> str:
    if any(map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))):
        return ""
    return "It needs a C++ compiler, to link its library."
