"""The `overlay` format: a browser-playable MP4 with each subject tinted, outlined and numbered."""

import colorsys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.export.planes import ColourSpace, blend_planes, compose_frame, get_planes
from uvos_stream.export.selection import Selection
from uvos_stream.export.video_writer import H264, write_video
from uvos_stream.masks.row import Subject
from uvos_stream.structures import BoxXYXY, Pixels

_OPACITY = 0.35
_TAG_HEIGHT_FRACTION = 0.05
"""The height of an id tag, as a fraction of the frame's short side."""
_MIN_TAG_HEIGHT = 14


def get_subject_colour(subject_id: int) -> tuple[int, ...]:
    """Return the RGB colour of `subject_id`, which is the same as on the web pages.

    The hue advances by the golden angle per id, so consecutive ids have dissimilar colours.
    """
    hue = 335 + 137.5 * (subject_id - 1)
    lightness = (0.58, 0.45, 0.72)[(subject_id - 1) % 3]
    return tuple(round(255 * value) for value in colorsys.hls_to_rgb(hue / 360 % 1, lightness, 1))


def write_overlay(selection: Selection, output_path: Path) -> None:
    """Write the frames of `selection`, with their masks and ids drawn, to `output_path`."""
    with selection.open_source_frames() as source:
        colour_space = ColourSpace(source.read_raw_frame(selection.read_first_row()))
        pixel_format = H264.pixel_format
        output_size = H264.get_frame_size(selection)
        black = colour_space.convert_colour((0, 0, 0), pixel_format)

        @lru_cache
        def get_tint(subject_id: int) -> list[int]:
            return colour_space.convert_colour(get_subject_colour(subject_id), pixel_format)

        def iter_frames() -> Iterator[av.VideoFrame]:
            for row in selection.iter_rows():
                even_size = row.height + row.height % 2, row.width + row.width % 2
                planes, alpha = colour_space.to_upright_planes(
                    source.read_layers(row), pixel_format
                )
                planes = planes if alpha is None else blend_planes(planes, alpha, black)
                frame = compose_frame(planes, even_size, pixel_format, black)
                for subject in row.subjects:
                    _paint_subject(get_planes(frame), subject, get_tint(subject.id))
                tag_boxes: list[BoxXYXY] = []
                for subject in row.subjects:
                    _draw_id_tag(get_planes(frame), subject, get_tint(subject.id), tag_boxes)
                yield (
                    frame
                    if even_size == output_size
                    else compose_frame(get_planes(frame), output_size, pixel_format, black)
                )

        write_video(
            output_path, H264, source, colour_space, selection.frames, output_size, iter_frames()
        )


def paint_mask(plane: NDArray, mask: NDArray, value: int, line_width: int) -> None:
    """Blend `plane` towards `value` under `mask`, in place, and draw an inner outline.

    `plane` and `mask` are uint8 arrays of shape (height, width). `line_width` is in pixels.
    """
    cv2.copyTo(cv2.convertScaleAbs(plane, alpha=1 - _OPACITY, beta=_OPACITY * value), mask, plane)
    interior = cv2.erode(mask, np.ones((2 * line_width + 1, 2 * line_width + 1), np.uint8))
    cv2.copyTo(np.full_like(mask, value), mask - interior, plane)


def _paint_subject(planes: list[NDArray], subject: Subject, tint: list[int]) -> None:
    """Paint the mask of `subject` in `tint` on the YUV 4:2:0 `planes`, in place.

    Only the bounding box is processed, padded for the outline and aligned to even coordinates.
    """
    box = subject.bbox
    top = max(box.y - 2, 0) & ~1
    left = max(box.x - 2, 0) & ~1
    luma_mask = to_binary_image(subject.mask()[top : box.y + box.h + 2, left : box.x + box.w + 2])
    line_width = max(1, round(min(subject.height, subject.width) / 720))
    chroma_mask = np.ascontiguousarray(luma_mask[::2, ::2])
    for plane, value, subsampling, mask in zip(
        planes, tint, (1, 2, 2), (luma_mask, chroma_mask, chroma_mask), strict=True
    ):
        crop = plane[top // subsampling :, left // subsampling :][: mask.shape[0], : mask.shape[1]]
        paint_mask(crop, mask, value, 2 * line_width // subsampling)


def _draw_id_tag(
    planes: list[NDArray], subject: Subject, tint: list[int], tag_boxes: list[BoxXYXY]
) -> None:
    """Draw a tag with the id above `subject` on the YUV 4:2:0 `planes`, in place.

    The tag is shifted down until it overlaps none of `tag_boxes`, to which its box is appended.
    """
    tag_height = max(
        round(_TAG_HEIGHT_FRACTION * min(subject.height, subject.width)), _MIN_TAG_HEIGHT
    )
    glyphs = _render_id(subject.id, tag_height)
    height, width = glyphs.shape
    bounds = BoxXYXY.from_image(planes[0])
    left = max(min(subject.bbox.x + (subject.bbox.w - width) // 2, bounds.right - width), 0) & ~1
    top = max(subject.bbox.y - height, 0) & ~1
    box = BoxXYXY(left, top, left + width, top + height)
    while any(map(box.has_overlap, tag_boxes)) and box.bottom + height <= bounds.bottom:
        box = box.shift_edges(0, height)
    tag_boxes.append(box := box.clamp_edges(bounds))
    text_luma = 16 if tint[0] > 125 else 235
    coverage = glyphs[: box.height, : box.width] / 255
    box.crop_image(planes[0])[:] = tint[0] + coverage * (text_luma - tint[0])
    for plane, value in zip(planes[1:], tint[1:], strict=True):
        BoxXYXY(*(edge // 2 for edge in box)).crop_image(plane)[:] = value


@lru_cache(256)
def _render_id(subject_id: int, height: int) -> Pixels:
    """Return a 2-D uint8 image of the digits of `subject_id`, as 255 on a background of 0.

    `height` and the width are rounded down to even numbers, as 4:2:0 chroma subsampling requires.
    """
    font = ImageFont.load_default(0.9 * height)
    width = round(font.getlength(str(subject_id)) + height / 2)
    image = Image.new("L", (width & ~1, height & ~1))
    centre = image.width / 2, image.height / 2
    ImageDraw.Draw(image).text(centre, str(subject_id), 255, font, "mm", stroke_width=height / 40)
    return np.asarray(image)
