"""Copies a source's audio streams into an exported video, synchronised with its frames."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av
from av.audio.stream import AudioStream
from av.container import OutputContainer
from av.stream import Discard

from uvos_stream.video.container import Demuxer
from uvos_stream.video.source import Source

_SAMPLE_RATE = 48_000
"""The sample rate of transcoded audio. Every output codec supports it."""
_TIMESTAMP_RESET_S = 1
"""A larger backward jump in timestamps marks a concatenated recording, not an overlap."""


class AudioWriter:
    """Writes every audio stream of `source` to `output`, from the source time `start_s`.

    Streams in one of `passthrough_codecs` are remuxed. All others are transcoded to `codec`.
    """

    def __init__(
        self,
        source: Source | None,
        output: OutputContainer,
        codec: str,
        passthrough_codecs: tuple[str, ...],
        start_s: float,
    ) -> None:
        self._stream_writers: dict[int, _AudioStreamWriter] = {}
        self._packets: Iterator[av.Packet] = iter(())
        self._demuxer = Demuxer(source) if source else None
        if self._demuxer:
            streams = [
                stream
                for stream in self._demuxer.container.streams.audio
                if stream.codec_context and stream.cctx.sample_rate and stream.cctx.channels
            ]
            for stream in streams:
                self._stream_writers[stream.index] = _AudioStreamWriter(
                    stream, output, codec, passthrough_codecs, start_s
                )
            if streams:
                self._demuxer.stream.discard = Discard.all
                self._packets = self._demuxer.iter_packets(*streams)
        self._pending_packet: tuple[_AudioStreamWriter, av.Packet, float] | None = None

    def write_until(self, end_s: float) -> None:
        """Write the packets that start before the output time `end_s`."""
        while True:
            if self._pending_packet:
                writer, packet, time_s = self._pending_packet
                if time_s >= end_s:
                    return
                writer.write_packet(packet)
            next_packet = next(self._packets, None)
            if next_packet is None:
                self._pending_packet = None
                return
            writer = self._stream_writers[next_packet.stream_index]
            self._pending_packet = writer, next_packet, writer.shift_timestamps(next_packet)

    def finish_streams(self, end_s: float) -> None:
        """Write the packets that start before the output time `end_s`, and flush the encoders."""
        self.write_until(end_s)
        for writer in self._stream_writers.values():
            writer.flush_encoder()

    def close(self) -> None:
        if self._demuxer:
            self._demuxer.close()


class _AudioStreamWriter:
    """Remuxes or transcodes one audio stream."""

    def __init__(
        self,
        source_stream: AudioStream,
        output: OutputContainer,
        codec: str,
        passthrough_codecs: tuple[str, ...],
        start_s: float,
    ) -> None:
        self._source_stream = source_stream
        self._output = output
        self._time_base_s = float(source_stream.time_base or 1)
        self._pts_offset = -round(start_s / self._time_base_s)
        self._expected_pts: int | None = None
        self._last_written_pts: int | None = None
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[str, str, int] | None = None
        self._is_passthrough = (
            source_stream.codec_context.codec.canonical_name in passthrough_codecs
        )
        if self._is_passthrough:
            self._stream = output.add_stream_from_template(source_stream)
        else:
            layout = {1: "mono", 6: "5.1"}.get(source_stream.cctx.channels, "stereo")
            self._stream = cast(AudioStream, output.add_stream(codec, _SAMPLE_RATE, layout=layout))
            self._stream.codec_context.time_base = Fraction(1, _SAMPLE_RATE)

    def shift_timestamps(self, packet: av.Packet) -> float:
        """Shift `packet` to the output timeline in place, and return its time in seconds."""
        pts = (self._expected_pts or 0) if packet.pts is None else packet.pts + self._pts_offset
        if (
            self._expected_pts is not None
            and (self._expected_pts - pts) * self._time_base_s > _TIMESTAMP_RESET_S
        ):
            self._pts_offset = self._pts_offset + self._expected_pts - pts
            pts = self._expected_pts
        packet.pts = packet.dts = pts
        self._expected_pts = pts + (packet.duration or 0)
        return pts * self._time_base_s

    def write_packet(self, packet: av.Packet) -> None:
        """Write `packet`, unless it precedes the pre-roll or its `pts` does not increase."""
        pts = packet.pts or 0
        duration = packet.duration or 0
        # A decoder needs the packet before the first audible one. MP4 and MOV can exclude this
        # pre-roll from playback, and WebM cannot.
        pre_roll = 0 if self._output.format.name == "webm" else 2 * duration
        if pts < -pre_roll or (
            self._last_written_pts is not None and pts <= self._last_written_pts
        ):
            return
        self._last_written_pts = pts
        if self._is_passthrough:
            packet.stream = self._stream
            self._output.mux(packet)
            return
        frames = []
        with suppress(av.InvalidDataError):  # A corrupt packet becomes silence.
            frames = self._source_stream.codec_context.decode(packet)
        for frame in frames:
            self._encode_frame(frame)

    def flush_encoder(self) -> None:
        if not self._is_passthrough:
            self._flush_resampler()
            self._output.mux(self._stream.encode(None))

    def _encode_frame(self, frame: av.AudioFrame) -> None:
        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        if input_format != self._input_format or not self._resampler:
            self._flush_resampler()
            # `async` fills gaps in the timestamps with silence, and `first_pts` trims the start.
            options = {"async": "1", "min_hard_comp": "0.02"}
            options |= {} if self._input_format else {"first_pts": "0"}
            stream = self._stream
            self._input_format = input_format
            self._resampler = av.AudioResampler(
                stream.cctx.format, stream.cctx.layout, _SAMPLE_RATE, options=options
            )
        for resampled_frame in self._resampler.resample(frame):
            self._output.mux(self._stream.encode(resampled_frame))

    def _flush_resampler(self) -> None:
        for buffered_frame in self._resampler.resample(None) if self._resampler else ():
            self._output.mux(self._stream.encode(buffered_frame))
