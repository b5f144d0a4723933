"""A whole plan as an object file for AArch64."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import cocolab
from cocolab.runtime.standalone import emit_object
from cocolab.runtime.walker import COUNTER_BYTES
from tests.support import assert_matches, with_statistics

# Reads the constants and the arena from standard input, and writes the arena back.
DRIVER = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
void cocolab_run(char *, char *, char *, char *);
static _Alignas(64) char constants[CONSTANTS], arena[ARENA], scratch[2][SCRATCH], counts[COUNTERS];
static void *work(void *own) { cocolab_run(constants, arena, own, counts); return 0; }
int main(void) {
    pthread_t helper;
    if (!fread(constants, CONSTANTS, 1, stdin) || !fread(arena, ARENA, 1, stdin)) return 1;
    pthread_create(&helper, 0, work, scratch[1]);
    work(scratch[0]);
    pthread_join(helper, 0);
    return !fwrite(arena, ARENA, 1, stdout);
}
"""


def test_vgg16_for_aarch64_needs_only_libc():
    with pytest.warns(UserWarning):
        model = cocolab.prune(cocolab.load_model("vgg16"), cocolab.Recipe(connectivity=3.6))
    fast = cocolab.compile(model, torch.zeros(1, 3, 224, 224), target="neon")
    assert list(fast.explain()["kernel"]).count("fkw") >= 12
    elf = ELFFile(io.BytesIO(emit_object(fast._plan)))
    symbols = [
        symbol for symbol in elf.get_section_by_name(".symtab").iter_symbols() if symbol.name
    ]
    undefined = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
    assert elf["e_machine"] == "EM_AARCH64"
    assert undefined <= {"sched_yield", "memcpy", "memset"}
    assert "cocolab_run" in {symbol.name for symbol in symbols} - undefined


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
def test_resnet18_in_neon_gives_torchs_answer_under_emulation(tmp_path):
    with pytest.warns(UserWarning, match="untrained"):
        model = with_statistics(cocolab.load_model("resnet18"))
    model, x = cocolab.prune(model, cocolab.Recipe(connectivity=3.6)), torch.randn(1, 3, 45, 64)
    plan = cocolab.compile(model, x, target="neon", threads=2)._plan
    (tmp_path / "network.o").write_bytes(emit_object(plan))
    (tmp_path / "driver.c").write_text(DRIVER)
    sizes = {
        "CONSTANTS": plan.constants.size,
        "ARENA": plan.arena_bytes,
        "SCRATCH": plan.scratch_bytes,
        "COUNTERS": len(plan.steps) * COUNTER_BYTES,
    }
    link = ["aarch64-linux-gnu-gcc", "-static", "-pthread", "driver.c", "network.o", "-o", "run"]
    subprocess.run(
        link + [f"-D{name}={size}" for name, size in sizes.items()], cwd=tmp_path, check=True
    )

    put, _, take = plan.actions
    arena = np.full(plan.arena_bytes // 4, np.nan, np.float32)
    arena[plan.offsets[put.buffer] // 4 :][: x.numel()] = x.flatten()
    given = plan.constants.tobytes() + arena.tobytes()
    done = subprocess.run(
        ["qemu-aarch64", tmp_path / "run"], input=given, capture_output=True, check=True
    )
    answer = np.frombuffer(done.stdout, np.float32, 1000, plan.offsets[take.buffer])
    assert_matches(torch.tensor(answer)[None], model(x))


def test_a_plan_that_needs_torch_is_refused_by_operator():
    plan = cocolab.compile(nn.Sigmoid(), torch.ones(3))._plan
    with pytest.raises(cocolab.Error, match="torch: sigmoid"):
        emit_object(plan)
