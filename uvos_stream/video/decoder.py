"""Frame-accurate random access. Decodes sequentially when that is cheaper, and verifies seeks."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import av
import numpy as np
from av.video.frame import PictureType

from uvos_stream.errors import InputError, UvosError
from uvos_stream.storage.files import read_range
from uvos_stream.structures import Pixels, Size
from uvos_stream.video.container import Demuxer
from uvos_stream.video.image import DecodedImage, RgbConverter, decode_image, decode_layers
from uvos_stream.video.index import Int64Array, VideoIndex
from uvos_stream.video.source import Source

_MIN_SEEK_DISTANCE_FRAMES = 8
_BYTE_SEEK_FORMATS = ("mpegts", "mpeg", "mpegvideo", "h264", "hevc", "m4v", "mjpeg", "jpeg_pipe")
_SEEK_MARGIN_BYTES = 8 << 10  # The demuxer needs data before the keyframe to resynchronise.

IndexedFrame = tuple[int, av.VideoFrame]


def open_decoder(
    source: Source, index: VideoIndex, sampled_frames: Int64Array, max_short_side: int | None
) -> VideoFileDecoder | ImageSequenceDecoder:
    """Return a decoder for `source`. Only the frame indices in `sampled_frames` may be requested.

    `max_short_side` has the same meaning as in `RgbConverter`.

    >>> from uvos_stream.video.index import index_video
    >>> from uvos_stream.video.inputs import find_source
    >>> source = find_source("clip.mp4")
    >>> decoder = open_decoder(source, index_video(source), np.array([12]), max_short_side=540)
    >>> decoder.read_image(12).pixels.shape
    (540, 960, 3)
    >>> decoder.close()
    """
    if index.is_image_sequence:
        return ImageSequenceDecoder(source, max_short_side)
    return VideoFileDecoder(source, index, sampled_frames, max_short_side)


class ImageSequenceDecoder:
    """A decoder for a frame directory or a single image file."""

    def __init__(self, source: Source, max_short_side: int | None) -> None:
        self._source = source
        self._max_short_side = max_short_side
        self.damage: str | None = None
        self.decoded_frame_count = 0

    def read_image(self, frame_index: int) -> DecodedImage | None:
        """Return the image at `frame_index`, or None if it does not decode."""
        return self._decode_file(
            frame_index, partial(decode_image, max_short_side=self._max_short_side)
        )

    def read_layers(self, frame_index: int) -> tuple[Pixels, Pixels | None, Size] | None:
        """Return the full-size `decode_layers` result for `frame_index`, or None on failure."""
        return self._decode_file(frame_index, decode_layers)

    def _decode_file[T](self, frame_index: int, decode: Callable[[bytes, str], T]) -> T | None:
        file = self._source.files[frame_index]
        with self._source.translate_storage_errors():
            data = read_range(file, 0, file.size)
        self.decoded_frame_count += 1
        try:
            return decode(data, file.uri.rpartition("/")[2])
        except InputError as error:
            self.damage = self.damage or str(error).rstrip(".")
            return None

    def close(self) -> None:
        """Do nothing, because no file stays open between reads."""


class VideoFileDecoder:
    """A decoder for a video file. It is fastest when frames are requested in ascending order."""

    def __init__(
        self,
        source: Source,
        index: VideoIndex,
        sampled_frames: Int64Array,
        max_short_side: int | None,
    ) -> None:
        self._source = source
        self._index = index
        self._max_short_side = max_short_side
        self._is_sampled = np.zeros(len(index), bool)
        self._is_sampled[sampled_frames] = True
        self._demuxer: Demuxer | None = None
        self._frames: Iterator[IndexedFrame] = iter(())
        self._current_frame: IndexedFrame | None = None  # None at the end of the stream.
        self._target_index = -1
        self._can_seek = True
        self.damage: str | None = None
        """A description of the first corruption detected in the requested frames."""
        self.decoded_frame_count = 0
        """The number of frames decoded, including those that were not requested."""

    def read_image(self, frame_index: int) -> DecodedImage | None:
        """Return the RGB image at `frame_index`, or None if it does not decode."""
        frame = self.read_raw_frame(frame_index)
        try:
            return frame and self.converter(frame)
        except av.FFmpegError as error:
            raise self._source.build_error(
                f"frame {frame_index} cannot be converted to RGB"
            ) from error

    def read_raw_frame(self, frame_index: int) -> av.VideoFrame | None:
        """Return the unconverted frame at `frame_index`, or None if it does not decode.

        The `converter` attribute is set by the first call.
        """
        keyframe_index = int(np.searchsorted(self._index.keyframes, frame_index, "right")) - 1
        is_backward = frame_index < self._target_index
        self._target_index = frame_index
        try:
            # A backward seek reopens the file, because a decoder retains later parameter sets.
            if is_backward or self._demuxer is None:
                self._open_demuxer()
                self._move_to_keyframe(keyframe_index)
            elif (
                self._current_frame
                and self._index.keyframes[keyframe_index]
                > self._current_frame[0] + _MIN_SEEK_DISTANCE_FRAMES
            ):
                self._move_to_keyframe(keyframe_index)
            while self._current_frame and self._current_frame[0] < frame_index:
                self._current_frame = next(self._frames, None)
        except UvosError:
            self.close()  # Otherwise the next call would treat the failure as end of stream.
            raise
        if not self._current_frame or self._current_frame[0] != frame_index:
            self.damage = self.damage or f"frame {frame_index} does not decode"
            return None
        return self._current_frame[1]

    def close(self) -> None:
        self._frames = iter(())
        self._current_frame = None
        if self._demuxer:
            self._demuxer.close()
            self._demuxer = None

    def _open_demuxer(self) -> None:
        self.close()
        self._demuxer = Demuxer(self._source)
        self.converter = RgbConverter(
            self._demuxer.stream, self._max_short_side, self._index.geometry
        )

    def _move_to_keyframe(self, keyframe_index: int) -> None:
        """Position the decoder at `keyframes[keyframe_index]`, or earlier if that seek fails."""
        assert self._demuxer
        if keyframe_index and self._can_seek:
            if not self._current_frame and self._demuxer.stream.cctx.name == "h264":
                # Only the first packet has the x264 build number, which enables bug workarounds.
                self._demuxer.decode_packet(next(self._demuxer.iter_packets(), None))
            if any(
                self._seek_to_keyframe(candidate_index)
                for candidate_index in (keyframe_index, keyframe_index - 1, keyframe_index - 3)
                if candidate_index > 0
            ):
                return
            self._can_seek = keyframe_index <= 3
            self._open_demuxer()
        if not self._current_frame:
            self._frames = self._iter_decoded_frames(self._demuxer, self._demuxer.iter_packets(), 0)
            self._current_frame = next(self._frames, None)

    def _seek_to_keyframe(self, keyframe_index: int) -> bool:
        """Seek to `keyframes[keyframe_index]`, and return True if it decodes as an intra frame."""
        assert self._demuxer
        frame_index = int(self._index.keyframes[keyframe_index])
        packets = self._seek_demuxer(
            self._demuxer, keyframe_index, keyframe_index
        ) or self._seek_demuxer(self._demuxer, keyframe_index - 1, keyframe_index)
        if packets is None:
            return False
        self._frames = self._iter_decoded_frames(self._demuxer, packets, frame_index)
        self._current_frame = next(self._frames, None)
        if not self._current_frame or self._current_frame[0] != frame_index:
            return False
        return self._current_frame[1].key_frame or self._current_frame[1].pict_type == PictureType.I

    def _seek_demuxer(
        self, demuxer: Demuxer, seek_keyframe: int, start_keyframe: int
    ) -> Iterator[av.Packet] | None:
        """Seek to `seek_keyframe`, and return the packets from `start_keyframe` onwards.

        Both are indices into `keyframes`. Return None if the seek fails or overshoots.
        """
        index = self._index
        self._frames = iter(())
        try:
            if demuxer.format_name in _BYTE_SEEK_FORMATS:
                offset = max(
                    0, int(index.keyframe_byte_offsets[seek_keyframe]) - _SEEK_MARGIN_BYTES
                )
                demuxer.container.seek(offset, unsupported_byte_offset=True)
            else:
                demuxer.container.seek(
                    int(index.keyframe_timestamps[seek_keyframe]), stream=demuxer.stream
                )
        except av.FFmpegError:
            return None
        target_location = (
            index.keyframe_byte_offsets[start_keyframe]
            if index.uses_frame_counting
            else index.keyframe_timestamps[start_keyframe]
        )
        packets = demuxer.iter_packets()
        for packet in packets:
            location = packet.pos if index.uses_frame_counting else packet.pts
            if location is None or packet.is_discard:
                continue
            if location > target_location:
                break
            if location == target_location and (
                packet.is_keyframe or not index.uses_frame_counting
            ):
                return chain([packet], packets)
        return None

    def _iter_decoded_frames(
        self, demuxer: Demuxer, packets: Iterator[av.Packet], first_index: int
    ) -> Iterator[IndexedFrame]:
        """Decode `packets`, and yield (frame index, frame) in ascending order from `first_index`.

        Each packet's `pts` is overwritten with its frame index, which the decoder passes through.
        """
        index = self._index
        codec_context = demuxer.stream.cctx
        offset_pairs = zip(index.keyframe_byte_offsets[1:], index.keyframes[1:], strict=True)
        keyframes_by_offset = dict(offset_pairs) if index.uses_frame_counting else {}
        can_skip = codec_context.name == "h264" and not index.uses_frame_counting
        last_index = first_index - 1
        is_counting = index.uses_frame_counting and first_index == 0
        for packet in chain(packets, [None]):
            if packet is not None:
                if index.uses_frame_counting:
                    frame_index = (
                        keyframes_by_offset.get(packet.pos) if packet.is_keyframe else None
                    )
                else:
                    frame_index = self._find_frame_index(packet.pts)
                packet.pts = None if frame_index is None else int(frame_index)
                if can_skip:  # No other frame depends on a non-reference frame.
                    should_skip = (
                        frame_index is not None
                        and frame_index != first_index
                        and not self._is_frame_needed(frame_index)
                    )
                    codec_context.skip_frame = "NONREF" if should_skip else "DEFAULT"
            for frame in demuxer.decode_packet(packet):
                self.decoded_frame_count += 1
                frame_index = last_index + 1 if frame.pts is None and is_counting else frame.pts
                if frame_index is not None and last_index < frame_index < len(index):
                    last_index = frame_index
                    is_counting = index.uses_frame_counting
                    if frame.is_corrupt or frame.decode_error_flags:
                        self.damage = self.damage or f"frame {frame_index} is damaged"
                    if (
                        index.keyframes[index.keyframes.searchsorted(frame_index, "right") - 1]
                        == frame_index
                    ):
                        self.converter.update_orientation(frame)
                    yield frame_index, frame

    def _find_frame_index(self, pts: int | None) -> int | None:
        if pts is None:
            return None
        frame_index = int(self._index.pts.searchsorted(pts))
        return (
            frame_index
            if frame_index < len(self._index) and self._index.pts[frame_index] == pts
            else None
        )

    def _is_frame_needed(self, frame_index: int) -> bool:
        return frame_index >= self._target_index and bool(self._is_sampled[frame_index])
