"""JPEG thumbnails of a frame with its masks, and of a single subject."""

import io

import cv2
import numpy as np
from PIL import Image

from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.export.overlay import get_subject_colour, paint_mask
from uvos_stream.masks.row import MaskRow
from uvos_stream.structures import BoxXYXY, Pixels, Size, resize_image

SUBJECT_THUMBNAIL_SIDE = 96


def create_blank_image(row: MaskRow, max_size: Size) -> Pixels:
    """Return a black (height, width, 3) placeholder for the frame of `row`, within `max_size`."""
    return np.zeros((*_fit_size(row.height, row.width, max_size)[::-1], 3), np.uint8)


def render_frame_thumbnail(row: MaskRow, image: Pixels, max_size: Size) -> bytes:
    """Return a JPEG of the (height, width, 3) RGB `image` with the masks of `row` drawn on it.

    The image is scaled to fit `max_size`, which is (width, height).
    """
    width, height = _fit_size(image.shape[0], image.shape[1], max_size)
    planes = cv2.split(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    for subject in row.subjects:
        # The mask is column-major. Downscaling its transpose avoids reordering it at full size.
        transposed_mask = subject.mask().T.view(np.uint8) * np.uint8(255)
        mask = cv2.resize(transposed_mask, (height, width), interpolation=cv2.INTER_AREA).T > 64
        for plane, value in zip(planes, get_subject_colour(subject.id), strict=True):
            paint_mask(plane, np.ascontiguousarray(mask, np.uint8), value, line_width=1)
    return _encode_jpeg(cv2.merge(planes))


def render_subject_thumbnail(row: MaskRow, subject_id: int, image: Pixels) -> bytes:
    """Return a JPEG of a square crop around `subject_id`, with the pixels outside its mask dimmed.

    `image` is the RGB frame of `row` at any scale, of shape (height, width, 3).
    """
    row = row.select_subjects({subject_id})
    bounds = BoxXYXY.from_image(image)
    assert row.bbox
    box = BoxXYXY.from_xywh(row.bbox.x, row.bbox.y, row.bbox.w, row.bbox.h)
    box = box.rescale_edges(BoxXYXY(0, 0, row.width, row.height), bounds)
    side = 1.1 * max(box.width, box.height)
    padding_x, padding_y = (side - box.width) / 2, (side - box.height) / 2
    box = box.expand_edges(padding_x, padding_y, padding_x, padding_y).clamp_edges(bounds)
    mask = resize_image(to_binary_image(row.mask()) * np.uint8(255), bounds[2:])
    crop = box.crop_image(image) * (0.35 + box.crop_image(mask)[..., None] * (0.65 / 255))
    size = _fit_size(box.height, box.width, (SUBJECT_THUMBNAIL_SIDE, SUBJECT_THUMBNAIL_SIDE))
    return _encode_jpeg(resize_image(crop.astype(np.uint8), size))


def _fit_size(height: int, width: int, max_size: Size) -> Size:
    """Return the largest (width, height) within `max_size` that preserves the aspect ratio."""
    scale = min(max_size[0] / width, max_size[1] / height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=76, optimize=True)
    return buffer.getvalue()
