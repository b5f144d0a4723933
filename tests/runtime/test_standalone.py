"""A whole plan as an object file for AArch64."""

import io

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import cocolab
from cocolab.runtime.standalone import emit_object
from tests.emulation import needs_emulator, run_emulated
from tests.support import Lambda, assert_matches, with_statistics


def test_vgg16_for_aarch64_needs_only_libc():
    with pytest.warns(UserWarning):
        model = cocolab.prune(cocolab.load_model("vgg16"), cocolab.Recipe(connectivity=3.6))
    fast = cocolab.compile(model, torch.zeros(1, 3, 224, 224), target="neon")
    assert list(fast.explain()["kernel"]).count("fkw") >= 12
    elf = ELFFile(io.BytesIO(emit_object(fast.build.plan)))
    symbols = [
        symbol for symbol in elf.get_section_by_name(".symtab").iter_symbols() if symbol.name
    ]
    undefined = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
    assert elf["e_machine"] == "EM_AARCH64"
    assert undefined <= {"sched_yield", "memcpy", "memset"}
    assert "cocolab_run" in {symbol.name for symbol in symbols} - undefined


@needs_emulator
def test_resnet18_in_neon_gives_torchs_answer_under_emulation(tmp_path):
    with pytest.warns(UserWarning, match="untrained"):
        model = with_statistics(cocolab.load_model("resnet18"))
    model, x = cocolab.prune(model, cocolab.Recipe(connectivity=3.6)), torch.randn(1, 3, 45, 64)
    plan = cocolab.compile(model, x, target="neon", threads=2).build.plan
    assert_matches(run_emulated(plan, x, tmp_path), model(x))


def test_a_plan_that_needs_torch_is_refused_by_operator():
    plan = cocolab.compile(Lambda(lambda _, x: x.lgamma()), torch.ones(3)).build.plan
    with pytest.raises(cocolab.Error, match=r"torch: aten\.lgamma"):
        emit_object(plan)


def test_a_plan_that_borrows_its_weights_is_refused():
    plan = cocolab.compile(nn.GRU(4, 128).eval(), torch.ones(2, 1, 4)).build.plan
    with pytest.raises(cocolab.Error, match="outside its block"):
        emit_object(plan)
