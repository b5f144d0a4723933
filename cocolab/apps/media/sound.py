"""Carries a source's sound into a video: copied where the container allows, or else re-encoded."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

import av
from av.container import OutputContainer

_MOST_WAITING = 4096  # packets
_LABELS = ("language", "title")
_LEAD_IN_SECONDS = 0.1  # a decoder needs some sound from before the start
_RATE = 48_000
_BITS_A_CHANNEL = 80_000
_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # any other is mixed to stereo


class Sound:
    """Writes a video's sound tracks.

    A packet waits until the pictures have caught up, so that both can be cut at one place.
    """

    def __init__(
        self,
        output: OutputContainer,
        streams: Sequence[av.AudioStream],
        copied: Collection[str],
        encoder: str,
    ) -> None:
        self._tracks = {s.index: _Track(output, s, copied, encoder) for s in streams}
        self._waiting = deque[av.Packet]()

    def add(self, packets: Iterable[av.Packet]) -> None:
        self._waiting.extend(packets)

    def write(self, start: Fraction, end: Fraction | float) -> None:
        """Writes the packets that begin before `end`. The video's clock reads 0 at `start`."""
        waiting = self._waiting
        while waiting and (_time_of(waiting[0]) < end or len(waiting) > _MOST_WAITING):
            packet = waiting.popleft()
            self._tracks[packet.stream_index].write(packet, start)

    def finish(self, start: Fraction, end: Fraction | float) -> None:
        self._waiting = deque(packet for packet in self._waiting if _time_of(packet) < end)
        self.write(start, end)
        for track in self._tracks.values():
            track.finish()


def _time_of(packet: av.Packet) -> Fraction:
    return (packet.pts or 0) * packet.time_base


class _Track:
    def __init__(
        self, output: OutputContainer, source: av.AudioStream, copied: Collection[str], encoder: str
    ) -> None:
        self._output, self._decoder = output, source.codec_context
        self._is_copy = self._decoder.codec.canonical_name in copied
        if self._is_copy:
            self._stream = output.add_stream_from_template(source)
        else:
            layout = av.AudioLayout(_LAYOUTS.get(self._decoder.channels, "stereo"))
            bits = _BITS_A_CHANNEL * layout.nb_channels
            stream = output.add_stream(encoder, _RATE, layout=layout, bit_rate=bits)
            assert isinstance(stream, av.AudioStream)
            self._stream = stream
        labels = {key: text for key, text in source.metadata.items() if key in _LABELS}
        self._stream.metadata.update(labels)
        self._stream.disposition = source.disposition
        self._resampler: av.AudioResampler | None = None
        self._form: object = None
        self._last: tuple[int, int] | None = None  # where the last packet began and ended
        self._shift = 0

    def write(self, packet: av.Packet, start: Fraction) -> None:
        is_early = packet.pts is not None and _time_of(packet) < start - _LEAD_IN_SECONDS
        if is_early and self._last is None:  # trimmed off the source, or from before a recording
            return
        self._retime(packet, round(start / packet.time_base))
        if self._is_copy:
            packet.stream = self._stream
            self._output.mux(packet)
            return
        frames = []
        with contextlib.suppress(av.InvalidDataError):  # a player skips a damaged packet too
            frames = self._decoder.decode(packet)
        for frame in frames:
            self._encode(frame)

    def finish(self) -> None:
        if not self._is_copy:
            self._drain()
            self._output.mux(self._stream.encode(None))

    def _retime(self, packet: av.Packet, start: int) -> None:
        """Shifts a packet to the video's clock, and past the last packet.

        A muxer refuses times that stand still or go back, as in joined recordings.
        """
        began, ended = self._last or (None, 0)
        stamp = ended if packet.pts is None else packet.pts - start + self._shift
        if began is not None and stamp <= began:
            self._shift += ended - stamp
            stamp = ended
        packet.pts = packet.dts = stamp
        self._last = stamp, stamp + (packet.duration or 1)

    def _encode(self, frame: av.AudioFrame) -> None:
        # A broadcast changes between stereo and surround, and a resampler takes only one form.
        form = frame.format.name, frame.layout.name, frame.sample_rate
        if self._resampler is None or form != self._form:
            self._drain()
            encoder = self._stream.codec_context
            self._resampler = av.AudioResampler(encoder.format, encoder.layout, _RATE)
            self._form = form
        self._mux(self._resampler.resample(frame))

    def _drain(self) -> None:
        if self._resampler is not None:
            self._mux(self._resampler.resample(None))

    def _mux(self, frames: Iterable[av.AudioFrame]) -> None:
        for frame in frames:
            self._output.mux(self._stream.encode(frame))
