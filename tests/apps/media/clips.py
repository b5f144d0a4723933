"""Small videos, written and read with nothing but FFmpeg's libraries, and some plain processes."""

from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np

from cocolab.apps.frames import Yuv

TONE_HZ = 440


def same(frame):
    return each_plane(frame, np.copy)


def doubled(frame):
    return each_plane(frame, lambda plane: plane.repeat(2, 0).repeat(2, 1))


def each_plane(frame, change):
    if isinstance(frame, Yuv):
        return replace(frame, y=change(frame.y), u=change(frame.u), v=change(frame.v))
    return change(frame)


def scene(number=0, width=64, height=48):
    """Smooth, strongly coloured and with no symmetry. Blue tells the frame's number."""
    y, x = np.mgrid[:height, :width]
    planes = 230 * x / width, 20 + 200 * y / height, np.full_like(x, 30 + 7 * number % 200)
    return np.dstack(planes).astype(np.uint8)


def write_clip(
    path,
    *,
    count=10,
    size=(64, 48),
    codec="libx264",
    form="yuv420p",
    rate=10,
    times=None,
    sound=(),
    matrix="itu601",
    full_range=False,
    prepare=lambda stream: None,
    **opening,
):
    """`times` are in milliseconds, and `sound` names a codec for each track."""
    with av.open(str(path), "w", **opening) as output:
        tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
        video = output.add_stream(codec, rate, width=size[0], height=size[1], time_base=tick)
        video.pix_fmt, video.thread_count, video.bit_rate = form, 1, 2_000_000
        prepare(video)
        tracks = [output.add_stream(name, 48000, layout="mono") for name in sound]
        colour = {"dst_colorspace": matrix, "dst_color_range": 2 if full_range else 1}
        for number, stamp in enumerate(times or range(count)):
            picture = av.VideoFrame.from_ndarray(scene(number, *size)).reformat(
                format=form, threads=1, **colour
            )
            picture.pts, picture.time_base = stamp, tick
            output.mux(video.encode(picture))
        output.mux(video.encode(None))
        wave = np.sin(2 * np.pi * TONE_HZ / 48000 * np.arange(int(48000 * count / rate))) / 2
        for track in tracks:
            for start in range(0, len(wave), 960):
                piece = wave[None, start : start + 960].astype(np.float32)
                samples = av.AudioFrame.from_ndarray(piece, "flt", "mono")
                samples.sample_rate, samples.pts = 48000, start
                output.mux(track.encode(samples))
            output.mux(track.encode(None))
    return path


def read_clip(path):
    with av.open(f"file:{path}") as source:
        video, pictures = source.streams.video[0], []
        tracks = {
            s.index: SimpleNamespace(codec=s.codec.canonical_name, packets=[], frames=[])
            for s in source.streams.audio
        }
        for packet in source.demux():
            if packet.stream is video:
                pictures += packet.decode()
            else:
                tracks[packet.stream.index].packets += [bytes(packet)] if packet.size else []
                tracks[packet.stream.index].frames += packet.decode()
        for track in tracks.values():
            track.wave = np.concatenate([frame.to_ndarray()[0] for frame in track.frames])
        how = {"format": "rgb24", "threads": 1, "interpolation": 0x42004}  # bicubic and accurate
        return SimpleNamespace(
            pictures=pictures,
            rgb=np.array([p.to_ndarray(src_color_range=p.color_range, **how) for p in pictures]),
            times=[picture.pts * picture.time_base for picture in pictures],
            rate=video.average_rate,
            aspect=video.sample_aspect_ratio or 1,
            seconds=(source.duration or 0) / 1e6,
            sound=list(tracks.values()),
        )


def assert_alike(found, wanted, levels=2.5):
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).mean() < levels
