"""Builds and runs what `export` writes."""

import os
import platform
import subprocess

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-pthread"]
OUTER_MAKE = "MAKEFLAGS", "MFLAGS", "MAKELEVEL"
CROSS = "aarch64-linux-gnu-gcc"

on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="links for x86-64 Linux"
)


def call(folder, *command):
    # Under `make test`, an inner make would look for the outer one's job server.
    environment = {name: x for name, x in os.environ.items() if name not in OUTER_MAKE}
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, cwd=folder, env=environment, **options)


def succeed(folder, *command):
    done = call(folder, *command)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def link(folder, compiler="cc", main="network_example.c"):
    """Gives the command that runs the program."""
    options = ["-static"] if compiler == CROSS else []
    sources = main, "network.c", "network_kernels.o"
    succeed(folder, compiler, "-std=c99", *STRICT, *options, *sources, "-o", "program")
    return ["qemu-aarch64", "./program"] if compiler == CROSS else ["./program"]


def answer(folder, program, inputs, like, *options):
    """The program's outputs, as a list of tensors of the types in `like`."""
    like, files = pytree.tree_leaves(like), ["--runs", "0"]
    for number, tensor in enumerate(inputs):
        tensor.numpy().tofile(folder / f"in{number}")
        files += ["--input", f"in{number}"]
    for number in range(len(like)):
        files += ["--output", f"out{number}"]
    succeed(folder, *program, *files, *options)
    arrays = (np.fromfile(folder / f"out{n}", t.detach().numpy().dtype) for n, t in enumerate(like))
    return [torch.tensor(array).view(t.shape) for array, t in zip(arrays, like, strict=True)]
