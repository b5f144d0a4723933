"""`cocolab mlgo`, and the late imports that let it run without torch."""

import os
import pickle
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import cocolab
from cocolab.cli import mlgo as commands
from cocolab.cli import mlgo_tables
from cocolab.cli.compiler_line import read_line
from cocolab.cli.grids import grid_from
from cocolab.cli.groups import flags_from
from cocolab.mlgo.corpus.clang import find_clang
from cocolab.mlgo.corpus.index import write_index
from cocolab.mlgo.llvm.objects import function_sizes, size_of
from cocolab.mlgo.policy import untrained
from tests.support import in_new_process

CALLS = """
declare void @sink(i32)
define internal void @helper(i32 %x) minsize optsize {
SINKS
  ret void
}
define void @first(i32 %x) minsize optsize {
  call void @helper(i32 %x)
  call void @helper(i32 7)
  call void @helper(i32 9)
  ret void
}
""".replace("SINKS", "  call void @sink(i32 %x)\n" * 12)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """A source, and a policy that inlines every call, which here is a mistake."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    Path("[red]src").mkdir()
    for path in ("calls.ll", "[red]src/calls.ll"):
        Path(path).write_text(CALLS)
    shape = untrained("inlining")
    shape.with_weights(0 * shape.weights + 0.001).save("always.safetensors")
    shape.save("policy.safetensors")
    untrained("eviction").save("eviction.safetensors")


def code_in(path):
    return size_of(Path(path).read_bytes()).code


def test_compile_obeys_the_policy_and_leaves_only_the_object(cli):
    before = set(Path().iterdir())
    code, out, errors = cli("mlgo", "compile", "-c", "[red]src/calls.ll", "--policy", "llvm")
    assert (code, errors) == (0, "")
    assert out == f"calls.o: {code_in('calls.o')} bytes of code, inlining by LLVM\n"
    assert set(Path().iterdir()) - before == {Path("calls.o")}

    always = "mlgo", "compile", "calls.ll", "--policy", "always.safetensors"
    bare = *always, "--no-keep-smaller"
    assert cli(*bare, "-o", "inlined.o")[1].endswith("inlining by the policy\n")
    assert code_in("inlined.o") > code_in("calls.o")
    for words in ([], ["--keep-smaller"]):
        assert cli(*always, "-okept.o", *words)[1].endswith("by LLVM\n")
        assert code_in("kept.o") == code_in("calls.o")
    assert "by a search" in cli(*bare, "-o", "found.o", "--search", 8)[1]
    assert code_in("found.o") < code_in("inlined.o")


@pytest.mark.parametrize("options", ["--policy eviction.safetensors", "--for Speed --policy LLVM"])
def test_compile_for_speed(cli, options):
    assert "eviction by" in cli("mlgo", "compile", "calls.ll", *options.split())[1]


@pytest.fixture
def _clang():
    try:
        find_clang()
    except cocolab.Error as error:
        pytest.skip(f"C needs clang: {error}")


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.usefixtures("_clang")
@pytest.mark.parametrize(
    "words",
    [["-o", "my $1 #.h"], ["-MD", "-MF", "a.c"], ["-Wp,-MMD,my $1 #.h"], ["@flags"]],
    ids=" ".join,
)
def test_compile_overwrites_nothing_that_clang_reads(cli, words):
    Path("my $1 #.h").write_text("int f(void);")
    Path("a.c").write_text('#include "my $1 #.h"')
    Path("flags").write_text("-MD -MFflags")
    before = files()
    code, _, errors = cli("mlgo", "compile", "a.c", "--policy", "llvm", *words)
    assert code == 1 and "is an input" in errors
    assert files() == before


@pytest.mark.usefixtures("_clang")
def test_a_failed_compilation_leaves_the_old_rule(cli):
    Path("a.c").write_text("int f(void) { return }")
    Path("a.d").write_text("a.o: a.c old.h")
    before = files()
    assert cli("mlgo", "compile", "a.c", "-MD")[0] == 1
    assert files() == before


@pytest.mark.usefixtures("_clang")
def test_a_makefiles_flags_reach_clang_whole(cli):
    Path("[red]src/name.h").write_text("#define NAME JOINED(PREFIX)\n")
    Path("a.c").write_text(
        '#include "name.h"\n_Static_assert(__STDC_VERSION__ == 199901 && (char)-1 > 0, "");\n'
        "int NAME(void) { return 1; }\n"
    )
    line = "-c -fno-common -funsigned-char -I [red]src -std=c99 -MMD -o [red]src/b.o a.c"
    code, _, errors = cli("mlgo", "compile", *line.split(), "--", "-DJOINED(x)=x", "-DPREFIX=own")
    assert (code, errors) == (0, "")
    assert list(function_sizes(Path("[red]src/b.o").read_bytes())) == ["own"]
    assert Path("[red]src/b.d").read_text() == "[red]src/b.o: a.c [red]src/name.h\n"


def test_a_flags_value_is_not_taken_for_the_source():
    flags = ["-include", "first.c", "-D", "FILE=x.c", "-MD", "-MT", "b.c"]
    line = read_line([*flags, "-MF", "deps.c", "in/a.b.c"], [])
    assert line == (Path("in/a.b.c"), Path("a.b.o"), flags, Path("deps.c"), [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile calls.ll -o [red]src/../calls.ll", "is an input"),
        ("compile calls.ll --policy always.safetensors -o always.safetensors", "is an input"),
        ("compile absent.ll -o nowhere/a.o", "Cannot write nowhere/a.o"),
        ("compile calls.ll -o [red]src", "Cannot write [red]src"),
        (f"compile calls.ll -o {'x' * 300}", "Cannot write"),
        ("compile calls.ll -o", "-o takes"),
        ("compile calls.ll -I", "-I needs a value"),
        ("compile absent.ll", "no file absent.ll"),
        ("compile notes.txt", "Give one C, C++"),
        ("compile calls.ll b.c", "calls.ll, b.c"),
        ("compile calls.ll -S", "only object code"),
        ("compile calls.ll -x c++", "suffix"),
        ("compile calls.ll --keep-smaler", "Did you mean --keep-smaller"),
        ("compile calls.ll --no-keep-smaler", "Did you mean --no-keep-smaller"),
        ("compile calls.ll -MD -o calls.d", "both the object and its rule"),
        ("compile calls.ll --policy lerned", "no policy file"),
        ("compile calls.ll --for size --policy eviction.safetensors", "is for eviction"),
        ("corpus built --projects absent", "Unknown project 'absent'"),
        ("train inline calls.ll --folder run", "Did you mean 'inlining'"),
        ("evaluate inlining absent --csv nowhere/a.csv", "Cannot write"),
        ("evaluate inlining calls.ll --csv calls.ll", "is an input"),
        ("evaluate inlining [red]src --csv [red]src/calls.ll", "may be an input"),
        ("train inlining calls.ll --start policy.safetensors --folder .", "is an input"),
        ("evaluate inlining calls.ll --split test", "no module in its 'test' split"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(cli, line, message):
    before = files()
    code, out, errors = cli("mlgo", *line.split())
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert files() == before


def test_what_is_not_a_plain_file_is_not_replaced(cli):
    os.mkfifo("pipe")
    assert cli("mlgo", "compile", "calls.ll", "-o", "pipe")[0] == 1
    assert Path("pipe").is_fifo()


def test_corpus_lists_projects_by_split(cli, monkeypatch):
    def build(folder, *, projects, jobs):
        assert jobs == 1
        splits = zip(projects, ("test", "train", "train"), strict=True)
        write_index(folder, {name: {"split": s, "units": {"a": "", "b": ""}} for name, s in splits})
        return folder

    monkeypatch.setattr(cocolab.mlgo, "build_corpus", build)
    out = cli("mlgo", "corpus", ".", "--projects", "z, Y,x", "--jobs", 1)[1]
    assert "train x, y 4 test z 2" in " ".join(out.split())


def test_train_reports_each_round_and_resumes(cli):
    Path("calls.ll").write_text(CALLS.replace("i32 9", "i32 11"))
    line = "mlgo train inlining [red]src --folder run --start always.safetensors --method es"
    line += " --modules 1 --validation calls.ll --validate-every 2 --jobs 1 --rounds"
    first, further, again = (cli(*line.split(), rounds)[1] for rounds in (0, 2, 2))
    assert re.match(r"Round 0 of 0: [\d.]+ s, \+[\d.]+% from LLVM", first)
    assert re.match(r"Resumed after round 0.\nRound 1 of 2: [\d.]+ s\nRound 2 of 2: .*%", further)
    assert "already reached round 2" in again
    assert cocolab.mlgo.load_policy(again.split()[-1]).problem == "inlining"


def test_trains_defaults_are_the_librarys():
    usual = cocolab.mlgo.train.__kwdefaults__
    names = commands.train.__code__.co_varnames[2 : commands.train.__code__.co_argcount]
    stated = dict(zip(names, commands.train.__defaults__, strict=True))
    assert all(stated[name] == usual[name] for name in stated.keys() & usual.keys())


def test_evaluate_prints_what_it_saves(cli):
    Path("[red]src/out.csv").write_text("an earlier table, which is no part of the corpus")
    line = "mlgo evaluate inlining [red]src calls.ll --policy always.safetensors --jobs 1"
    code, out, errors = cli(*line.split(), "--csv", "[red]src/out.csv")
    assert (code, errors) == (0, "")
    own, _, both = pd.read_csv("[red]src/out.csv").itertuples()
    assert both.change > 0
    assert f"[red]src IR 1 {own.llvm} {own.change:+.1%}" in " ".join(out.split())
    assert "Below zero is better" in " ".join(out.split())
    line = "mlgo evaluate eviction calls.ll --policy eviction.safetensors"
    assert "Functions" in cli(*line.split())[1]


@pytest.mark.parametrize("problem", ["inlining", "eviction"])
def test_a_large_table_fits_80_columns(problem, capsys):
    row = {"project": "double-conversion", "language": "C, C++", "modules": 1234, "llvm": 12345678}
    changes = "change", "linked_change", "whole_change", "whole_linked_change", "total_change"
    row |= dict.fromkeys(changes, -0.123) | {"functions": 12345}
    mlgo_tables.show_comparison(problem, pd.DataFrame([row]))
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert {"double-conversion", "12,345,678", "-12.3%"} <= set(out.split())


def test_the_main_help_lists_mlgo(cli):
    assert "mlgo" in cli("--help")[1]
    assert "cocolab mlgo compile" in cli("mlgo", "compile", "--help")[1]


def test_only_training_needs_torch():
    program = """
        import sys
        sys.modules.update(torch=None, numba=None, pandas=None)  # so that importing them raises
        from cocolab.cli import main
        from cocolab.mlgo import compile_file

        def status(line):
            try:
                main(line.split())
            except SystemExit as stop:
                return stop.code

        assert compile_file("calls.ll").size
        assert status("mlgo compile calls.ll --keep-smaller --search 2") == 0
        assert status("mlgo compile calls.ll --policy eviction.safetensors") == 0
        assert status("mlgo corpus built --projects absent") == 1
        del sys.modules["pandas"]
        assert status("mlgo evaluate inlining calls.ll") == 0
    """
    assert in_new_process(program).count("calls.o: ") == 2


def test_without_fifos_only_mlgo_refuses(monkeypatch):
    program = """
        import contextlib, os, sys
        del os.mkfifo
        import cocolab.mlgo
        from cocolab.cli import main

        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(sys.stdout):
            main(["mlgo", "compile", "calls.ll"])
    """
    assert re.fullmatch("Error: .*FIFOs.*this system has none.*", in_new_process(program))
    monkeypatch.delattr(os, "mkfifo")
    fast = cocolab.compile(torch.nn.ReLU(), torch.ones(2))
    assert fast(torch.tensor([-1.0, 2.0])).tolist() == [0.0, 2.0]


@pytest.mark.parametrize("line", ["run absent --data absent", "bench", "tune absent", "ablation"])
def test_eviction_reaches_the_compilers_flags(cli, line):
    code, _, errors = cli(*line.split(), "--eviction", "always.safetensors")
    assert code == 1
    assert "is for inlining, not for eviction" in errors


def test_a_policys_path_keeps_its_letter_case():
    name = str(Path("eviction.safetensors").rename("Mine.safetensors"))
    Path("grid.yaml").write_text(f"eviction: [llvm, {name}]")
    assert flags_from(eviction=name) == {"eviction": name}
    assert flags_from([f"eviction={name}"]) == {"eviction": name}
    assert grid_from(None, [f"eviction=llvm, {name}"]) == {"eviction": ["llvm", name]}
    assert grid_from(Path("grid.yaml"), None) == {"eviction": ["llvm", name]}


def test_a_child_forked_before_the_compiler_is_imported_still_avoids_torchs_lost_threads():
    program = """
        import os, sys, unittest.mock, cocolab
        torch = sys.modules["torch"] = unittest.mock.Mock(get_num_threads=lambda: 2)
        if os.fork() == 0:
            from cocolab.runtime.system import avoid_lost_threads
            avoid_lost_threads()
            os._exit(not torch.set_num_threads.called)
        print(os.wait()[1], cocolab.errors.Error is cocolab.Error)
    """
    assert in_new_process(program) == "0 True"


def test_public_names_are_what_type_checkers_are_told():
    told, found = {}, {}
    exec(Path(cocolab.__file__).with_suffix(".pyi").read_text(), {"__package__": "cocolab"}, told)
    exec("from cocolab import *", {}, found)
    assert found == told
    assert set(found) <= set(dir(cocolab))
    assert pickle.loads(pickle.dumps(cocolab.compile)) is cocolab.compile
    assert not any(hasattr(cocolab, name) for name in ("absent", "zoo.absent", "__main__"))
