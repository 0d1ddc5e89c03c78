"""Per-frame metrics. Each ranges from 0 to 1."""

import math
from functools import cache

import cv2
import numpy as np

from uvos_stream.structures import Mask

BOUNDARY_TOLERANCE = 0.008
"""The maximum distance between matching boundary pixels, as a fraction of the frame's diagonal."""


def compute_boundary_f(mask: Mask, ground_truth: Mask, valid_mask: Mask | None = None) -> float:
    """Return DAVIS's F: the F-measure between the boundaries of `mask` and `ground_truth`.

    Boundary pixels match within 0.8% of the diagonal. Pixels outside `valid_mask` count as
    background. All three arrays have shape (height, width).

    >>> compute_boundary_f(np.eye(9, dtype=bool), np.eye(9, dtype=bool))
    1.0
    """
    if valid_mask is not None:
        mask = mask & valid_mask
        ground_truth = ground_truth & valid_mask
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*mask.shape))
    x, y, width, height = cv2.boundingRect((mask | ground_truth).view(np.uint8))
    box = np.s_[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
    predicted_boundary = _find_boundary(mask[box])
    gt_boundary = _find_boundary(ground_truth[box])
    if not (predicted_boundary.any() and gt_boundary.any()):
        return float(predicted_boundary.any() == gt_boundary.any())
    precision = _compute_matched_fraction(predicted_boundary, gt_boundary, radius)
    recall = _compute_matched_fraction(gt_boundary, predicted_boundary, radius)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def compute_flicker(previous_mask: Mask, mask: Mask, next_mask: Mask) -> float:
    """Return the number of pixels where `mask` differs from both neighbours, over the union's area.

    The three masks have shape (height, width). Steady motion changes a pixel only once, so it
    scores 0 unless a part moves by more than its width in one frame.

    >>> full, empty = np.ones((2, 2), bool), np.zeros((2, 2), bool)
    >>> compute_flicker(full, empty, full), compute_flicker(full, full, empty)
    (1.0, 0.0)
    """
    union_area = np.count_nonzero(previous_mask | mask | next_mask)
    flicker_area = np.count_nonzero((mask != previous_mask) & (mask != next_mask))
    return float(flicker_area / union_area) if union_area else 0.0


def _find_boundary(mask: Mask) -> Mask:
    """Return the pixels of `mask` that differ from their east, south or south-east neighbour.

    This is DAVIS's definition. The result has the (height, width) of `mask`.
    """
    boundary = np.zeros(mask.shape, bool)
    boundary[:, :-1] = mask[:, :-1] != mask[:, 1:]
    boundary[:-1] |= mask[:-1] != mask[1:]
    boundary[:-1, :-1] |= mask[:-1, :-1] != mask[1:, 1:]
    return boundary


def _compute_matched_fraction(boundary: Mask, reference: Mask, radius: int) -> float:
    """Return the fraction of `boundary` pixels that have a `reference` pixel within `radius`.

    Both arrays have shape (height, width). A dilation would process every pixel. Instead, an
    integral image is queried for one rectangle of the disk at a time, and only at the `boundary`
    pixels that are still unmatched.
    """
    padded_reference = np.pad(reference, radius).view(np.uint8)
    integral_image = cv2.integral(padded_reference)
    stride = integral_image.shape[1]
    rows, columns = np.divmod(np.flatnonzero(boundary), boundary.shape[1])
    unmatched_indices = (rows + radius) * stride + columns + radius
    sums = integral_image.ravel()
    for half_height, half_width in _decompose_disk(radius):
        top = unmatched_indices - half_height * stride
        bottom = unmatched_indices + (half_height + 1) * stride
        partial_sums = (
            sums[bottom + half_width + 1] - sums[bottom - half_width] - sums[top + half_width + 1]
        )
        unmatched_indices = unmatched_indices[partial_sums + sums[top - half_width] == 0]
    return 1 - len(unmatched_indices) / len(rows)


@cache
def _decompose_disk(radius: int) -> list[tuple[int, int]]:
    """Return the centred rectangles whose union is a disk of `radius`, in descending order of area.

    Each rectangle is a pair (half height, half width).
    """
    max_dy_by_dx = {math.isqrt(radius**2 - dy**2): dy for dy in range(radius + 1)}
    return sorted(((dy, dx) for dx, dy in max_dy_by_dx.items()), key=lambda box: -box[0] * box[1])
