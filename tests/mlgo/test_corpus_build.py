"""The public corpus: its catalogue, and its building from an archive on a local server."""

import hashlib
import io
import json
import re
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import llvmlite.binding as llvm
import pytest

from cocolab.errors import CocolabWarning, Error, FileError, FormatError, InputError
from cocolab.mlgo.corpus import build, build_corpus, load_corpus
from cocolab.mlgo.corpus.catalogue import Project, read_catalogue
from cocolab.mlgo.corpus.unit import SPLITS

ARCHIVE = "tiny-1.0.tar.gz"
FILES = {
    "tiny-1.0/setup.py": "raise SystemExit('never run')",
    "tiny-1.0/lib/config.h.in": "#define SIZE 3\n",
    "tiny-1.0/lib/a.c": '#include "config.h"\nint NAME(void) { return SIZE; }',
    "tiny-1.0/lib/deep/b.c": "#include <Binding.h>\nconst char *b(void) { return __FILE__; }",
    "tiny-1.0/lib/main.c": "int main(void) { return 0; }",
}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files as the archive of the catalogue's only project."""
    try:
        build.find_clang()
    except Error as error:
        pytest.skip(f"Building needs clang: {error}")
    monkeypatch.setenv("COCOLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/simple/")
    (page := tmp_path / "simple" / "tiny" / "index.html").parent.mkdir(parents=True)
    page.write_text(f'<a href="/{ARCHIVE}">{ARCHIVE}</a>')
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def publish(files=FILES, **changes):
        with tarfile.open(tmp_path / ARCHIVE, "w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        project = Project(
            name="tiny",
            package="tiny==1.0",
            sha256=hashlib.sha256((tmp_path / ARCHIVE).read_bytes()).hexdigest(),
            licence="MIT",
            language="C",
            split="test",
            root="lib",
            sources=["**/*.c"],
            excludes=["main.c"],
            copies={"config.h": "config.h.in"},
            deletions={"deep/b.c": "#include <Binding.h>"},
        )
        monkeypatch.setattr(build, "read_catalogue", lambda: {"tiny": replace(project, **changes)})

    yield publish
    server.shutdown()
    server.server_close()


def test_a_built_corpus_loads_and_is_the_same_each_time(publish, tmp_path):
    publish()
    units = load_corpus(build_corpus(tmp_path / "one"))
    described = [(unit.project, unit.name, unit.language, unit.split) for unit in units]
    assert described == [("tiny", "a.c", "C", "test"), ("tiny", "deep/b.c", "C", "test")]
    assert load_corpus(tmp_path / "one", split="train") == []
    assert load_corpus(build_corpus(tmp_path / "two", projects=["tiny"], jobs=1)) == units


def test_only_what_is_missing_or_stale_is_built_again(publish, tmp_path):
    publish()
    corpus = build_corpus(tmp_path / "corpus")
    kept, lost = sorted(corpus.glob("tiny/*.bc"))
    made = kept.stat().st_mtime_ns
    lost.unlink()
    with pytest.raises(FormatError, match="damaged"):
        load_corpus(corpus)
    assert len(load_corpus(build_corpus(corpus))) == 2 and kept.stat().st_mtime_ns == made

    publish(flags=["-DNAME=renamed"])
    assert llvm.parse_bitcode(load_corpus(build_corpus(corpus))[0].code).get_function("renamed")

    for archive in list(tmp_path.rglob(ARCHIVE)):
        archive.unlink()
    assert build_corpus(corpus) == corpus  # A finished project needs no archive.


def test_a_file_that_does_not_compile_is_left_out_and_recorded(publish, tmp_path):
    publish(deletions={})
    with pytest.warns(CocolabWarning, match=r"(?s)tiny/deep/b.c.*Binding.h"):
        corpus = build_corpus(tmp_path / "corpus")
    index = json.loads((corpus / "corpus.json").read_text())
    assert index["projects"]["tiny"]["left_out"] == ["deep/b.c"]
    (corpus / "corpus.json").write_text(json.dumps(index | {"version": 2}))
    with pytest.raises(FormatError, match="version 2"):
        load_corpus(corpus)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sha256": "0" * 64}, "wrong checksum"),
        ({"files": {"tiny-1.0/../../outside.c": ""}}, "leads out"),
        ({"package": "tiny==2.0"}, "lacks it"),
        ({"sources": ["*.cpp"]}, "none of the sources"),
    ],
)
def test_a_wrong_archive_is_refused(publish, tmp_path, changes, message):
    publish(**changes)
    with pytest.raises(FileError, match=message):
        build_corpus(tmp_path / "corpus")
    assert not (tmp_path / "corpus" / "corpus.json").exists()


def test_the_users_own_files_are_left_alone(publish, tmp_path):
    publish()
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "mine.bc").touch()
    with pytest.raises(InputError, match="holds other files"):
        build_corpus(tmp_path)
    assert (tmp_path / "tiny" / "mine.bc").exists()


def test_bad_options_are_refused_before_any_download(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'zlib'"):
        build_corpus(tmp_path, projects=["zlip"])
    with pytest.raises(InputError, match="jobs"):
        build_corpus(tmp_path, jobs=0)


def test_training_takes_a_spread_of_files_and_testing_all(tmp_path):
    for number in range(36):
        (tmp_path / f"{number:02}.c").touch()
    project = Project("many", "", "", "MIT", "C", "train", ["*.c"])
    assert project.files(tmp_path) == [f"{number:02}.c" for number in range(1, 36, 3)]
    assert len(replace(project, split="test").files(tmp_path)) == 36


def test_the_catalogue_is_pinned_and_keeps_libraries_apart():
    projects = read_catalogue().values()
    assert all(re.fullmatch("[0-9a-f]{64}", project.sha256) for project in projects)
    kinds = {(project.split, project.language) for project in projects}
    assert kinds == {(split, language) for split in SPLITS for language in ("C", "C++")}
    libraries = {split: set() for split in SPLITS}
    for project in projects:
        libraries[project.split].add(re.sub(r"-[\d.]+$", "", project.name))
    assert libraries.pop("later") <= libraries["train"]
    assert len(set().union(*libraries.values())) == sum(map(len, libraries.values()))
