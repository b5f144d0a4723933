"""What `compile_file` makes must behave as clang's own object does, or be refused."""

import io
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

import cocolab
from cocolab import mlgo
from cocolab.mlgo.corpus.clang import find_clang
from cocolab.mlgo.episodes import PROBLEMS
from tests.mlgo.programs import unit_of

LIFETIMES = r"""
extern "C" int printf(const char *, ...);
struct Loud { int n; Loud(int n) : n(n) { printf("+%d ", n); } ~Loud() { printf("-%d ", n); } };
inline Loud first(1);
inline Loud second(2);
Loud third(3), early __attribute__((init_priority(300))) (4);
thread_local Loud local(5);
__attribute__((constructor(200))) static void a() { printf("a "); }
__attribute__((constructor(200))) static void b() { printf("b "); }
__attribute__((destructor)) static void c() { printf("c "); }
__attribute__((destructor)) static void d() { printf("d "); }
__attribute__((destructor(200))) static void e() { printf("e "); }
int main() { printf("main%d ", local.n); }
"""
CONSTRUCTORS = """
declare void @a()
declare void @b()
declare void @c()
@llvm.global_ctors = appending global [3 x {i32, ptr, ptr}] [
  {i32, ptr, ptr} {i32 65535, ptr @a, ptr null},
  {i32, ptr, ptr} {i32 65535, ptr @b, ptr null},
  {i32, ptr, ptr} {i32 200, ptr @c, ptr null}]
"""


@pytest.fixture
def clang():
    try:
        return find_clang().program
    except cocolab.Error as error:
        pytest.skip(f"This needs clang: {error}")


def constructors_for(triple):
    unit = unit_of(f'target triple = "{triple}"{CONSTRUCTORS}')
    return mlgo.compile_file(unit, policy="llvm").contents


def test_constructors_and_destructors_run_in_clangs_order_with_every_linker(clang, tmp_path):
    (source := tmp_path / "a.cpp").write_text(LIFETIMES)
    mlgo.compile_file(source, flags=["-std=c++17"]).save(tmp_path / "a.o")

    def output_of(*arguments):
        command = [clang, "--driver-mode=g++", "-std=c++17", *arguments, "-o", "a"]
        failed = subprocess.run(command, cwd=tmp_path, capture_output=True).returncode
        return None if failed else subprocess.check_output(tmp_path / "a")

    if not (expected := output_of(source)):
        pytest.skip("This clang cannot link C++.")
    assert output_of("a.o") == expected
    assert output_of("a.o", "-fuse-ld=lld") in (expected, output_of(source, "-fuse-ld=lld"))


@pytest.mark.parametrize("machine", ["x86_64", "i386", "aarch64", "armv7", "s390x"])
def test_constructors_are_in_init_arrays(machine):
    file = ELFFile(io.BytesIO(constructors_for(f"{machine}-unknown-linux-gnu")))
    symbols, found = file.get_section_by_name(".symtab"), {}
    for section in file.iter_sections():
        if section["sh_type"] in ("SHT_REL", "SHT_RELA"):
            array = file.get_section(section["sh_info"])
            assert array["sh_type"] == "SHT_INIT_ARRAY"
            entries = sorted((r["r_offset"], r["r_info_sym"]) for r in section.iter_relocations())
            found[array.name] = [symbols.get_symbol(number).name for _, number in entries]
    assert found == {".init_array": ["a", "b"], ".init_array.200": ["c"]}


def test_constructors_that_would_run_backwards_are_refused():
    with pytest.raises(cocolab.Error, match="wrong order"):
        constructors_for("arm64-apple-macosx")


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("text", ["define void @f() { ret void }", "@x = global i32 1"])
def test_a_module_that_needs_no_register_compiles(problem, text):
    made = [
        mlgo.compile_file(
            unit_of(text), problem=problem, policy=policy, keep_smaller=False
        ).contents
        for policy in ("learned", "llvm")
    ]
    assert made[0] == made[1]


@pytest.mark.parametrize(
    "flag",
    [
        *("-fsanitize=address", "-fsanitize=undefined,thread", "--coverage", "-mcmodel=large"),
        *("-fprofile-generate=here", "-fprofile-instr-generate", "-femulated-tls", "-mllvm"),
    ],
)
def test_a_flag_that_would_silently_do_nothing_is_refused(flag, tmp_path):
    (tmp_path / "flags").write_text(flag)
    for given in (flag, f"@{tmp_path / 'flags'}"):
        with pytest.raises(cocolab.Error, match=f"{flag} needs clang's own back end"):
            mlgo.compile_file("a.c", flags=[given])


def test_the_front_ends_flags_take_effect(clang, tmp_path):
    (source := tmp_path / "a.c").write_text("const char *s = S; int f(int x) { return x + 1; }")
    flags = ['-DS="two words"', "-fsanitize=undefined", "-mcmodel=small"]
    made = mlgo.compile_file(source, flags=flags).contents
    assert b"two words" in made and b"__ubsan_handle_add_overflow" in made
    with pytest.raises(cocolab.Error, match="no bitcode"):
        mlgo.compile_file(source, flags=[*flags, "-fsyntax-only"])
