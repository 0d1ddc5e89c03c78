"""A subject's mask in one frame, small enough to keep and to send."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from uvos_stream.hints import Rle
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.view import crop_around
from uvos_stream.structures import BoxXYXY, Mask, Size, compute_iou, resize_image

CERTAIN = 7.0


@dataclass(frozen=True, slots=True)
class Outline:
    box: BoxXYXY
    """In the decoded frame, with a margin around the subject."""
    rle: Rle
    """At the size of `box`."""
    quality: float

    @classmethod
    def of(cls, frame: RoiFrame, look: Prediction) -> Self:
        mask = resize_image(look.logits, (look.box.width, look.box.height)) > 0
        return cls(look.box.shift_edges(*frame.roi[:2]), Rle.from_mask(mask), look.quality)

    @classmethod
    def of_mask(cls, frame: RoiFrame, mask: Mask) -> Self | None:
        """From a mask of the frame's pixels."""
        if not (extent := BoxXYXY.from_mask(mask)):
            return None
        box = crop_around(extent, frame.bounds, 0.15)
        return cls(box.shift_edges(*frame.roi[:2]), Rle.from_mask(box.crop_image(mask)), 1)

    def whole(self, frame: RoiFrame) -> Mask:
        """Over all of the decoded frame."""
        whole = np.zeros((frame.decoded.height, frame.decoded.width), bool)
        self.box.crop_image(whole)[:] = self.rle.to_mask()
        return whole

    def mask(self, frame: RoiFrame) -> Mask:
        """Over the frame's pixels."""
        return np.ascontiguousarray(frame.roi.crop_image(self.whole(frame)))

    def iou(self, other: Outline) -> float:
        box = self.box.compute_union(other.box)
        masks = np.zeros((2, box.height, box.width), bool)
        for mask, one in zip(masks, (self, other), strict=True):
            one.box.shift_edges(-box.left, -box.top).crop_image(mask)[:] = one.rle.to_mask()
        return compute_iou(*masks)

    def prediction(self, frame: RoiFrame, size: Size | None = None) -> Prediction:
        """As a look of this size would give it, with an edge that the CRF can move a little."""
        box = self.box.shift_edges(-frame.roi.left, -frame.roi.top).clamp_edges(frame.bounds)
        size = size or (box.width, box.height)
        shares = resize_image(box.crop_image(self.mask(frame)).astype(np.float32), size)
        if self.quality < 1 or size != (box.width, box.height):  # A hint's own mask stays as it is.
            shares = (shares + 2 * cv2.GaussianBlur(shares, (0, 0), 1.2)) / 3
        logits = np.asarray(CERTAIN * (2 * shares - 1), np.float32)
        return Prediction(
            box, resize_image(box.crop_image(frame.pixels), size), logits, self.quality
        )
