"""Array types and basic operations for images and masks."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
IdMap = NDArray[np.uint8]
"""The object id of each pixel. Ids start at 1, and 0 is the background."""
FloatArray = NDArray[np.float32]
Size = tuple[int, int]
"""A (width, height) pair, in OpenCV's order."""
MAX_PIXELS = 8192 * 8192
"""The maximum area of a frame or mask that is decoded."""


def resize_image(image: NDArray[Any], size: Size) -> NDArray[Any]:
    """Return `image`, of shape (H, W) or (H, W, C), resized to `size` without aliasing.

    Repeated halving is several times faster than OpenCV's area interpolation.
    """
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)


def dilate_mask(mask: Mask) -> Mask:
    """Return `mask`, of shape (H, W), dilated with a 3x3 square kernel."""
    return cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8)) > 0


def compute_iou(mask: Mask, other_mask: Mask, valid_mask: Mask | None = None) -> float:
    """Return the IoU (Jaccard index, J) of `mask` and `other_mask`, or 1 if both are empty.

    All masks have shape (H, W). Pixels outside `valid_mask` are ignored.

    >>> import numpy as np
    >>> compute_iou(np.array([[True, True]]), np.array([[True, False]]))
    0.5
    """
    if valid_mask is not None:
        mask = mask & valid_mask
        other_mask = other_mask & valid_mask
    union_area = np.count_nonzero(mask | other_mask)
    return float(np.count_nonzero(mask & other_mask) / union_area) if union_area else 1.0


def compute_overlap_ratio(mask: Mask, other_mask: Mask) -> float:
    """Return the fraction of the pixels of `mask` that are in `other_mask`, or 0 if it has none.

    Both masks have shape (H, W).
    """
    return int(np.count_nonzero(mask & other_mask)) / max(int(np.count_nonzero(mask)), 1)
