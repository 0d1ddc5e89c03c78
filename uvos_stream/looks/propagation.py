"""Warps the masks of looks onto a frame that had none, by optical flow."""

from collections.abc import Sequence

import cv2
import numpy as np

from uvos_stream.looks.motion import Grey, halve, optical_flow, pixel_grid, warp
from uvos_stream.structures import FloatArray, Pixels, WarpedMasks, resize_image


def warp_masks(
    onto: Pixels, looks: Sequence[tuple[Pixels, FloatArray]], fraction: float
) -> WarpedMasks:
    """Warp one or two looks, each its pixels and logits, onto `onto`.

    Each crop follows the subject, so the flow between crops is small even where it is fast.
    """
    size, grey, warped = (onto.shape[1], onto.shape[0]), _grey(onto), []
    for pixels, logits in looks:
        if pixels.shape != onto.shape or logits.shape != onto.shape[:2]:
            pixels, logits = resize_image(pixels, size), resize_image(logits, size)
        flow = cv2.resize(2 * optical_flow(grey, _grey(pixels)), size)
        source = pixel_grid(*onto.shape[:2]) + flow
        warped.append((warp(pixels, source), warp(logits, source)))
    pixels, logits = map(np.stack, zip(warped[0], warped[-1], strict=True))
    return WarpedMasks(onto, pixels, logits, np.array(fraction, np.float32))


def _grey(pixels: Pixels) -> Grey:
    return halve(np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8))
