"""Demuxing of a container's main video stream. Only self-contained formats are allowed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import av
from av.codec.context import Flags
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from uvos_stream.errors import InputError, UvosError
from uvos_stream.storage.heartbeat import record_heartbeat
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import StorageError
from uvos_stream.structures import MAX_PIXELS
from uvos_stream.video.container_layout import ByteRange, read_with_skipped_ranges
from uvos_stream.video.source import VIDEO_SUFFIXES, Source, get_suffix

FRAME_TOO_LARGE_MESSAGE = (
    f"its frames are larger than the limit of {MAX_PIXELS:,} pixels (8192 x 8192)"
)
ALLOWED_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,h264,hevc,m4v,obu,ivf,flv,live_flv,asf,mxf,ogg,nut,"
    "gif,apng,webp_anim,dv,dhav,mjpeg,mpjpeg,jpeg_pipe,yuv4mpegpipe"
)
"""Excludes playlists, scripts and image patterns, because FFmpeg opens any URL they reference."""
_STILL_DISPOSITIONS = (
    Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
)
_MAX_CONSECUTIVE_ERRORS = 64
# BMP, TIFF and camera raw files, JPEG XL, OpenEXR
_UNSUPPORTED_SIGNATURES = (b"BM", b"II*\0", b"MM\0*", b"\xff\x0a", b"\0\0\0\x0cJXL ", b"v/1\x01")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders drop alpha.


def open_container(
    file: Any,
    *,
    formats: str = ALLOWED_FORMATS,
    protocols: str = "none",
    options: dict[str, str] | None = None,
    **open_kwargs: Any,
) -> InputContainer:
    """Open `file` with `av.open`, restricted to `formats` and `protocols`.

    `file` is a file object, or a URL if `protocols` allows it, as in
    `open_container("rtsp://camera/1", formats="rtsp", protocols="rtp,tcp")`.
    """
    allowlists = {"format_whitelist": formats, "protocol_whitelist": protocols}
    options = (options or {}) | allowlists | {"max_pixels": str(MAX_PIXELS)}
    return av.open(file, "r", options=options, **open_kwargs)


def select_main_stream(container: InputContainer, name: str) -> VideoStream:
    """Return the main video stream of `container`, configured for single-threaded decoding.

    All other streams are discarded. `name` prefixes the message of the `InputError` that is raised
    if there is no decodable video stream within the size limit.
    """
    streams = [
        stream for stream in container.streams.video if not stream.disposition & _STILL_DISPOSITIONS
    ]
    if not streams:
        description = "audio only" if container.streams.audio else "no video track"
        raise InputError(f"{name}: it has {description}.")
    streams = [stream for stream in streams if stream.cctx is not None]
    if not streams:
        raise InputError(f"{name}: FFmpeg has no decoder for its video. Convert it to H.264.")
    stream = max(streams, key=_compute_stream_priority)
    if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
        raise InputError(f"{name}: {FRAME_TOO_LARGE_MESSAGE}.")
    for other_stream in container.streams:
        if other_stream.index != stream.index:
            other_stream.discard = Discard.all
    stream.cctx.thread_type = "SLICE"
    stream.cctx.thread_count = 1
    # Without this flag, FFmpeg rounds the bitstream's left crop down to keep memory aligned.
    stream.cctx.flags |= Flags.unaligned
    stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
    return stream


def _select_decoder(stream: VideoStream) -> VideoCodecContext:
    """Return the codec context of `stream`, or a new libvpx one for VP8 or VP9 with alpha."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or stream.cctx.name not in _ALPHA_DECODERS:
        return stream.cctx
    decoder = cast(
        VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[stream.cctx.name], "r")
    )
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    for attribute in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(decoder, attribute, getattr(stream.cctx, attribute))
    return decoder


def _compute_stream_priority(stream: VideoStream) -> tuple[bool, int]:
    # The default flag is only a weight, because muxers set it on the first stream even when that
    # is a small preview.
    weight = 3 if stream.disposition & Disposition.default else 1
    return stream.frames != 1, weight * stream.cctx.width * stream.cctx.height


class _FfmpegFile(RangedFile):
    """A file object for FFmpeg, which cannot distinguish a read error from end of file.

    A `StorageError` is stored in `read_error`, for the caller to raise.
    """

    read_error: StorageError | None = None
    skipped_ranges: tuple[ByteRange, ...] = ()

    @property
    def name(self) -> str:
        # An image suffix is omitted, because FFmpeg would prefer it to the probed format.
        suffix = get_suffix(self.file_info.uri)
        return "video" + (suffix if suffix in VIDEO_SUFFIXES else "")

    def read_range(self, start: int, stop: int) -> bytes:
        if self.read_error:
            return b""
        try:
            return read_with_skipped_ranges(super().read_range, self.skipped_ranges, start, stop)
        except StorageError as error:
            self.read_error = error
            return b""


class Demuxer(AbstractContextManager["Demuxer"]):
    """A context manager that reads and decodes the packets of a source's main video stream.

    >>> from uvos_stream.video.inputs import find_source
    >>> with Demuxer(find_source("clip.mp4")) as demuxer:
    ...     len(list(demuxer.iter_packets()))
    280
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.damage: str | None = None
        """A description of the first corruption that was detected."""
        with source.translate_storage_errors():
            self._file = _FfmpegFile(source.files[0])
        if not source.size:
            raise source.build_error("the file is empty")
        try:
            self.container = open_container(self._file)
        except av.FFmpegError as error:
            self._raise_if_read_failed()
            raise source.build_error(self._describe_open_failure()) from error
        try:
            self._raise_if_read_failed()
            self._reject_layered_image()
            self.stream = select_main_stream(self.container, source.uri)
        except UvosError:
            self.close()
            raise
        self._decoder = _select_decoder(self.stream)
        self.format_name = self.container.format.name.partition(",")[0]

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.container.close()

    def skip_byte_ranges(self, ranges: tuple[ByteRange, ...]) -> None:
        """Make subsequent reads within `ranges` return zeros without fetching any data."""
        self._file.skipped_ranges = ranges

    def iter_packets(self, *streams: Stream) -> Iterator[av.Packet]:
        """Yield the packets from the current offset to the end, skipping corrupt data.

        The packets are those of `streams`, such as the audio, or by default of the main stream.
        """
        error_count = 0
        for stream in streams:
            stream.discard = Discard.default
        while error_count < _MAX_CONSECUTIVE_ERRORS:
            try:
                for packet in self.container.demux(streams or self.stream):
                    record_heartbeat()
                    self._raise_if_read_failed()
                    if packet.size:
                        error_count = 0
                        yield packet
                break
            except av.FFmpegError:
                self.damage = self.damage or "part of its container is damaged"
                error_count += 1
        self._raise_if_read_failed()

    def decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode `packet` and return the frames that it completes. Pass None to flush."""
        try:
            return self._decoder.decode(packet)
        except av.FFmpegError:
            self.damage = self.damage or "some of its frames do not decode"
            return []

    def _raise_if_read_failed(self) -> None:
        if self._file.read_error:
            with self._source.translate_storage_errors():
                raise self._file.read_error

    def _reject_layered_image(self) -> None:
        """Raise `InputError` for a HEIC or AVIF image that has tiles or an alpha layer.

        FFmpeg exposes those as separate streams and does not combine them.
        """
        brands = self.container.metadata.get("compatible_brands", "")
        if ("mif1" in brands or "msf1" in brands) and (
            b"auxC" in (header := self._file.read_range(0, 1 << 16)) or b"grid" in header
        ):
            raise self._source.build_error(
                "it is a HEIC or AVIF image with tiles or layers, which is not supported. "
                "Convert it to JPEG or PNG"
            )

    def _describe_open_failure(self) -> str:
        header = self._file.read_range(0, 64).lstrip(b"\xef\xbb\xbf \r\n")
        if header.startswith((b"#EXTM3U", b"ffconcat", b"<?xml", b"<MPD", b"v=0")):
            return "it is a playlist or a script, and referenced files are never opened"
        if header[4:8] == b"ftyp":
            return (
                "it is incomplete: its index is missing or damaged, as in an interrupted recording"
            )
        if header.startswith(_UNSUPPORTED_SIGNATURES):
            return "it is an image in an unsupported format. Convert it to JPEG or PNG"
        return "it is not a video in a supported format"
