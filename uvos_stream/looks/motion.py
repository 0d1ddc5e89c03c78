"""Optical flow, and the motion cue: how far each pixel moves against the camera."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.structures import FloatArray, Pixels, resize_image

CUE_PIXELS = 224 * 392
MIN_SIDE = 32
"""DIS needs room for a pyramid of patches."""
STILL_SHARE = 0.18
MIN_CONTRAST, MIN_PASSER = 20, 0.001
Grey = NDArray[np.uint8]
Cue = NDArray[np.uint8]


def small_grey(pixels: Pixels) -> Grey:
    """The frame as the motion cue sees it. Its area is fixed, so that speeds compare."""
    height, width = pixels.shape[:2]
    scale = math.sqrt(CUE_PIXELS / (height * width))
    size = [2 * max(MIN_SIDE, round(side * scale / 2)) for side in (width, height)]
    return resize_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (size[0], size[1]))


def optical_flow(start: Grey, end: Grey, *, exact: bool = False) -> FloatArray:
    """Where each pixel of `start` lies in `end`, as (dx, dy). Both are already at half size.

    It takes twice as long to be `exact` to a fraction of a pixel, which masks do not need.
    """
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    dis.setFinestScale(0)
    dis.setPatchStride(5)
    dis.setVariationalRefinementIterations(2 * exact)
    return np.asarray(dis.calc(start, end, None))  # type: ignore[call-overload]


def warp(
    image: NDArray[Any], source: NDArray[Any], border: int = cv2.BORDER_REPLICATE
) -> NDArray[Any]:
    """`image`, with each pixel taken from the (x, y) that `source` holds for it."""
    return cv2.remap(image, source, None, cv2.INTER_LINEAR, borderMode=border)


def halve(grey: Grey) -> Grey:
    return resize_image(grey, (grey.shape[1] // 2, grey.shape[0] // 2))


def motion_cue(grey: Grey, neighbours: Sequence[Grey]) -> Cue:
    """The least and the greatest speed towards the neighbouring frames, on a log scale.

    Flow is wrong where something is about to be hidden, which happens on one side only, so the
    least speed is the reliable one. With no neighbour, nothing moves.
    """
    grey = halve(grey)
    speeds = [_speed(grey, halve(other)) for other in neighbours] or [np.zeros_like(grey)]
    return np.dstack([np.minimum(speeds[0], speeds[-1]), np.maximum(speeds[0], speeds[-1])])


@lru_cache(maxsize=32)
def pixel_grid(height: int, width: int) -> FloatArray:
    """The (x, y) of every pixel."""
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)


def displacement(greys: Sequence[Grey]) -> FloatArray:
    """How far each pixel of the first frame has gone by the last, at half size, step by step."""
    halves = [halve(grey) for grey in greys]
    here = pixel_grid(*halves[0].shape)
    there = here
    for start, end in pairwise(halves):
        there = there + warp(optical_flow(start, end), there)
    return there - here


def camera_shift(start: Grey, end: Grey) -> float:
    """How far the camera has moved: as far as the stiller part of the picture's detail has."""
    start, end = halve(start), halve(end)
    detail = np.abs(cv2.Laplacian(start, cv2.CV_32F)).clip(1e-6, 12)
    gone = cv2.magnitude(*cv2.split(optical_flow(start, end, exact=True)))
    return float(np.quantile(gone, STILL_SHARE, weights=detail, method="inverted_cdf"))


def has_passer(before: Grey, grey: Grey, after: Grey) -> bool:
    """Whether a fixed camera shows something where the frames on either side show the same.

    That thing has come and gone, or has moved by more than its own size.
    """
    first, here, last = (one - np.float32(cv2.mean(one)[0]) for one in (before, grey, after))
    passing = np.abs(here - (first + last) / 2) > MIN_CONTRAST + 2 * np.abs(first - last)
    solid = cv2.erode(passing.view(np.uint8), np.ones((5, 5), np.uint8))
    return bool(np.count_nonzero(solid) > MIN_PASSER * solid.size)


def _speed(start: Grey, end: Grey) -> NDArray[Any]:
    here = pixel_grid(*start.shape)
    there = here + optical_flow(start, end, exact=True)
    sample = np.s_[4::8, 4::8]
    camera, _ = cv2.findHomography(
        here[sample].reshape(-1, 2), there[sample].reshape(-1, 2), cv2.RANSAC, 0.5, maxIters=100
    )
    own = there - (here if camera is None else cv2.perspectiveTransform(here, camera))
    speed = cv2.magnitude(*cv2.split(own))
    return cv2.convertScaleAbs(cv2.log(1 + 4 * speed), alpha=70)
