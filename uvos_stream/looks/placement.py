"""Where a track should be in another wide look."""

from collections.abc import Sequence

import numpy as np

from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.track import Track
from uvos_stream.structures import BoxXYXY, FloatArray, Mask, compute_iou

PREFERENCE = (0.2, 0.1, 0)
"""In IoU with a thing: for where flow takes a track, for its old pace, and for its old place."""


def expected_mask(
    track: Track, time_s: float, gone: FloatArray, things: Sequence[Mask]
) -> FloatArray:
    """Flow loses what is small and fast, so the things that were found have a say."""
    latest, (across, down) = track.latest, track.velocity * (time_s - track.seen_s)
    shifts = [latest.shift_by(gone, latest.box), (across, down), (0, 0)]
    priors = [moved(latest, *shift) for shift in shifts]
    if not priors[0].any():  # It has left the frame.
        return priors[0]
    fits = [max((compute_iou(prior > 0.5, one) for one in things), default=0) for prior in priors]
    return priors[int(np.argmax(np.add(fits, PREFERENCE)))]


def moved(sighting: Prediction, across: float, down: float) -> FloatArray:
    box, (rows, columns) = sighting.box, sighting.logits.shape
    return sighting.over(box.shift_edges(-across, -down), (columns, rows)).astype(np.float32)


def strayed(track: Track, here: BoxXYXY, time_s: float) -> float:
    """How far `here` is from where a hidden thing would be, as a share of how far it could be."""
    frame, seconds = track.latest.box, time_s - track.seen_s
    last, step = track.latest.extent or frame, track.velocity * seconds
    gone, size = np.subtract(here.centre, last.centre), max(last.area, here.area) ** 0.5
    # What is slow may have stopped while it was hidden. What is fast has gone on.
    least = min(max(float(np.linalg.norm(track.velocity)) / size - 1, 0) / 4, 0.6)
    along = np.clip(gone @ step / max(float(step @ step), 1), least, 1.3)
    reach = size * (0.8 + 0.5 * seconds) + 0.03 * frame.width
    return float(np.linalg.norm(gone - along * step) / reach)
