"""Conversion of decoded masks to the memory layout that OpenCV expects."""

from typing import cast

import cv2
import numpy as np

from uvos_stream.structures import Mask, Pixels


def to_binary_image(mask: Mask) -> Pixels:
    """Return `mask` as a row-major uint8 array of 0 and 1, with the same (height, width).

    A decoded RLE mask is column-major, and OpenCV transposes it faster than NumPy does.
    """
    return cast(Pixels, cv2.transpose(mask.T.view(np.uint8)))
