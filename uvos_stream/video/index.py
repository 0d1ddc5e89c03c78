"""The timestamp index: a video's displayed frames, their timestamps and their keyframes."""

from array import array
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

from uvos_stream.errors import InputError
from uvos_stream.storage.files import read_range
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.video.container import FRAME_TOO_LARGE_MESSAGE, Demuxer
from uvos_stream.video.container_layout import find_media_ranges, read_declared_size
from uvos_stream.video.geometry import Geometry
from uvos_stream.video.image import RgbConverter, decode_image
from uvos_stream.video.signature import is_still_image
from uvos_stream.video.source import Source
from uvos_stream.video.still_images import has_unrelated_images

IMAGE_SEQUENCE_FPS = 24
"""The frame rate that is assumed for a frame directory."""

Int64Array = NDArray[np.int64]

_NO_TIMESTAMP = -(2**63)
_PTS, _DTS, _BYTE_OFFSET, _IS_KEYFRAME = range(4)  # Column indices of a packet or frame table.
_MAX_REORDER_DISTANCE = 32
_TIMESTAMPED_FORMATS = ("mov", "matroska", "mpegts", "flv", "mxf", "ivf", "nut")
_FRAME_PER_PACKET_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg2video")
_ANIMATION_FORMATS = ("gif", "apng", "webp_anim")  # Each frame is composited over the previous.
_PROGRESSIVE_FIELD_ORDERS = (0, 1)  # AVFieldOrder: unknown, progressive.


@dataclass(frozen=True)
class VideoIndex:
    """The timestamps and keyframes of a video, in display order. It uses 16 bytes per frame."""

    pts: Int64Array
    times_s: NDArray[np.float64]
    """The time of each frame, in seconds since the first frame."""
    time_base: Fraction
    height: int
    """`height` and `width` are the size of the first frame in display orientation."""
    width: int
    keyframes: Int64Array
    """The indices of the frames at which decoding can start. The first is 0."""
    pixel_aspect: float = 1
    """The displayed width of a pixel divided by its height."""
    damage: str | None = None
    """A description of the truncation or corruption that indexing detected, if any."""
    geometry: Geometry = field(default_factory=Geometry)
    """The geometry of the first frame."""
    uses_frame_counting: bool = False
    """True if timestamps do not identify frames, so that frames are counted from a keyframe."""
    is_image_sequence: bool = False
    """True if each frame is an image file."""
    has_unrelated_frames: bool = False
    """True if the image files are independent still images, so that each is a separate shot."""
    keyframe_timestamps: Int64Array = field(default_factory=lambda: np.zeros(1, np.int64))
    """The seek target of each keyframe. Formats that seek by byte use `keyframe_byte_offsets`."""
    keyframe_byte_offsets: Int64Array = field(default_factory=lambda: np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.pts)


def index_video(source: Source) -> VideoIndex:
    """Build the index of `source`. Raise `InputError` with the cause if it is not a valid video.

    An MP4 is indexed from its header, and most other files from their packets. If packets do not
    identify frames (AVI, raw streams, interlaced video), the whole file is decoded.

    >>> from uvos_stream.video.inputs import find_source
    >>> len(index_video(find_source("clip.mp4")))
    280
    """
    with source.translate_storage_errors():
        is_image_sequence = source.is_frame_directory or is_still_image(
            RangedFile(source.files[0]).read_range
        )
        return _index_image_sequence(source) if is_image_sequence else _index_video_file(source)


def _index_image_sequence(source: Source) -> VideoIndex:
    frame_indices = np.arange(len(source.files))
    for file in source.files:
        try:
            first_image = decode_image(read_range(file, 0, file.size), file.uri, max_short_side=64)
        except InputError:
            if file is source.files[-1]:
                raise
        else:
            break
    times_s = frame_indices / IMAGE_SEQUENCE_FPS
    time_base = Fraction(1, IMAGE_SEQUENCE_FPS)
    shape = (first_image.height, first_image.width)
    has_unrelated_frames = has_unrelated_images(source.files)
    return VideoIndex(
        frame_indices,
        times_s,
        time_base,
        *shape,
        frame_indices,
        is_image_sequence=True,
        has_unrelated_frames=has_unrelated_frames,
    )


def _index_video_file(source: Source) -> VideoIndex:
    read_bytes = RangedFile(source.files[0]).read_range
    with Demuxer(source) as demuxer:
        stream = demuxer.stream
        converter = RgbConverter(demuxer.stream)
        packet_table, first_frame = _decode_first_frame(demuxer, source)
        converter.update_orientation(first_frame)
        shape = converter.geometry.get_display_shape(first_frame)
        pixel_aspect = converter.pixel_aspect
        time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        ticks_per_frame = max(1, round(1 / (float(stream.guessed_rate or 25) * time_base)))
        declared_size = read_declared_size(demuxer.format_name, read_bytes, source.size)
        frames = None
        if first_frame.pts is not None and _has_one_frame_per_packet(demuxer, first_frame):
            if demuxer.format_name == "mov":
                demuxer.skip_byte_ranges(find_media_ranges(read_bytes, source.size))
            frames = _build_table_from_packets(demuxer, packet_table, first_frame.pts)
        damage = demuxer.damage
    uses_frame_counting = frames is None
    if frames is None:
        with Demuxer(source) as demuxer:
            frames = _build_table_by_decoding(demuxer)
            damage = demuxer.damage
    if not len(frames):
        raise source.build_error("none of its frames decodes")
    if declared_size > source.size:
        damage = f"it is truncated after {source.size:,} of its {declared_size:,} bytes"
    elif demuxer.format_name == "apng" and b"IEND" not in read_bytes(
        max(source.size - 1024, 0), source.size
    ):
        damage = "it is truncated"
    pts, elapsed_ticks = _repair_timestamps(frames[:, _PTS], ticks_per_frame)
    keyframes = np.flatnonzero(
        frames[:, _IS_KEYFRAME] * (demuxer.format_name not in _ANIMATION_FORMATS)
    )
    if uses_frame_counting:  # Only its byte offset identifies a keyframe, so it must be unique.
        offsets, first_indices, offset_counts = np.unique(
            frames[keyframes, _BYTE_OFFSET], True, return_counts=True
        )
        keyframes = keyframes[first_indices[(offset_counts == 1) & (offsets >= 0)]]
    keyframes = np.union1d(keyframes, [0])
    return VideoIndex(
        pts,
        elapsed_ticks.astype(np.float64) * time_base.numerator / time_base.denominator,
        time_base,
        *shape,
        keyframes=keyframes,
        pixel_aspect=pixel_aspect,
        damage=damage,
        geometry=converter.geometry,
        uses_frame_counting=uses_frame_counting,
        keyframe_timestamps=np.where(
            frames[keyframes, _DTS] != _NO_TIMESTAMP, frames[keyframes, _DTS], pts[keyframes]
        )
        if uses_frame_counting
        else pts[keyframes],
        keyframe_byte_offsets=frames[keyframes, _BYTE_OFFSET],
    )


def _to_table_row(packet: av.Packet) -> list[int]:
    timestamps = (
        _NO_TIMESTAMP if timestamp is None else timestamp for timestamp in (packet.pts, packet.dts)
    )
    return [*timestamps, -1 if packet.pos is None else packet.pos, packet.is_keyframe]


def _decode_first_frame(demuxer: Demuxer, source: Source) -> tuple[array, av.VideoFrame]:
    """Return a flat table of the non-discarded packets read, and the first frame that decodes."""
    packet_table = array("q")
    frames = []
    for packet in demuxer.iter_packets():
        if not packet.is_discard:
            packet_table.extend(_to_table_row(packet))
        if frames := demuxer.decode_packet(packet):
            break
    frames = frames or demuxer.decode_packet(None)
    if not frames:
        raise source.build_error(
            f"none of its frames decodes: it is damaged, or {FRAME_TOO_LARGE_MESSAGE}"
        )
    return packet_table, frames[0]


def _has_one_frame_per_packet(demuxer: Demuxer, first_frame: av.VideoFrame) -> bool:
    codec_context = demuxer.stream.cctx
    codec_name = codec_context.codec.canonical_name
    if codec_context.codec.intra_only or codec_name == "gif":
        return True
    # Interlaced video may have one packet per field.
    if first_frame.interlaced_frame or codec_context.field_order not in _PROGRESSIVE_FIELD_ORDERS:
        return False
    is_frame_per_packet_codec = codec_name in _FRAME_PER_PACKET_CODECS or (
        (codec_name, demuxer.format_name) == ("mpeg4", "mov")
    )
    return is_frame_per_packet_codec and demuxer.format_name in _TIMESTAMPED_FORMATS


def _build_table_from_packets(
    demuxer: Demuxer, packet_table: array, first_pts: int
) -> Int64Array | None:
    """Append the remaining packets to `packet_table`, and return an (N, 4) table in display order.

    Return None if the timestamps do not determine the display order.
    """
    for packet in demuxer.iter_packets():
        if packet.is_corrupt:
            demuxer.damage = demuxer.damage or "some of its packets are damaged"
        if not packet.is_discard:
            packet_table.extend(_to_table_row(packet))
    packets = np.array(packet_table, np.int64).reshape(-1, 4)
    # The media data of an MP4 was skipped, so only its header has valid keyframe flags.
    if demuxer.format_name == "mov":
        entries = demuxer.stream.index_entries
        packets[:, _IS_KEYFRAME] = np.isin(
            packets[:, _BYTE_OFFSET], [entry.pos for entry in entries if entry.is_keyframe]
        )
    pts = packets[:, _PTS]
    dts = packets[packets[:, _DTS] != _NO_TIMESTAMP, _DTS]
    order = np.argsort(pts, kind="stable")
    if (
        first_pts not in pts
        or _NO_TIMESTAMP in pts
        or (np.diff(pts[order]) == 0).any()
        or (demuxer.format_name == "mpegts" and (np.diff(dts) < 0).any())
        or (np.abs(order - np.arange(len(order))) > _MAX_REORDER_DISTANCE).any()
    ):
        return None
    # A recording that starts between keyframes has undecodable packets before `first_pts`.
    return packets[order[pts[order] >= first_pts]]


def _build_table_by_decoding(demuxer: Demuxer) -> Int64Array:
    """Decode every packet, and return an (N, 4) table of each output frame's source packet."""
    demuxer.stream.cctx.options["skip_loop_filter"] = "all"  # The pixels are not used.
    packet_table = array("q")
    output_table = array("q")

    def record_output_frames(packet: av.Packet | None) -> None:
        for frame in demuxer.decode_packet(packet):
            if not output_table:
                demuxer.damage = None
            output_table.extend((-1 if frame.pts is None else frame.pts, frame.key_frame))

    for packet_index, packet in enumerate(demuxer.iter_packets()):
        packet_table.extend(_to_table_row(packet))
        packet.pts = packet_index
        record_output_frames(packet)
    record_output_frames(None)
    # A sentinel row at index -1, for frames that have no source packet.
    packet_table.extend((_NO_TIMESTAMP, _NO_TIMESTAMP, -1, False))
    packet_indices, is_keyframe = np.array(output_table, np.int64).reshape(-1, 2).T
    frames = np.array(packet_table, np.int64).reshape(-1, 4)[packet_indices]
    frames[:, _IS_KEYFRAME] &= is_keyframe
    if demuxer.format_name == "avi":  # AVI timestamps count packets in storage order.
        frames[:, _PTS] = np.sort(frames[:, _DTS])
    return frames


def _repair_timestamps(
    timestamps: Int64Array, ticks_per_frame: int
) -> tuple[Int64Array, Int64Array]:
    """Return `timestamps` with missing values extrapolated, and the elapsed ticks of each frame.

    All arrays have shape (N,). The elapsed ticks are monotonic: a backward jump in `timestamps`
    counts as `ticks_per_frame`.
    """
    frame_indices = np.arange(len(timestamps))
    valid_indices = np.flatnonzero(timestamps != _NO_TIMESTAMP)
    if not len(valid_indices):
        return frame_indices * ticks_per_frame, frame_indices * ticks_per_frame
    last_valid_indices = valid_indices[
        np.maximum(np.searchsorted(valid_indices, frame_indices, "right") - 1, 0)
    ]
    pts = timestamps[last_valid_indices] + (frame_indices - last_valid_indices) * ticks_per_frame
    intervals = np.diff(pts, prepend=pts[0])
    return pts, np.cumsum(np.where(intervals < 0, ticks_per_frame, intervals))
