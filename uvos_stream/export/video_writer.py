"""Encodes frames as a video with the source's timing, aspect ratio, colour tags and audio."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.video.stream import VideoStream

from uvos_stream.export.audio import AudioWriter
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.planes import ColourSpace, blend_planes, compose_frame
from uvos_stream.export.selection import Selection
from uvos_stream.export.timing import Timing, advance_timecode
from uvos_stream.masks.source_frames import SourceFrameReader
from uvos_stream.video.container import Demuxer
from uvos_stream.video.index import Int64Array
from uvos_stream.video.sampling import estimate_frame_rate


@dataclass(frozen=True)
class VideoFormat:
    """The container, codecs and encoder options of an output video."""

    suffix: str
    container: str
    codec: str
    pixel_format: str
    options: dict[str, str]
    audio_codec: str
    passthrough_audio_codecs: tuple[str, ...]
    """Audio in these codecs is remuxed. Any other audio is transcoded to `audio_codec`."""
    container_options: dict[str, str] = field(default_factory=dict)

    def get_frame_size(self, selection: Selection) -> tuple[int, int]:
        """Return the (height, width) of `selection`, rounded up to even numbers for 4:2:0."""
        height, width = selection.size
        is_subsampled = "420" in self.pixel_format
        return height + is_subsampled * (height % 2), width + is_subsampled * (width % 2)


H264 = VideoFormat(
    ".mp4",
    "mp4",
    "libx264",
    "yuv420p",
    {"preset": "veryfast", "crf": "20"},
    "aac",
    ("aac",),
    {"movflags": "+faststart"},
)
PRORES = VideoFormat(
    ".mov",
    "mov",
    "prores_ks",
    "yuva444p10le",
    # A fixed quantiser of 4 (FFmpeg scales it by 118) skips the encoder's slow quantiser search.
    {"profile": "4444", "vendor": "apl0", "global_quality": str(4 * 118)},
    "pcm_s24le",
    ("aac", "alac", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be"),
)
VP9 = VideoFormat(
    ".webm",
    "webm",
    "libvpx-vp9",
    "yuva420p",
    {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"},
    "libopus",
    ("opus",),
)


def write_video(
    output_path: Path,
    video_format: VideoFormat,
    source: SourceFrameReader,
    colour_space: ColourSpace,
    frame_indices: Int64Array,
    size: tuple[int, int],
    frames: Iterable[av.VideoFrame],
) -> None:
    """Encode `frames` of `size` (height, width), and the audio of `source`, to `output_path`.

    `frame_indices` holds each frame's index in `source`, which determines its timestamp. The first
    frame is at time 0.
    """
    index = source.index
    timing = Timing.from_index(index, frame_indices)
    ticks = timing.ticks
    time_base = timing.time_base
    durations = np.diff(ticks)
    with ExitStack() as stack:
        temporary_path = stack.enter_context(write_atomically(output_path))
        output = stack.enter_context(
            av.open(
                str(temporary_path),
                "w",
                video_format.container,
                container_options=video_format.container_options,
            )
        )
        stream = cast(
            VideoStream,
            output.add_stream(video_format.codec, timing.frame_rate, video_format.options),
        )
        # A timecode counts frames, so it is valid only if `frame_indices` are consecutive.
        if np.ptp(frame_indices) < len(frame_indices) and (
            timecode := _read_timecode(source, int(frame_indices[0]))
        ):
            stream.metadata["timecode"] = timecode
        context = stream.codec_context
        context.height, context.width = size
        context.pix_fmt = video_format.pixel_format
        context.thread_type = "AUTO"
        stream.time_base = context.time_base = time_base
        context.sample_aspect_ratio = Fraction(index.pixel_aspect).limit_denominator(1000)
        for name, tag in colour_space.tags.items():
            setattr(context, name, tag)

        start_s = float(int(index.pts[0]) * index.time_base) + index.times_s[frame_indices[0]]
        audio_writer = AudioWriter(
            None if index.is_image_sequence else source.source,
            output,
            video_format.audio_codec,
            video_format.passthrough_audio_codecs,
            start_s,
        )
        stack.enter_context(closing(audio_writer))

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = int(durations[ticks.searchsorted(packet.pts or 0)])
                output.mux(packet)

        for pts, frame in zip(ticks[:-1].tolist(), frames, strict=True):
            frame.pts = pts
            frame.time_base = time_base
            for name, tag in colour_space.tags.items():
                setattr(frame, name, tag)
            encode_frame(frame)
            audio_writer.write_until(float(pts * time_base))
        encode_frame(None)
        audio_writer.finish_streams(
            np.inf if timing.reaches_source_end else float(int(ticks[-1]) * time_base)
        )


def iter_display_frames(
    source: SourceFrameReader,
    colour_space: ColourSpace,
    frame_indices: Int64Array,
    size: tuple[int, int],
    on_frame: Callable[[], object],
) -> Iterator[av.VideoFrame]:
    """Yield the frames of `source` at `frame_indices`, upright and composited over black.

    Each has `size` (height, width) and the pixel format of `H264`. `on_frame` is called after each.
    """
    pixel_format = H264.pixel_format
    black = colour_space.convert_colour((0, 0, 0), pixel_format)
    for frame_index in frame_indices.tolist():
        planes, alpha = colour_space.to_upright_planes(
            source.read_layers_at(frame_index), pixel_format
        )
        planes = planes if alpha is None else blend_planes(planes, alpha, black)
        yield compose_frame(planes, size, pixel_format, black)
        on_frame()


def _read_timecode(source: SourceFrameReader, frame_index: int) -> str | None:
    """Return the SMPTE timecode of `frame_index`, or None if `source` has no timecode."""
    index = source.index
    if index.is_image_sequence or len(index) < 2:
        return None
    with Demuxer(source.source) as demuxer:
        stream_metadata = (stream.metadata for stream in demuxer.container.streams)
        all_metadata = (demuxer.stream.metadata, demuxer.container.metadata, *stream_metadata)
        tag_maps = (
            {key.lower(): value for key, value in metadata.items()} for metadata in all_metadata
        )
        start_timecode = next((tags["timecode"] for tags in tag_maps if "timecode" in tags), None)
    return start_timecode and advance_timecode(
        start_timecode, frame_index, estimate_frame_rate(index, np.arange(len(index)))
    )
