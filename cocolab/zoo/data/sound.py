"""From a WAV file to the log-mel frames that a speech network takes."""

import io
import math
import wave
from functools import cache

import numpy as np
import torch
from torch import Tensor

from cocolab.errors import FormatError
from cocolab.zoo.data.listings import File

RATE = 8000  # samples a second
FRAME_LENGTH = 256  # 32 ms
FRAMES, BANDS = 32, 40
FLOOR = 1e-6  # of the loudest band: all that is 60 dB quieter counts as silence


def read_wav(file: File) -> Tensor:
    """The recording's samples, from -1 to 1."""
    try:
        with wave.open(io.BytesIO(file.read())) as recording:
            form, content = recording.getparams(), recording.readframes(recording.getnframes())
    except (wave.Error, EOFError, RuntimeError) as error:  # the last, for a wrong chunk size
        raise FormatError(f"{file} is damaged, or is not a WAV file. Replace it.") from error
    if (form.nchannels, form.sampwidth, form.framerate) != (1, 2, RATE):
        raise FormatError(f"{file} is not mono, 16-bit sound at {RATE} Hz. Replace it.")
    if not content or len(content) != 2 * form.nframes:
        raise FormatError(f"{file} is empty or cut off. Replace it.")
    return torch.from_numpy(np.frombuffer(content, np.int16) / np.float32(2**15))


def log_mel(sound: Tensor) -> Tensor:
    """(FRAMES, BANDS) of log-mel levels, with a mean of 0 and a deviation of 1 at any loudness.

    The frames are spread evenly over it, so that a word fills them however fast it is spoken.
    """
    sound = torch.nn.functional.pad(sound, (0, max(0, FRAME_LENGTH - len(sound))))
    starts = torch.arange(FRAMES) * (len(sound) - FRAME_LENGTH) // (FRAMES - 1)
    frames = sound.unfold(0, FRAME_LENGTH, 1)[starts] * torch.hann_window(FRAME_LENGTH)
    power = torch.fft.rfft(frames).abs().square() @ _mel_filters()
    levels = (power / power.max().clamp(min=1e-20) + FLOOR).log()
    return (levels - levels.mean()) / levels.std().clamp(min=1e-3)


@cache
def _mel_filters() -> Tensor:
    """(frequencies, BANDS): overlapping triangles, evenly spaced on the mel scale."""
    edges = 700 * torch.linspace(0, math.log1p(RATE / 2 / 700), BANDS + 2).expm1()
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.fft.rfftfreq(FRAME_LENGTH, 1 / RATE)[:, None]
    return torch.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).relu()
