"""Frames as upright YUV planes. Exported videos skip the RGB conversion, so colours are exact."""

from collections.abc import Sequence
from typing import cast

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from uvos_stream.structures import Pixels
from uvos_stream.video.geometry import Geometry
from uvos_stream.video.image import is_untagged_hd

# FFmpeg identifies a colour matrix by one enum in the scaler (keys) and another on frames (values).
_MATRIX_TAGS = {
    Colorspace.ITU709: 1,
    Colorspace.FCC: 4,
    Colorspace.ITU601: 6,
    Colorspace.SMPTE240M: 7,
    Colorspace.BT2020: 9,
}
_UNSPECIFIED_TAG = 2


class ColourSpace:
    """The colour space of an exported video: that of `first_frame`, in limited range."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self._reformatter = VideoReformatter()
        self._matrix = _get_colour_matrix(first_frame)
        is_unspecified = is_untagged_hd(first_frame) and not _is_rgb(first_frame)
        self.tags = {
            "colorspace": _UNSPECIFIED_TAG if is_unspecified else _MATRIX_TAGS[self._matrix],
            "color_range": ColorRange.MPEG,
            "color_primaries": (
                ColorPrimaries.BT709 if _is_rgb(first_frame) else first_frame.color_primaries
            ),
            "color_trc": ColorTrc.IEC61966_2_1 if _is_rgb(first_frame) else first_frame.color_trc,
        }

    def convert_frame(self, frame: av.VideoFrame, pixel_format: str) -> list[NDArray]:
        """Return the 2-D planes of `frame` in this colour space and in `pixel_format`.

        The planes may be views of the decoder's buffers, so the caller must not modify them.
        """
        matrix = _get_colour_matrix(frame)
        is_full_range = frame.color_range == ColorRange.JPEG or _is_rgb(frame)
        if is_full_range or matrix != self._matrix or frame.format.name != pixel_format:
            frame = self._reformatter.reformat(
                frame,
                format=pixel_format,
                src_colorspace=matrix,
                dst_colorspace=self._matrix,
                src_color_range=ColorRange.JPEG if is_full_range else ColorRange.MPEG,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
        return get_planes(frame)

    def to_upright_planes(
        self, layers: tuple[av.VideoFrame, Geometry, Pixels | None], pixel_format: str
    ) -> tuple[list[NDArray], Pixels | None]:
        """Return the 2-D planes of the source frame in `layers`, and its alpha or None.

        The planes are converted, deinterlaced, cropped and oriented, so they align with the mask.
        """
        frame, geometry, alpha = layers
        planes = self.convert_frame(frame, pixel_format)
        if frame.interlaced_frame:
            planes = [deinterlace_plane(plane) for plane in planes]
        planes = [geometry.orient_pixels(geometry.crop_plane(plane, frame)) for plane in planes]
        return planes, alpha

    def convert_colour(self, rgb: Sequence[int], pixel_format: str) -> list[int]:
        """Return the value of the colour `rgb` in each plane of `pixel_format`."""
        swatch = np.full((16, 16, 3), rgb, np.uint8)
        return [int(plane[0, 0]) for plane in self.convert_rgb_image(swatch, pixel_format)]

    def convert_rgb_image(self, pixels: Pixels, pixel_format: str) -> list[NDArray]:
        """Return the (height, width, 3) RGB `pixels` as the 2-D planes of `pixel_format`."""
        return self.convert_frame(av.VideoFrame.from_ndarray(pixels, "rgb24"), pixel_format)


def deinterlace_plane(plane: NDArray) -> NDArray:
    """Return the 2-D `plane` with each row blended with its neighbours, which removes combing."""
    return cv2.sepFilter2D(plane, -1, np.ones(1), np.array([0.25, 0.5, 0.25]))


def get_planes(frame: av.VideoFrame) -> list[NDArray]:
    """Return a (height, width) uint8 or uint16 view of each plane of the planar `frame`."""
    dtype = np.uint16 if frame.format.components[0].bits > 8 else np.uint8
    return [
        np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def blend_planes(
    planes: Sequence[NDArray], alpha: Pixels, fill_values: Sequence[int]
) -> list[NDArray]:
    """Return the 2-D `planes` composited over `fill_values` with the (height, width) `alpha`.

    A subsampled plane uses the minimum of `alpha` over each 2x2 block.
    """
    chroma_alpha = cv2.erode(alpha, np.ones((2, 2), np.uint8), anchor=(0, 0))[::2, ::2]
    weights = (
        (alpha if plane.shape == alpha.shape else chroma_alpha) / np.float32(255)
        for plane in planes
    )
    return [
        np.rint((plane - np.float32(fill_value)) * weight + fill_value).astype(plane.dtype)
        for plane, weight, fill_value in zip(planes, weights, fill_values, strict=False)
    ]


def compose_frame(
    planes: Sequence[NDArray], size: tuple[int, int], pixel_format: str, fill_values: Sequence[int]
) -> av.VideoFrame:
    """Return a new frame of `size` (height, width) that contains the 2-D `planes`.

    A plane that is one pixel too small is padded by edge replication. A plane of any other size is
    scaled to fit, and letterboxed with its entry of `fill_values`.
    """
    frame = av.VideoFrame(size[1], size[0], pixel_format)
    for source, target, fill_value in zip(planes, get_planes(frame), fill_values, strict=True):
        target_height, target_width = target.shape
        height, width = source.shape
        if target_height - height in (0, 1) and target_width - width in (0, 1):
            target[:height, :width] = source
            target[height:, :width] = source[-1]
            target[:, width:] = target[:, width - 1 : width]
        else:
            scale = min(target_height / height, target_width / width)
            height, width = max(1, round(height * scale)), max(1, round(width * scale))
            top, left = (target_height - height) // 2, (target_width - width) // 2
            target[:] = fill_value
            target[top : top + height, left : left + width] = cv2.resize(source, (width, height))
    return frame


def _is_rgb(frame: av.VideoFrame) -> bool:
    return frame.format.is_rgb or frame.format.has_palette


def _get_colour_matrix(frame: av.VideoFrame) -> Colorspace:
    if _is_rgb(frame) or is_untagged_hd(frame):
        return Colorspace.ITU709
    return next(
        (matrix for matrix, tag in _MATRIX_TAGS.items() if tag == frame.colorspace),
        Colorspace.ITU601,
    )
