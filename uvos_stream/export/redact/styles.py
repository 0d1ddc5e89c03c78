"""Replaces the pixels of a region with a blur, a mosaic or a solid colour."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.structures import Mask, Pixels, Size

CELLS_PER_SUBJECT = 3
"""The number of mean colours across the largest subject. Sharpening cannot recover more detail."""
MIN_CELL_SIDE = 8
"""The minimum side of a cell, in grid pixels."""
CELL_HYSTERESIS = 1.25
"""The factor by which the cell side changes in one step, which prevents flicker."""
FEATHER_RADIUS = 2
"""Half the distance in grid pixels over which the opacity falls to 0 outside the region."""


class FrameRedaction(NamedTuple):
    region: Pixels
    """A uint8 array of the grid's (height, width), which is 255 at hidden pixels."""
    subject_size: float
    """The size of the largest hidden subject in grid pixels, or 0 if there is none."""
    exempt_mask: Mask | None
    """The pixels that stay visible even inside `region`, in the shape of the first plane."""


class FrameRedactor:
    """Redacts one video's frames, in order. `black_values` holds black's value in each plane."""

    def __init__(self, style: str, black_values: Sequence[int]) -> None:
        self._style = style
        self._black_values = black_values
        self._cell_side = 0.0

    def apply_redaction(self, planes: Sequence[NDArray], redaction: FrameRedaction) -> None:
        """Apply `redaction` to a frame's `planes`, in place."""
        region, subject_size, exempt_mask = redaction
        if not subject_size:
            return
        required_side = max(subject_size / CELLS_PER_SUBJECT, MIN_CELL_SIDE)
        if not required_side <= self._cell_side <= required_side * CELL_HYSTERESIS**2:
            self._cell_side = required_side * CELL_HYSTERESIS
        grid_size = region.shape[1], region.shape[0]
        opacity = cv2.resize(_feather_region(region), _get_size(planes[0]))
        if exempt_mask is not None:
            opacity[exempt_mask] = 0
        for plane, black_value in zip(planes, self._black_values, strict=True):
            weights = cv2.resize(opacity, _get_size(plane), interpolation=cv2.INTER_AREA)
            x, y, width, height = cv2.boundingRect(weights)
            if width:
                box = np.s_[y : y + height, x : x + width]
                replacement = self._render_replacement(plane, grid_size, black_value)[box]
                plane[box] = cv2.add(
                    cv2.multiply(replacement, weights[box], scale=1 / 255),
                    cv2.multiply(plane[box], 255 - weights[box], scale=1 / 255),
                )

    def _render_replacement(self, plane: Pixels, grid_size: Size, black_value: int) -> NDArray:
        if self._style == "fill":
            return np.full_like(plane, black_value)
        cell_counts = [max(int(side / self._cell_side), 1) for side in grid_size]
        samples = cv2.resize(plane, grid_size, interpolation=cv2.INTER_NEAREST)
        cell_means = cv2.resize(samples, cell_counts, interpolation=cv2.INTER_AREA)
        if self._style == "pixelate":
            return cv2.resize(cell_means, _get_size(plane), interpolation=cv2.INTER_NEAREST)
        return cv2.resize(
            cv2.resize(cell_means, grid_size, interpolation=cv2.INTER_CUBIC), _get_size(plane)
        )


def _feather_region(region: Pixels) -> NDArray:
    """Return an opacity that is 255 throughout `region`, and falls smoothly around it."""
    kernel_size = (2 * FEATHER_RADIUS + 1,) * 2
    dilated_region = cv2.dilate(region, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, kernel_size))
    return cv2.max(cv2.GaussianBlur(dilated_region, kernel_size, FEATHER_RADIUS / 2), region)


def _get_size(plane: Pixels) -> Size:
    return plane.shape[1], plane.shape[0]
