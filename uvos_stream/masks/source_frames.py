"""Decoding of the input frames from which a table's rows were computed."""

from contextlib import AbstractContextManager

import av
import numpy as np
from numpy.typing import NDArray

from uvos_stream.errors import InputError
from uvos_stream.masks.records import VideoRecord
from uvos_stream.masks.row import MaskRow
from uvos_stream.structures import Pixels
from uvos_stream.video.colour_matrices import to_supported_matrix
from uvos_stream.video.decoder import VideoFileDecoder, open_decoder
from uvos_stream.video.fingerprint import truncate_to_fingerprint
from uvos_stream.video.geometry import Geometry
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_source
from uvos_stream.video.source import Source


class InputChangedError(InputError):
    """The input exists, but its content has changed since its rows were computed."""


def find_original_source(
    video: str, record: VideoRecord | None, root: str | None, *, sample_only: bool = False
) -> Source:
    """Return the input of `record` as it was segmented, below `root` or at its recorded URI.

    A copied or moved input is verified by reading all of it, or only samples if `sample_only` is
    set. Raise `InputChangedError` if it differs, and `InputError` if it is unavailable.
    """
    if not (record and record.plan):
        reason = "a live recording stores no frames" if not record else "it was never opened"
        raise InputError(f"{video}: {reason}.")
    source = find_source(record.relative_path, root) if root else find_source(record.uri)
    if source.error_message:
        raise source.build_error(
            f"{source.error_message}. If it has moved, pass its new directory as --root"
        )
    if not (
        original_source := truncate_to_fingerprint(
            source, record.plan.fingerprint, sample_only=sample_only
        )
    ):
        raise InputChangedError(
            f"{source.uri}: it has changed since it was segmented, so the masks may not match it. "
            "Restore it, or segment it again with --overwrite."
        )
    return original_source


class SourceFrameReader(AbstractContextManager["SourceFrameReader"]):
    """A decoder of the frames of `source` that rows refer to. Ascending order is the fastest.

    `frames`, of shape (N,), lists the only frame indices that will be requested. `max_short_side`
    downscales the result of `read_pixels`.
    """

    def __init__(
        self,
        source: Source,
        frames: NDArray[np.int64] | None = None,
        max_short_side: int | None = None,
    ) -> None:
        self.source = source
        self.index = index_video(source)
        frames = np.arange(len(self.index)) if frames is None else frames
        self._frames = frames[frames < len(self.index)]
        self._max_short_side = max_short_side
        self._decoder = open_decoder(source, self.index, self._frames, max_short_side)

    def set_max_short_side(self, max_short_side: int | None) -> None:
        """Downscale subsequent frames to `max_short_side`, reopening the decoder if it differs."""
        if max_short_side != self._max_short_side:
            self._decoder.close()
            self._decoder = open_decoder(self.source, self.index, self._frames, max_short_side)
            self._max_short_side = max_short_side

    def __exit__(self, *_: object) -> None:
        self._decoder.close()

    def read_pixels(self, row: MaskRow) -> NDArray[np.uint8]:
        """Return the frame of `row` as upright (H, W, 3) RGB, composited over black."""
        image = self._decoder.read_image(row.frame) if row.frame < len(self.index) else None
        if not image or (image.height, image.width) != (row.height, row.width):
            raise self._build_decode_error(row.frame)
        return image.pixels

    def read_raw_frame(self, row: MaskRow) -> av.VideoFrame:
        """Return the frame of `row` as stored, including cropped and transparent pixels."""
        return self.read_layers(row)[0]

    def read_layers(self, row: MaskRow) -> tuple[av.VideoFrame, Geometry, Pixels | None]:
        """Return `read_layers_at(row.frame)`, after checking its display size against `row`."""
        frame, geometry, _ = layers = self.read_layers_at(row.frame)
        if geometry.get_display_shape(frame) != (row.height, row.width):
            raise self._build_decode_error(row.frame)
        return layers

    def read_layers_at(self, frame_index: int) -> tuple[av.VideoFrame, Geometry, Pixels | None]:
        """Return the raw frame at `frame_index`, its display geometry and its alpha channel.

        The frame does not need a row. The alpha channel covers the displayed region, upright, with
        shape (H, W). It is None if the frame is opaque.
        """
        decoder = self._decoder
        is_in_range = frame_index < len(self.index)
        if isinstance(decoder, VideoFileDecoder):
            if not (is_in_range and (frame := decoder.read_raw_frame(frame_index))):
                raise self._build_decode_error(frame_index)
            frame = to_supported_matrix(frame)
            geometry = decoder.converter.geometry
            alpha = decoder.converter.extract_alpha(frame)
        elif is_in_range and (layers := decoder.read_layers(frame_index)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(layers[0]), "rgb24")
            geometry = Geometry()
            alpha = layers[1]
        else:
            raise self._build_decode_error(frame_index)
        return frame, geometry, None if alpha is None else geometry.orient_pixels(alpha)

    def read_rgb_and_alpha(self, row: MaskRow) -> tuple[Pixels, Pixels | None]:
        """Return the full-size frame of `row` as upright (H, W, 3) RGB and (H, W) straight alpha.

        The alpha channel is None if the frame is opaque.
        """
        frame, geometry, alpha = self.read_layers(row)
        decoder = self._decoder
        rgb = (
            decoder.converter.convert_to_rgb(frame)
            if isinstance(decoder, VideoFileDecoder)
            else frame.to_ndarray()
        )
        return geometry.orient_pixels(geometry.crop_plane(rgb, frame)), alpha

    def _build_decode_error(self, frame_index: int) -> InputError:
        return self.source.build_error(
            f"frame {frame_index} no longer decodes as it did during segmentation. Segment the "
            "video again"
        )
