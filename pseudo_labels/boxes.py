"""Boxes in the detector's format: left, top, right and bottom, in sub-pixel coordinates."""

from collections.abc import Sequence

import cv2
import numpy as np

from uvos_stream.structures import Mask

XYXY = Sequence[float]


def compute_mask_box(mask: Mask) -> XYXY:
    """Return the bounding box of `mask` (H, W), which is all zeros if `mask` is empty."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return [x, y, x + width, y + height]


def compute_box_area(box: XYXY) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def compute_box_iou(box_a: XYXY, box_b: XYXY) -> float:
    intersection = compute_box_area(
        [
            max(box_a[0], box_b[0]),
            max(box_a[1], box_b[1]),
            min(box_a[2], box_b[2]),
            min(box_a[3], box_b[3]),
        ]
    )
    return intersection / max(1, compute_box_area(box_a) + compute_box_area(box_b) - intersection)
