"""A frame cropped to the region of interest, with what flow and the change test need of it."""

import math
from functools import cached_property

import cv2
import numpy as np

from uvos_stream.looks.motion import Cue, Grey, small_grey
from uvos_stream.structures import BoxXYXY, EncodedView, Frame, Pixels

CELLS, MIN_CELL = 160 * 90, 3
"""Frames are compared as about so many cells, each at least so many pixels wide."""
NOISE_FACTOR, MIN_CHANGE, MAX_NOISE = 5, 11, 20
"""A change is so many times the median difference, which is noise, within these levels of 255.
A keyframe alone changes the cells of a still picture by up to 10."""


class RoiFrame:
    """`roi` is its place in the `decoded` frame, and `bounds` the box of its own pixels."""

    def __init__(self, frame: Frame, roi: tuple[float, float, float, float] | None) -> None:
        self.info, self.decoded = frame.info, BoxXYXY.from_image(frame.pixels)
        self.roi = self.decoded
        if roi:
            x, y, w, h = np.multiply(roi, np.tile(self.decoded[2:], 2)).round(6)
            inside = BoxXYXY(math.ceil(x), math.ceil(y), math.floor(x + w), math.floor(y + h))
            self.roi = inside.clamp_edges(self.decoded)
        self.pixels = self.roi.crop_image(frame.pixels)
        self.bounds = BoxXYXY.from_image(self.pixels)
        self.encoded: dict[tuple[int, ...], tuple[EncodedView, Cue]] = {}
        """Its wide looks, by the frames that the cue is from. Neighbouring blocks share them."""
        self._parts: dict[BoxXYXY, RoiFrame] = {}

    def within(self, box: BoxXYXY) -> RoiFrame:
        """The frame cropped further, as to the picture inside its bars."""
        box = box.clamp_edges(self.bounds)
        if box != self.bounds and box not in self._parts:
            part = self._parts[box] = RoiFrame(Frame(self.info, box.crop_image(self.pixels)), None)
            part.decoded, part.roi = self.decoded, box.shift_edges(*self.roi[:2])
        return self._parts.get(box, self)

    @cached_property
    def grey(self) -> Grey:
        return small_grey(self.pixels)

    def is_unchanged_from(self, other: RoiFrame) -> bool:
        """But for noise, and for the exposure."""
        if self.pixels.shape != other.pixels.shape:
            return False
        signed = cv2.subtract(self._cells, other._cells, dtype=cv2.CV_32F)
        first, second, third = cv2.split(cv2.absdiff(signed, np.array(cv2.mean(signed))))
        change = np.maximum(np.maximum(first, second), third)
        most = np.clip(NOISE_FACTOR * np.median(change[::2, ::2]), MIN_CHANGE, MAX_NOISE)
        return bool(cv2.blur(change, (2, 2)).max() <= most)

    @cached_property
    def _cells(self) -> Pixels:
        height, width = self.pixels.shape[:2]
        cell = min(max(round(math.sqrt(height * width / CELLS)), MIN_CELL), height, width)
        whole = self.pixels[: height - height % cell, : width - width % cell]  # which is quicker
        size = width // cell, height // cell
        return np.asarray(cv2.resize(whole, size, interpolation=cv2.INTER_AREA), np.uint8)
