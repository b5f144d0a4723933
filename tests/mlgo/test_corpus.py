"""Corpora from files, folders and builds."""

import json
import shlex
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from cocolab.errors import CocolabWarning, Error, FileError, FormatError, InputError
from cocolab.mlgo.corpus import Unit, load_corpus, unit_from_file
from cocolab.mlgo.corpus.clang import find_clang
from cocolab.mlgo.corpus.flags import expanded, front_end

IR = "define i32 @one() {\n  ret i32 1\n}\n"
CALLER = "static int half(int x) { return x / 2; }\nint NAME(int x) { return half(x); }\n"


@pytest.fixture
def clang():
    try:
        return find_clang()
    except Error as error:
        pytest.skip(str(error))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def defined(unit):
    return {f.name for f in llvm.parse_bitcode(unit.code).functions if not f.is_declaration}


def database(folder, *entries):
    entries = [{"directory": str(folder)} | entry for entry in entries]
    write(folder, {"compile_commands.json": json.dumps(entries)})
    return folder / "compile_commands.json"


def test_a_unit_does_not_print_its_code():
    assert "secret" not in repr(Unit("project", "name", "IR", b"secret"))


def test_a_file_is_marked_for_size_and_not_yet_optimised(clang, tmp_path):
    write(tmp_path, {"a.c": CALLER})
    unit = unit_from_file(tmp_path / "a.c", flags=["-DNAME=chosen", "-O0"])
    text = str(llvm.parse_bitcode(unit.code))
    assert (unit.name, unit.language, defined(unit)) == ("a.c", "C", {"chosen", "half"})
    assert "minsize" in text and "optnone" not in text


@pytest.mark.parametrize("name", ["-E.c", "@a.c", "two words; $HOME.c", "größe.c"])
def test_a_name_is_only_a_name(clang, tmp_path, monkeypatch, name):
    write(tmp_path, {name: CALLER, "a.c": "-DNAME=wrong"})
    monkeypatch.chdir(tmp_path)
    assert "NAME" in defined(unit_from_file(name))


def test_a_folder_gives_each_kind_of_file_and_one_warning_for_the_rest(clang, tmp_path):
    files = {
        "include/name.h": "#define NAME from_header\n",
        "src/a.c": '#include "name.h"\n' + CALLER,
        "src/B.CPP": "template <class T> T f(T x) { return x; }\nint g() { return f(1); }",
        "c.ll": b"\xef\xbb\xbf" + IR.replace("\n", "\r\n").encode(),
        "d.bc": llvm.parse_assembly(IR).as_bitcode(),
        "broken.c": "int f( {",
        "broken.ll": "define",
        ".git/hidden.c": CALLER,
        "notes.txt": "",
    }
    write(tmp_path / "mine", files)
    with pytest.warns(CocolabWarning, match=r"2 of 6 files \(broken.c, broken.ll\)") as caught:
        units = {unit.name: unit for unit in load_corpus(tmp_path / "mine", flags="-std=c++17")}
    languages = {name: unit.language for name, unit in units.items()}
    assert languages == {"c.ll": "IR", "d.bc": "IR", "src/B.CPP": "C++", "src/a.c": "C"}
    assert len(caught) == 1 and {unit.project for unit in units.values()} == {"mine"}
    assert "from_header" in defined(units["src/a.c"])
    assert units["c.ll"].code == IR.encode()


def test_where_nothing_compiles_the_error_is_clangs(clang, tmp_path):
    write(tmp_path, {"a.c": '#include "absent.h"', "b.c": "}"})
    with pytest.raises(InputError, match=r"(?s)None of the 2 files.*'absent.h' file not found"):
        load_corpus(tmp_path)


def test_a_list_keeps_its_order_and_names_each_unit_once(tmp_path):
    write(tmp_path, {"a.ll": IR})
    held_out = Unit("other", "b", "IR", IR.encode(), split="test")
    sources = [tmp_path / "a.ll", held_out, [str(tmp_path / "a.ll")]]
    assert [unit.name for unit in load_corpus(sources)] == ["a.ll", "b"]
    assert load_corpus(sources, split="test") == [held_out]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.bc", llvm.parse_assembly(IR).as_bitcode()[:200], "LLVM cannot read"),
        ("wrong.ll", IR.replace("ret i32 1", "%a = add i32 %a, 1\nret i32 %a"), "own value"),
        ("bitcode.ll", llvm.parse_assembly(IR).as_bitcode(), "LLVM cannot read|not text"),
        ("a.rs", "", r"not a C, C\+\+"),
        ("a.json", "[{", "not JSON"),
        ("a.json", "{}", "list of commands"),
        ("a.json", "[]", "no C or C"),
        ("a.json", '[{"file": "a.c", "directory": "."}]', 'Entry 1 .* "command"'),
        ("a.json", '[{"file": "a.c", "directory": "gone", "command": "cc"}]', "has moved"),
        ("a.json", '[{"file": "a.c", "directory": ".", "command": "cc \'"}]', "closing quot"),
        ("corpus.json", "{}", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    write(tmp_path, {name: content})
    with pytest.raises(Error, match=message):
        load_corpus(tmp_path / name)


def test_a_bad_argument_is_explained(tmp_path):
    for source, options, message in [
        (tmp_path / "absent", {}, "no file or folder"),
        (tmp_path, {}, "holds no C"),
        ([], {}, "empty"),
        (print, {}, "cannot be made from"),
        (None, {"split": "tset"}, "Did you mean 'test'"),
        (None, {"flags": [3]}, "list of strings"),
    ]:
        with pytest.raises(Error, match=message):
            load_corpus(source, **options)


def test_the_newest_clang_that_llvmlite_can_read_is_chosen(tmp_path, monkeypatch):
    for name, major in {"clang": 99, "clang-15": 15, "clang-17": 17, "old": 14}.items():
        write(tmp_path, {name: f"#!/bin/sh\necho 'Some clang version {major}.0.1'\n"})
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("COCOLAB_CLANG", raising=False)
    assert find_clang().version == "17.0.1"
    monkeypatch.setenv("COCOLAB_CLANG", "clang-15")
    assert find_clang().version == "15.0.1"
    for chosen, message in {"old": "old is 14.0.1", "absent": "which is no clang"}.items():
        monkeypatch.setenv("COCOLAB_CLANG", chosen)
        with pytest.raises(FileError, match=message):
            find_clang()


def test_a_database_is_read_as_builds_write_it(clang, tmp_path, monkeypatch):
    files = {
        "my headers/name.h": "#define NAME JOIN\n",
        "extra/more.h": "",
        "src/a.c": '#include "name.h"\n#include "more.h"\n' + CALLER,
        "src/deep/b.c": "namespace n { int NAME() { return 1; } }",
        "build/flags.rsp": b"\xef\xbb\xbf-I'../my headers'\r\n@more.rsp\r\n",
        "build/more.rsp": "-DJOIN=first -mno-such-thing -fconserve-stack",
    }
    write(tmp_path / "mine", files)
    gcc = "ccache /no/gcc @flags.rsp -O3 -g -Werror -flto -MD -MF a.d -o a.o -c ../src/a.c"
    database(
        tmp_path / "mine" / "build",
        {"file": "../src/a.c", "command": gcc},
        {"file": str(tmp_path / "mine/src/a.c"), "command": "cc -DNAME=second"},
        {"file": "start.S", "command": "cc -c start.S"},
        {
            "directory": "../src",
            "file": "deep/b.c",
            "arguments": ["ccache", "g++-12", "-D", "NAME=b"],
        },
    )
    before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path / "mine")
    a, b = load_corpus("build", flags=["-Iextra"])
    assert (a.project, a.name, a.language, defined(a)) == ("mine", "a.c", "C", {"first", "half"})
    assert (b.name, b.language, defined(b)) == ("deep/b.c", "C++", {"_ZN1n1bEv"})
    assert set(tmp_path.rglob("*")) == before


def test_the_compiler_that_a_database_names_is_never_run(clang, tmp_path):
    write(tmp_path, {"a.c": CALLER, "cc": "#!/bin/sh\ntouch ran\n"})
    (tmp_path / "cc").chmod(0o755)
    path = database(tmp_path, {"file": "a.c", "command": "./cc -c a.c -DX=$(./cc) && ./cc"})
    assert len(load_corpus(path)) == 1 and not (tmp_path / "ran").exists()


def test_options_that_clang_takes_reach_it(clang, tmp_path):
    write(tmp_path, {"a.c": '_Static_assert(sizeof(enum { A }) == 1, "");\n' + CALLER})
    assert load_corpus(database(tmp_path, {"file": "a.c", "command": "cc -fshort-enums a.c"}))
    with pytest.raises(InputError, match="assert"):
        load_corpus(database(tmp_path, {"file": "a.c", "command": "cc a.c"}))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-Ia -I b -isystemc -DA=1 -U B", "-I a -I b -isystem c -D A=1 -U B"),
        ("--sysroot=/s --target=arm --std c11", "--sysroot /s -target arm -std=c11"),
        ("-Wp,-DA=2,-MD,a.d -pthread", "-D A=2 -pthread"),
        ("-fno-rtti -fvisibility=hidden -mavx2", "-fno-rtti -fvisibility=hidden -mavx2"),
        ("-Xclang -include-pch -Xclang p.pch -Xclang -include -Xclang p.h", "-include p.h"),
        ("-o -Ia.o -MF -Da.d -MT -Ua -include-pch p.pch -Os -ggdb -Werror -flto=thin", ""),
        ("-fplugin=p.so -fpass-plugin=p.so -Xclang -load -Xclang p.so -mllvm -march=x", ""),
        ("-mllvm=-load=p.so --config=c.cfg -B/tools -fmodules -ftime-trace -save-temps", ""),
        ("-fsanitize=address -fprofile-generate -fno-inline -Xlinker -rpath @rpath/lib", ""),
    ],
)
def test_only_the_front_ends_flags_are_kept(given, kept):
    flags, if_taken, _ = front_end(shlex.split(given), Path())
    assert flags + if_taken == kept.split()


def test_response_files_that_loop_or_are_missing_are_explained(tmp_path):
    write(tmp_path, {"loop": "@loop"})
    with pytest.raises(FormatError, match="over 100 response files"):
        front_end(["@loop"], tmp_path)
    with pytest.raises(FileError, match=r"response file .*absent"):
        front_end(["@absent"], tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_ir_and_response_files_are_read_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "a.ll").write_text(f"; café\n{IR}", encoding, newline="\r\n")
    (tmp_path / "flags").write_text("-Icafé\n-DX\n", encoding, newline="\r\n")
    assert load_corpus(tmp_path / "a.ll")[0].code == f"; café\n{IR}".encode()
    assert expanded(["@flags"], tmp_path)[0] == ["-Icafé", "-DX"]
