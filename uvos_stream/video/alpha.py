"""Alpha channel handling. Frames are composited over black, as a video player displays them."""

from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.structures import Frame, Pixels
from uvos_stream.structures.rle import decode_rle, encode_rle

if TYPE_CHECKING:  # Training must run without PyAV installed.
    import av

_MIN_VISIBLE_ALPHA = 8  # Out of 255. Lossy codecs leave small non-zero values where alpha was 0.


def has_alpha(frame: av.VideoFrame) -> bool:
    """Return True if the pixel format of `frame` supports transparency."""
    return frame.format.has_palette or any(
        component.is_alpha for component in frame.format.components
    )


def normalise_alpha(alpha: NDArray) -> Pixels | None:
    """Return the (H, W) plane `alpha` as uint8, with values under `_MIN_VISIBLE_ALPHA` set to 0.

    Return None if the plane is fully opaque.
    """
    if alpha.min() == 255:
        return None
    return np.where(alpha < _MIN_VISIBLE_ALPHA, 0, alpha).astype(np.uint8)


def composite_over_black(pixels: Pixels, alpha: Pixels) -> Pixels:
    """Return the (H, W, 3) RGB `pixels` multiplied by the (H, W) straight `alpha`."""
    return np.asarray(cv2.multiply(pixels, cv2.merge([alpha] * 3), scale=1 / 255), np.uint8)


def restore_alpha_channel(frame: Frame) -> Pixels:
    """Return the pixels of `frame`: (H, W, 4) RGBA if any are transparent, else (H, W, 3) RGB."""
    info = frame.info
    height, width = frame.pixels.shape[:2]
    if not info.transparent_rle:
        return frame.pixels
    full_size_alpha = ~decode_rle(info.transparent_rle, info.height, info.width) * np.uint8(255)
    alpha = cv2.resize(full_size_alpha, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.dstack([frame.pixels, alpha])


def encode_png_if_transparent(pixels: Pixels, max_bytes: int) -> bytes | None:
    """Encode the (H, W, 4) RGBA `pixels` as PNG. Return None if they are opaque or have no alpha.

    If the PNG exceeds `max_bytes`, it is encoded again without the 4 low bits of each colour.
    """
    if pixels.shape[2:] != (4,) or pixels[..., 3].min() == 255:
        return None
    for bit_mask in (0xFF, 0xF0):
        bgra = pixels[..., [2, 1, 0, 3]] & np.array([bit_mask, bit_mask, bit_mask, 0xFF], np.uint8)
        if len(png := cv2.imencode(".png", bgra)[1].tobytes()) <= max_bytes:
            break
    return png


def encode_transparent_rle(alpha: Pixels | None) -> str | None:
    """Return the RLE of the pixels where the (H, W) `alpha` is 0, or None if there are none."""
    if alpha is None or alpha.all():
        return None
    return encode_rle(alpha == 0)
