"""The decoded frame, which is the input of every stage after the decoder."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class FrameInfo:
    """The index, timestamps and size of a frame."""

    frame: int
    """The zero-based frame index, in display order."""
    position: int
    """The index among the sampled frames. Shards, windows and strides are measured in positions."""
    pts: int
    time_s: float
    height: int
    """With `width`, the mask size: the full size of the upright frame on the stored pixel grid."""
    width: int
    cut: bool
    """Whether the frame is the first of a shot."""
    transparent_rle: str | None = None
    """The full-size COCO RLE of the transparent pixels, or None if there are none."""


@dataclass(frozen=True, slots=True)
class Frame:
    """A decoded image and its metadata."""

    info: FrameInfo
    pixels: NDArray[np.uint8]
    """Upright RGB of shape (H, W, 3), at the display aspect ratio and possibly downscaled."""
