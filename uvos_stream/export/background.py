"""Cutout backgrounds: a solid colour, the blurred source frame, a still image or a video."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageOps

from uvos_stream.errors import InputError, UsageError
from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.masks.row import MaskRow
from uvos_stream.structures import Pixels, resize_image
from uvos_stream.video.decoder import open_decoder
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_source

BLUR_BACKGROUND = "blur"
BLUR_SHORT_SIDE = 135
"""The short side in pixels to which a frame is downscaled before it is blurred."""
BLUR_SIGMA = 3
"""The standard deviation of the Gaussian blur, in pixels of the downscaled frame."""

Planes = Sequence[NDArray]
BackgroundRenderer = Callable[[Planes, MaskRow, float], Planes]
"""Maps a frame's planes, its row and its output time in seconds to planes of the same format."""


def parse_colour(background: str | None) -> tuple[int, ...] | None:
    """Return the RGB value of `background`, or None if it is not a CSS colour."""
    with suppress(ValueError):
        return ImageColor.getrgb(background or "")[:3]
    return None


def validate_background(background: str | None) -> None:
    """Raise `UsageError` unless `background` is None, "blur", a colour or a readable input."""
    if background is not None and background != BLUR_BACKGROUND and not parse_colour(background):
        try:
            index_video(find_source(background))
        except InputError as error:
            raise UsageError(
                f"--background {background!r} is not a colour such as white or '#00b140', the "
                f"value blur, or a readable image or video. {error}"
            ) from error


@contextmanager
def open_background(
    background: str | None, convert_rgb: Callable[[Pixels], Planes], pixel_aspect: float
) -> Iterator[BackgroundRenderer | None]:
    """Yield a renderer for `background`, or None if `background` is None or a solid colour.

    `convert_rgb` converts a (height, width, 3) RGB image to the output's planes. `pixel_aspect` is
    the output's pixel aspect ratio.
    """
    if background is None or parse_colour(background):
        yield None
    elif background == BLUR_BACKGROUND:
        yield _render_blurred_background
    else:
        index = index_video(source := find_source(background))
        decoder = open_decoder(source, index, np.arange(len(index)), None)
        duration_s = index.times_s[-1] * len(index) / max(len(index) - 1, 1) or 1

        @lru_cache(1)
        def read_fitted_frame(frame_index: int, width: int, height: int) -> Planes:
            if not (image := decoder.read_image(frame_index)):
                raise source.build_error(f"frame {frame_index} cannot be decoded")
            fitted_size = round(width * pixel_aspect / index.pixel_aspect), height
            fitted_pixels = np.asarray(
                ImageOps.fit(Image.fromarray(image.pixels), fitted_size, Image.Resampling.BILINEAR)
            )
            return [
                plane.copy() for plane in convert_rgb(resize_image(fitted_pixels, (width, height)))
            ]

        def render_looped_frame(_: Planes, row: MaskRow, time_s: float) -> Planes:
            frame_index = index.times_s.searchsorted((time_s + 1e-3) % duration_s, "right") - 1
            return read_fitted_frame(int(frame_index), row.width, row.height)

        try:
            yield render_looped_frame
        finally:
            decoder.close()


def _render_blurred_background(planes: Planes, row: MaskRow, _: float) -> Planes:
    """Return blurred copies of `planes`, each of shape (height, width).

    The pixels under the mask of `row` have almost no weight, so the subject leaves no halo.
    """
    scale = min(BLUR_SHORT_SIDE / min(row.width, row.height), 1)
    size = max(round(row.width * scale), 1), max(round(row.height * scale), 1)
    coverage = resize_image(to_binary_image(row.mask()) * np.uint8(255), size)
    weight = 1.001 - (cv2.dilate(coverage, np.ones((3, 3), np.uint8)) > 0).astype(np.float32)

    def blur_plane(plane: NDArray) -> NDArray:
        return cv2.GaussianBlur(plane, (0, 0), BLUR_SIGMA)

    weight_sum = blur_plane(weight)
    blurred_planes = (
        blur_plane(resize_image(plane, size) * weight) / weight_sum + 0.5 for plane in planes
    )
    return [
        cv2.resize(plane.astype(planes[0].dtype), (row.width, row.height))
        for plane in blurred_planes
    ]
