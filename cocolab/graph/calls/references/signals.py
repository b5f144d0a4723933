"""Fourier transforms and their windows. ONNX keeps real and imaginary parts in the last axis."""

import math

import torch
from torch import Tensor

from cocolab.graph.calls.references.dtypes import DTYPES, precise
from cocolab.graph.calls.references.registry import reference


@reference("DFT")
def dft(
    x: Tensor,
    inverse: int,
    onesided: int,
    dft_length: Tensor | None = None,
    axis: Tensor | int = -2,
) -> Tensor:
    parts = precise(x).unbind(-1)
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    length, dim = None if dft_length is None else int(dft_length), int(axis) % x.dim()
    if inverse and onesided:
        return torch.fft.irfft(signal, length, dim)[..., None].to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, length, dim).resolve_conj()).to(x.dtype)


@reference("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    onesided: int,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
) -> Tensor:
    if signal.dim() == 2:  # as torch's exporter writes a real signal
        signal = signal[..., None]
    length = signal.shape[1] if window is None else len(window)
    length = length if frame_length is None else int(frame_length)
    # On a steady signal, float32 cancels some bins to exactly 0 + 0i, where onnxruntime leaves
    # rounding noise. Vocoders such as Kokoro's divide the one part by the other, and rely on that.
    frames = signal.double().unfold(1, length, int(frame_step)).mT
    frames = frames if window is None else frames * window[:, None]
    return dft(frames, inverse=0, onesided=onesided and signal.shape[2] == 1).to(signal.dtype)


def _cosine_sum(size: Tensor, periodic: int, dtype: int, *coefficients: float) -> Tensor:
    count = int(size)
    angles = torch.arange(count, dtype=torch.float64) * 2 * math.pi / (count - 1 + bool(periodic))
    terms = [(-1) ** k * weight * torch.cos(k * angles) for k, weight in enumerate(coefficients)]
    return torch.stack(terms).sum(0).to(DTYPES[dtype])


@reference("HannWindow")
def hann_window(size: Tensor, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, 0.5, 0.5)


@reference("HammingWindow")
def hamming_window(
    size: Tensor, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, alpha, beta)


@reference("BlackmanWindow")
def blackman_window(size: Tensor, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, 0.42, 0.5, 0.08)


@reference("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    output_datatype: int,
) -> Tensor:
    low, high = (
        2595 * math.log10(1 + float(f) / 700) for f in (lower_edge_hertz, upper_edge_hertz)
    )
    points, length = int(num_mel_bins) + 2, int(dft_length)
    mels = low + torch.arange(points, dtype=torch.float64) * (high - low) / points
    edges = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) / int(sample_rate)).floor()
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = torch.arange(length // 2 + 1)[:, None]
    slopes = torch.where(
        bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
    )
    return torch.where(bins == peak, 1, slopes.clamp(min=0)).to(DTYPES[output_datatype])
