import csv
import io
import resource
import signal
import stat
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import cocolab
from cocolab.support import files


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def files_of_at_most(size):
    """Stands in for a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "net.coco").touch()
    path.chmod(mode)
    cocolab.compile(nn.Linear(4, 2).eval(), torch.ones(1, 4)).save(path)
    assert mode_of(path) == mode
    assert cocolab.load(path)(torch.ones(1, 4)).shape == (1, 2)


@pytest.mark.parametrize("exists", [True, False])
def test_writing_through_a_link_writes_its_target(tmp_path, exists):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / "real", tmp_path / "link"
    if exists:
        target.write_bytes(b"old")
    link.symlink_to("store/real")
    files.write_whole(link, b"ne", b"w")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (path := tmp_path / "secret").touch(0o600)
    assert mode_of(files.Replacement(path).temporary) == 0o600


def test_files_written_together_all_stay_if_one_does_not_fit(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    files.write_together({small: b"1", large: b"1"})
    with pytest.raises(cocolab.Error, match=r"Cannot write .*large"), files_of_at_most(2**26):
        files.write_together({small: b"2", large: [bytes(2**25)] * 3})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "small": b"1",
        "large": b"1",
    }


def test_an_input_is_no_output_under_any_name(tmp_path):
    (weights := tmp_path / "best.pt").write_bytes(b"weights")
    (tmp_path / "soft").symlink_to(weights)
    (tmp_path / "hard").hardlink_to(weights)
    for name in ("best.pt", "soft", "hard"):
        with pytest.raises(cocolab.Error, match="is an input"):
            files.require_writable(tmp_path / name, None, "fashion-vgg", str(weights))
    files.require_writable(tmp_path / "other.pt", weights)
    assert len(list(tmp_path.iterdir())) == 3


def test_files_in_an_input_folder_and_a_factorys_file_are_inputs(tmp_path):
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    for name in ("photos/cats/1.png", "net.py"):
        (tmp_path / name).touch()
        with pytest.raises(cocolab.Error, match="is an input"):
            files.require_writable(tmp_path / name, tmp_path / "photos", f"{tmp_path}/net.py:make")
    files.require_writable(tmp_path / "photos" / "new.png", tmp_path / "photos")


def test_a_protected_folder_is_refused_at_the_first_try(tmp_path, monkeypatch):
    """On Windows `tempfile` takes this error for a name that is in use, and tries for ever."""
    tries = []

    def refuse(path, *_):
        tries.append(path)
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("os.open", refuse)
    with pytest.raises(cocolab.Error, match="Permission denied"):
        files.require_writable(tmp_path / "net.coco")
    assert len(tries) == 1


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(("a.png;Möwe’s crème\r\n", e) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),  # noqa: RUF001
        ("猫.png,猫\n犬.png,犬\n", "utf-8"),
    ],
)
def test_text_is_read_as_it_was_saved(text, encoding):
    assert files.decoded(text.encode(encoding), "labels.csv") == text


@pytest.mark.parametrize("label", ["a\r=1+1", "a\n=1+1", 'a",=1+1'])
def test_a_label_is_one_cell_of_text(label):
    text = files.as_csv([[label, "=1+1", -1]])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [[label, "'=1+1", "-1"]]
