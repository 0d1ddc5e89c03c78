"""Readers of image files. EXIF orientation is ignored, as the datasets label the stored pixels."""

from pathlib import Path

import cv2
import numpy as np

from uvos_stream.errors import InputError
from uvos_stream.structures import Mask, Pixels


def read_rgb(path: Path) -> Pixels:
    """Return the image at `path` as uint8 RGB of shape (H, W, 3)."""
    return _read_image(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def read_ground_truth(path: Path) -> Mask:
    """Return the greyscale image at `path` as an (H, W) mask, thresholded at 128."""
    return _read_image(path, cv2.IMREAD_GRAYSCALE) >= 128


def _read_image(path: Path, flags: int) -> Pixels:
    if not path.is_file() or (pixels := cv2.imread(str(path), flags)) is None:
        raise InputError(f"Cannot read the image {path}.")
    return np.asarray(pixels, np.uint8)
