"""Masks as polygons. A hole is joined to its outer contour by a line of zero width."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.masks.row import Subject
from uvos_stream.structures import BoxXYXY, Pixels

MAX_CONTOURS = 64
"""The maximum number of contours in one polygon. Smaller contours are discarded as noise."""

Polygon = NDArray[np.int32]
"""Vertices as (N, 2), in x, y order."""


def crop_mask(subject: Subject) -> tuple[Pixels, tuple[int, int]]:
    """Return the 2-D uint8 mask of `subject` cropped to its bounding box, and the box's (x, y)."""
    box = BoxXYXY.from_xywh(subject.bbox.x, subject.bbox.y, subject.bbox.w, subject.bbox.h)
    return to_binary_image(box.crop_image(subject.mask())), (box.left, box.top)


def trace_polygon(subject: Subject) -> Polygon:
    """Return one polygon for all components and holes of `subject`, through its boundary pixels."""
    mask, origin = crop_mask(subject)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=origin)
    return _join_contours(contours)


def trace_components(subject: Subject) -> list[Polygon]:
    """Return a polygon for each connected component of `subject`.

    The polygons follow pixel edges, so pycocotools rasterises them to the original mask.
    """
    mask, origin = crop_mask(subject)
    # At twice the size, each boundary pixel lies at one corner of an original pixel.
    upscaled_mask = mask.repeat(2, 0).repeat(2, 1)
    contours, hierarchy = cv2.findContours(upscaled_mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    components: dict[int, list[NDArray]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3], strict=True)):
        corners = (contour + 1) // 2 + np.int32(origin)
        is_distinct = (corners != np.roll(corners, 1, 0)).any((1, 2))
        components.setdefault(index if parent < 0 else parent, []).append(corners[is_distinct])
    return [_join_contours(component) for component in components.values()]


def _join_contours(contours: Sequence[NDArray]) -> Polygon:
    """Return one polygon that joins the (N, 1, 2) `contours` at their nearest sampled vertices."""
    largest_contours = sorted(contours, key=cv2.contourArea)[: -MAX_CONTOURS - 1 : -1]
    polygon, *remaining_contours = (contour[:, 0] for contour in largest_contours)
    for contour in remaining_contours:
        polygon_samples = np.arange(0, len(polygon), len(polygon) // 256 + 1)
        contour_samples = np.arange(0, len(contour), len(contour) // 256 + 1)
        offsets = polygon[polygon_samples, None] - contour[contour_samples].astype(np.int64)
        row, column = np.divmod(np.square(offsets).sum(2).argmin(), len(contour_samples))
        start = polygon_samples[row]
        end = contour_samples[column]
        polygon = np.vstack(
            [polygon[: start + 1], contour[end:], contour[: end + 1], polygon[start:]]
        )
    return np.resize(polygon, (max(len(polygon), 3), 2)).astype(np.int32)
