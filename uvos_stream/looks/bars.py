"""Finds the picture inside letterbox and pillarbox bars."""

from collections.abc import Sequence

import cv2
import numpy as np

from uvos_stream.structures import BoxXYXY, Pixels

FLAT = 12
"""In levels of 255: how far a bar's pixels are from its colour, compression included."""
BLACK = 32
MIN_BAR, MIN_PICTURE = 0.01, 0.2
"""As shares of the frame's side."""
MAX_CAPTION = 0.15
"""The share of a bar that may be written on."""
RINGING = 4
"""So many lines at a bar's inner edge may have some of the picture in them."""


def picture_box(frames: Sequence[Pixels]) -> BoxXYXY:
    """What is left of these frames, which have one size, without the bars that they all have."""
    top, bottom = _between_bars(frames)
    left, right = _between_bars([frame[top:bottom].swapaxes(0, 1) for frame in frames])
    if (top, bottom) == (0, len(frames[0])):  # Bars at the sides can hide the edge of these.
        top, bottom = _between_bars([frame[:, left:right] for frame in frames])
    return BoxXYXY(left, top, right, bottom)


def has_bars_around(frame: Pixels, picture: BoxXYXY) -> bool:
    """Whether bars that were found before are still there. A dark scene hides their edge."""
    sides = (
        frame[: picture.top],
        frame[picture.bottom :],
        frame[picture.top : picture.bottom, : picture.left],
        frame[picture.top : picture.bottom, picture.right :],
    )
    bars = [side[::2, ::2].reshape(-1, 3) for side in sides if side.size]
    return all(np.mean(np.abs(bar - np.median(bar, 0)) > FLAT) < MAX_CAPTION for bar in bars)


def _between_bars(frames: Sequence[Pixels]) -> tuple[int, int]:
    length, step = frames[0].shape[0], max(1, frames[0].shape[1] // 96)
    lines = [frame[:, ::step] for frame in frames]
    (first, marked), (last, other_marked) = _bar(lines), _bar([one[::-1] for one in lines])
    if abs(first - last) > 0.02 * length:  # Only a pair of bars may have captions on them.
        first, last = first * (not marked), last * (not other_marked)
    return (first, length - last) if length - first - last >= MIN_PICTURE * length else (0, length)


def _bar(lines: Sequence[Pixels]) -> tuple[int, bool]:
    """The thickness of a flat bar that ends in a straight edge, and whether it is written on."""
    colour = np.median(lines[0][0], 0)
    if np.mean(np.abs(lines[0][0] - colour) > FLAT) > 0.1:
        return 0, False
    flat = [cv2.inRange(np.ascontiguousarray(one), colour - FLAT, colour + FLAT) for one in lines]
    picture = (np.min(flat, 0) == 0).mean(1)
    filled = np.convolve(picture > 0.5, np.ones(2 * RINGING), "valid") == 2 * RINGING
    edge = int(filled.argmax())
    inside = picture[: max(edge - RINGING, 1)]
    marked = bool(inside.max() > 0.02)
    captioned = colour.max() < BLACK and inside.mean() < MAX_CAPTION and inside[-1] < 0.02
    is_bar = edge >= MIN_BAR * len(picture) and (captioned or not marked)
    return (edge, marked) if is_bar else (0, False)
