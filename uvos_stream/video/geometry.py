"""The crop and orientation that map a stored frame to the displayed frame."""

from dataclasses import dataclass, replace
from typing import Self

import av
import cv2
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Geometry:
    """A display transform: a crop, then an optional transpose, then optional flips."""

    margins: tuple[int, ...] = (0, 0, 0, 0)
    """The number of stored pixels to crop from the top, bottom, left and right."""
    is_transposed: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_stream(cls, stream: VideoStream) -> Self:
        """Return the geometry that the container declares for `stream`."""
        crop_data = stream.cctx.coded_side_data.get("frame_cropping", bytes(16))
        geometry = cls(tuple(np.frombuffer(crop_data, "<u4", 4).tolist()))
        return geometry._apply_display_matrix(stream.cctx.coded_side_data.get("display_matrix"))

    def apply_frame_orientation(self, frame: av.VideoFrame) -> Self:
        """Return this geometry with the orientation in the side data of `frame`, if it has one."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        return self._apply_display_matrix(None if matrix is None else bytes(matrix))

    def get_cropped_shape(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return the cropped (height, width) of `frame`. A crop to zero area is ignored."""
        top, bottom, left, right = self.margins
        height, width = frame.height - top - bottom, frame.width - left - right
        return (height, width) if min(height, width) > 0 else (frame.height, frame.width)

    def get_display_shape(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return the (height, width) of `frame` after the crop and the transpose."""
        height, width = self.get_cropped_shape(frame)
        return (width, height) if self.is_transposed else (height, width)

    def crop_plane(self, plane: NDArray, frame: av.VideoFrame) -> NDArray:
        """Return the crop of `plane`, an (H, W) or (H, W, C) array of the pixels of `frame`.

        `plane` may be subsampled by 2 on either axis, as chroma planes are.
        """
        height, width = self.get_cropped_shape(frame)
        if (height, width) == (frame.height, frame.width):
            return plane
        step_y, step_x = 1 + (plane.shape[0] < frame.height), 1 + (plane.shape[1] < frame.width)
        offset_plane = plane[self.margins[0] // step_y :, self.margins[2] // step_x :]
        return offset_plane[: -(-height // step_y), : -(-width // step_x)]

    def orient_pixels(self, pixels: NDArray) -> NDArray:
        """Return the (H, W) or (H, W, C) array `pixels` with the transpose and flips applied."""
        if self.is_transposed:
            pixels = cv2.transpose(pixels)
        if self.flip_x or self.flip_y:
            pixels = cv2.flip(pixels, -1 if self.flip_x and self.flip_y else int(self.flip_x))
        return np.ascontiguousarray(pixels)

    def _apply_display_matrix(self, matrix: bytes | None) -> Self:
        if not matrix:
            return self
        # A stored pixel (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        is_transposed = abs(b) + abs(c) > abs(a) + abs(d)
        flip_x, flip_y = (c < 0, b < 0) if is_transposed else (a < 0, d < 0)
        return replace(self, is_transposed=is_transposed, flip_x=flip_x, flip_y=flip_y)
