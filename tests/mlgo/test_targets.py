"""IR for other systems than this one, such as Xcode's clang makes."""

import io
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from elftools.elf.elffile import ELFFile

from cocolab import mlgo
from cocolab.mlgo.episodes import EVICTION, INLINING, play
from cocolab.mlgo.llvm.objects import function_sizes, size_of
from tests.mlgo.programs import beatable, calling, unit_of

APPLE_SILICON, INTEL_MAC = "arm64-apple-macosx15.0.0", "x86_64-apple-macosx14.0.0"
FROM_XCODE = """
target triple = "arm64-apple-macosx15.0.0"
declare void @fill(ptr)
define void @large_frame(i64 %n) #0 {
  %fixed = alloca [100000 x i8]
  %sized = alloca i8, i64 %n
  call void @fill(ptr %fixed)
  call void @fill(ptr %sized)
  ret void
}
attributes #0 = { minsize nounwind optsize ssp uwtable(sync) "frame-pointer"="non-leaf" PROBE
  "target-cpu"="apple-m1" "target-features"="+neon,+v8.5a,+zcm,+zcz" }
"""


def for_target(triple, unit):
    return replace(unit, code=f'target triple = "{triple}"\n'.encode() + unit.code)


@pytest.mark.parametrize(("problem", "is_bitcode"), [(INLINING, True), (EVICTION, False)])
def test_xcodes_ir_compiles_and_still_probes_the_stack(problem, is_bitcode):
    def compiled(probe):
        unit = unit_of(text := FROM_XCODE.replace("PROBE", probe))
        if is_bitcode:
            unit = replace(unit, code=llvm.parse_assembly(text).as_bitcode())
        return mlgo.compile_file(unit, problem=problem)

    probing = compiled('"probe-stack"="__chkstk_darwin"')
    assert probing.size > compiled("").size
    assert probing.contents == compiled('"probe-stack"="inline-asm"').contents


def test_mach_o_gives_the_sizes_that_elf_does():
    """The instructions of these functions are the same on both systems."""
    mach_o, elf = (
        play(INLINING, for_target(triple, beatable(0)), None).object_code
        for triple in (APPLE_SILICON, "aarch64-linux-gnu")
    )
    symbols = ELFFile(io.BytesIO(elf)).get_section_by_name(".symtab").iter_symbols()
    sizes = {s.name: s["st_size"] for s in symbols if s["st_size"]}
    assert len(sizes) >= 24
    assert function_sizes(mach_o) == sizes


@pytest.mark.parametrize("triple", [INTEL_MAC, "thumbv7m-none-eabi", "s390x-linux-gnu"])
def test_functions_sizes_add_up_to_the_code(triple):
    made = play(INLINING, for_target(triple, calling(0)[0]), None).object_code
    sizes = function_sizes(made)
    assert "main" in sizes
    assert sum(sizes.values()) == pytest.approx(size_of(made).code, abs=16 * len(sizes))


def test_training_learns_on_mach_o():
    seen, held_out = ([for_target(APPLE_SILICON, beatable(seed))] for seed in (0, 1))
    run = {"rounds": 2, "modules": 1, "validate_every": 2, "jobs": 1}
    history = mlgo.train(INLINING, seen, validation=held_out, **run).history
    assert not history.failed.any()
    assert history.change.iloc[-1] < history.change.iloc[0] == 0
