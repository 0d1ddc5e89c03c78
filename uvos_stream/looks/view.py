"""Choosing the box and the size of a view, and cropping it from a frame."""

import math

import numpy as np

from uvos_stream.looks.motion import Cue
from uvos_stream.structures import BoxXYXY, Mask, Pixels, Size, View, resize_image

PATCH = 14
ASPECTS = (0.6, 1.0, 1 / 0.6)
"""Views come in three shapes, so that they batch. A box is stretched to the nearest."""
MAX_STRETCH = 1.25
MIN_CROP = 0.14
"""As a share of the frame's short side: a smaller crop would show the network only blur."""
NEARLY_WHOLE = 0.8
WIDENING = 0.35


def view_size(box: BoxXYXY, patches: int) -> Size:
    """The size at which `box` is seen, so that the encoder gets about so many patches."""
    aspect = _nearest_aspect(box)
    columns, rows = math.sqrt(patches * aspect), math.sqrt(patches / aspect)
    return PATCH * round(columns), PATCH * round(rows)


def take_view(pixels: Pixels, cue: Cue, box: BoxXYXY, size: Size) -> View:
    """Crop `box` from a frame and from its motion cue, which may be smaller than the frame."""
    whole = BoxXYXY.from_image(pixels)
    motion = box.rescale_edges(whole, BoxXYXY.from_image(cue)).crop_image(cue)
    half = (size[0] // 2, size[1] // 2)
    return View(
        box,
        resize_image(box.crop_image(pixels), size),
        resize_image(motion, half),
        box.to_normalised_xyxy(whole),
    )


def crop_around(subject: BoxXYXY, frame: BoxXYXY, margin: float) -> BoxXYXY:
    """The close look's box: the subject with `margin` of its size added on each side."""
    least = MIN_CROP * min(frame.width, frame.height)
    width = max(subject.width * (1 + 2 * margin), least)
    height = max(subject.height * (1 + 2 * margin), least)
    aspect = _nearest_aspect(BoxXYXY(0, 0, math.ceil(width), math.ceil(height)))
    width = max(width, height * aspect / MAX_STRETCH)
    height = max(height, width / aspect / MAX_STRETCH)
    across, down = (width - subject.width) / 2, (height - subject.height) / 2
    crop = subject.expand_edges(across, down, across, down).clamp_edges(frame)
    return frame if crop.area > NEARLY_WHOLE * frame.area else crop


def widened(box: BoxXYXY, mask: Mask, frame: BoxXYXY) -> BoxXYXY:
    """A crop's box, grown on each side that the mask over it reaches."""
    edges = (mask[:, 0], mask[0], mask[:, -1], mask[-1])
    reached = np.array([edge.mean() > 0.09 for edge in edges])
    wider = box.expand_edges(
        *(reached * WIDENING * np.tile((box.width, box.height), 2))
    ).clamp_edges(frame)
    return wider if wider.area > 1.04 * box.area else box


def _nearest_aspect(box: BoxXYXY) -> float:
    return min(ASPECTS, key=lambda aspect: abs(math.log(box.width / box.height / aspect)))
