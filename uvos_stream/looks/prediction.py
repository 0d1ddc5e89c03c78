"""One thing's mask in one frame, as the trackers pass it around."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from uvos_stream.structures import (
    BoxXYXY,
    EncodedView,
    FloatArray,
    Mask,
    Pixels,
    ReferenceView,
    Size,
    resize_image,
)

MIN_COMPONENT_SHARE = 0.02
"""A connected component under this share of the largest does not widen the crop."""
BACKGROUND, FAINT = -8.0, -2.5


@dataclass(frozen=True, eq=False)
class Prediction:
    """A thing's logits over one box of a frame, and the pixels of that box, each at any size."""

    box: BoxXYXY
    pixels: Pixels
    logits: FloatArray
    quality: float
    """An estimate of the mask's IoU."""
    reference: ReferenceView | None = None
    """Its look, from which a model of things can follow it."""

    @cached_property
    def extent(self) -> BoxXYXY | None:
        """The box around all that was found, in the frame's pixels."""
        _, _, parts, _ = cv2.connectedComponentsWithStats((self.logits > 0).view(np.uint8))
        if len(parts) == 1:
            return None
        x, y, w, h, _ = parts[1:][parts[1:, 4] >= MIN_COMPONENT_SHARE * parts[1:, 4].max()].T
        found = BoxXYXY(int(x.min()), int(y.min()), int((x + w).max()), int((y + h).max()))
        return found.rescale_edges(BoxXYXY.from_image(self.logits), self.box)

    @cached_property
    def reach(self) -> BoxXYXY | None:
        """The `extent` with the thin parts, of which a wide look is unsure."""
        _, parts, boxes, _ = cv2.connectedComponentsWithStats((self.logits > FAINT).view(np.uint8))
        if not self.extent:
            return None
        x, y, w, h, _ = boxes[int(parts.flat[self.logits.argmax()])].tolist()
        return (
            BoxXYXY(x, y, x + w, y + h)
            .rescale_edges(BoxXYXY.from_image(self.logits), self.box)
            .compute_union(self.extent)
        )

    def shift_by(self, gone: FloatArray, frame: BoxXYXY) -> tuple[float, float]:
        """How far most of it has gone, in the frame's pixels, given a `displacement`."""
        covered = self.over(frame, (gone.shape[1], gone.shape[0]))
        across, down = np.median(gone[covered >= 0.8 * covered.max()], 0).tolist()
        return across * frame.width / gone.shape[1], down * frame.height / gone.shape[0]

    def box_after(self, gone: FloatArray, frame: BoxXYXY) -> BoxXYXY:
        """Its box, moved with it as far as the frame allows."""
        across, down = self.shift_by(gone, frame)
        box = self.box
        across = min(max(across, -box.left), frame.right - box.right)
        down = min(max(down, -box.top), frame.bottom - box.bottom)
        return box.shift_edges(round(across), round(down))

    def without(self, other: Prediction) -> Prediction:
        """Less the pixels of another, which has the better claim."""
        if not self.box.has_overlap(other.box):
            return self
        taken = other.over(self.box, (self.logits.shape[1], self.logits.shape[0]))
        limit = np.where(taken > 0.02, BACKGROUND * (2 * taken - 1), np.inf)
        return replace(self, logits=np.minimum(self.logits, limit).astype(np.float32))

    def merge(self, other: Prediction, frame_pixels: Pixels) -> Prediction:
        """Return the union of both masks, with one logit for each pixel of its box."""
        box = self.box.compute_union(other.box)
        logits = np.full((2, box.height, box.width), BACKGROUND, np.float32)
        for layer, part in zip(logits, (self, other), strict=True):
            part_logits = resize_image(part.logits, (part.box.width, part.box.height))
            part.box.shift_edges(-box.left, -box.top).crop_image(layer)[:] = part_logits
        return Prediction(box, box.crop_image(frame_pixels), logits.max(0), self.quality)

    def over(self, box: BoxXYXY, size: Size) -> FloatArray:
        """The share that it covers of each cell of a grid over another box."""
        scale = np.divide(size, (box.width, box.height))
        own = np.multiply((self.box.width, self.box.height), scale)
        logits = self.logits
        if own[0] < logits.shape[1]:
            likely = resize_image(sigmoid(logits), (max(round(own[0]), 1), max(round(own[1]), 1)))
        else:
            likely = logits
        zoom = own / likely.shape[::-1]
        shift = np.subtract(self.box[:2], box[:2]) * scale + (zoom - 1) / 2
        matrix = np.column_stack([np.diag(zoom), shift])
        placed = np.asarray(
            cv2.warpAffine(likely, matrix, size, borderMode=cv2.BORDER_REPLICATE), np.float32
        )
        inside = cv2.warpAffine(np.ones_like(likely), matrix, size) >= 0.4
        return (sigmoid(placed) if likely is logits else placed) * inside


def sigmoid(logits: FloatArray) -> FloatArray:
    return (np.tanh(logits / 2) + 1) / 2


def around(prior: FloatArray | Mask) -> Mask:
    """Where a thing may be, given how far off its prior may be."""
    inside = (prior >= prior.max() / 2).view(np.uint8)
    reach = 1 + round(0.12 * np.count_nonzero(inside) ** 0.5)
    return cv2.dilate(inside, np.ones((2 * reach + 1,) * 2, np.uint8)) > 0


def reference_to(look: EncodedView, logits: FloatArray) -> ReferenceView:
    """From a thing's logits at two cells to a patch."""
    on = resize_image(sigmoid(2 * logits), (logits.shape[1] // 2, logits.shape[0] // 2)).ravel()
    return ReferenceView(look, np.stack([on, 1 - on], 1))
