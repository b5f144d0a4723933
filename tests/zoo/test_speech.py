"""The spoken digits, their log-mel frames, and the network that is trained on them."""

import math
import tarfile
import wave

import numpy as np
import pytest
import torch

import cocolab
from cocolab.errors import FileError, FormatError, InputError
from cocolab.zoo import describe, preprocessing_for
from cocolab.zoo.data import sound
from cocolab.zoo.preprocessing import IMAGENET


def tone(hertz, seconds=0.2):
    return 0.5 * torch.sin(2 * math.pi * hertz * torch.arange(int(8000 * seconds)) / 8000)


def record(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).short().numpy().tobytes())


@pytest.fixture
def recordings(official_site, tmp_path, monkeypatch):
    """Each one's length tells its take."""
    monkeypatch.setenv("COCOLAB_DATA", str(tmp_path))
    folder = tmp_path / "fsdd" / "recordings"
    folder.mkdir(parents=True)
    for digit, take in [(7, 0), (3, 4), (2, 5), (9, 40), (1, 10)]:
        record(folder / f"{digit}_ann_{take}.wav", tone(440)[: 300 + take])
    return folder


@pytest.mark.parametrize("packed", [False, True])
def test_takes_0_to_4_are_the_test_split(recordings, tmp_path, packed):
    if packed:
        with tarfile.open(recordings.parent / "all.tar.xz", "w:xz") as archive:
            archive.add(recordings.rename(tmp_path / "elsewhere"), "recordings")
    found = {
        split: list(cocolab.load_dataset("fsdd", split, transform=lambda x: len(x) - 300))
        for split in ("train", "test")
    }
    assert found == {"test": [(0, 7), (4, 3)], "train": [(5, 2), (10, 1), (40, 9)]}


def test_frames_are_those_of_the_textbook():
    noise = np.random.default_rng(0).normal(size=256 + 31 * 100)
    frames = np.stack([noise[100 * n :][:256] * np.hanning(257)[:-1] for n in range(32)])
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 4000 / 700), 42) / 2595) - 1)
    bank = [np.interp(np.linspace(0, 4000, 129), edges[n : n + 3], [0, 1, 0]) for n in range(40)]
    power = abs(np.fft.rfft(frames)) ** 2 @ np.transpose(bank)
    levels = np.log(power + 1e-6 * power.max())
    wanted = (levels - levels.mean()) / levels.std(ddof=1)
    np.testing.assert_allclose(sound.log_mel(torch.tensor(noise).float()), wanted, atol=2e-3)


@pytest.mark.parametrize("samples", [torch.zeros(900), tone(500)[:7], tone(500, 3)])
def test_any_recording_gives_finite_frames(samples):
    frames = sound.log_mel(samples)
    assert frames.shape == (32, 40)
    assert frames.isfinite().all()


def test_bad_recordings_are_named(recordings):
    path = recordings / "7_ann_0.wav"
    whole = path.read_bytes()
    for content, message in [(whole[:-9], "cut off"), (b"no sound at all", "not a WAV")]:
        path.write_bytes(content)
        with pytest.raises(FormatError, match=f"7_ann_0.wav.*{message}"):
            cocolab.load_dataset("fsdd")[0]
    record(path, tone(440), rate=16000)
    with pytest.raises(FormatError, match="8000 Hz"):
        cocolab.load_dataset("fsdd")[0]


def test_a_chunk_that_runs_past_the_file_is_named(recordings):
    content = (path := recordings / "7_ann_0.wav").read_bytes()
    path.write_bytes(content[:18] + b"\xff" + content[19:])
    with pytest.raises(FormatError, match=r"7_ann_0\.wav is damaged"):
        cocolab.load_dataset("fsdd")[0]


def test_missing_recordings_and_options_for_pictures_are_explained():
    with pytest.raises(FileError, match="git clone"):
        cocolab.load_dataset("fsdd")
    with pytest.raises(InputError, match="for pictures"):
        cocolab.load_dataset("fsdd", transform=IMAGENET)
    with pytest.raises(InputError, match="mean is for pictures"):
        preprocessing_for(cocolab.load_model("digits-gru"), "fsdd", mean=0.5)


def test_the_bundled_gru_knows_held_out_takes(real_data):
    real_data("fsdd")
    model, train = cocolab.load_model("digits-gru"), cocolab.load_dataset("fsdd", "train")
    assert (len(train), train[0][0].shape) == (2700, describe(model).input_shape)
    assert cocolab.evaluate(model, [train[n] for n in range(-60, 0)]) > 0.95
