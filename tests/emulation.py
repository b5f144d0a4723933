"""Runs a plan for AArch64 under qemu."""

import math
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from cocolab.runtime.standalone import emit_object
from cocolab.runtime.walker import COUNTER_BYTES


def needs(*programs):
    """With CI set, a test that lacks its programs fails instead."""
    lacking = [name for name in programs if not shutil.which(name)]
    skips = bool(lacking) and not os.environ.get("CI")
    return pytest.mark.skipif(skips, reason=f"needs {' and '.join(lacking)} on the PATH")


needs_emulator = needs("qemu-aarch64", "aarch64-linux-gnu-gcc")

# Reads the constants and the arena from standard input, and writes the arena back.
DRIVER = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
void cocolab_run(long, long, char *, char *, char *, long, long, char *, long *, long);
static _Alignas(64) char constants[CONSTANTS], arena[ARENA], scratch[2][SCRATCH], counts[COUNTERS];
static long bell;
static void *work(void *own) {
    cocolab_run(0, STEPS, constants, arena, own, own != scratch[0], 2, counts, &bell, 0);
    return 0;
}
int main(void) {
    pthread_t helper;
    if (!fread(constants, CONSTANTS, 1, stdin) || !fread(arena, ARENA, 1, stdin)) return 1;
    pthread_create(&helper, 0, work, scratch[1]);
    work(scratch[0]);
    pthread_join(helper, 0);
    return !fwrite(arena, ARENA, 1, stdout);
}
"""


def run_emulated(plan, x, folder):
    """For a plan with one input and one result."""
    (folder / "network.o").write_bytes(emit_object(plan))
    (folder / "driver.c").write_text(DRIVER)
    sizes = {
        "CONSTANTS": plan.constants.size,
        "ARENA": plan.arena_bytes,
        "SCRATCH": plan.scratch_bytes,
        "STEPS": len(plan.steps),
        "COUNTERS": len(plan.steps) * COUNTER_BYTES,
    }
    link = ["aarch64-linux-gnu-gcc", "-static", "-pthread", "driver.c", "network.o", "-o", "run"]
    subprocess.run(
        link + [f"-D{name}={size}" for name, size in sizes.items()], cwd=folder, check=True
    )

    put, _, take = plan.actions
    arena = np.full(plan.arena_bytes // 4, np.nan, np.float32)
    arena[plan.offsets[put.buffer] // 4 :][: x.numel()] = x.flatten()
    given = plan.constants.tobytes() + arena.tobytes()
    done = subprocess.run(
        ["qemu-aarch64", folder / "run"], input=given, capture_output=True, check=True
    )
    answer = np.frombuffer(
        done.stdout, np.float32, math.prod(take.shape), plan.offsets[take.buffer]
    )
    return torch.tensor(answer).view(take.shape)
