"""Shot boundary detection from the thumbnails of a few neighbouring frames."""

from collections import deque
from collections.abc import Callable, Iterable

from uvos_stream.video.image import DecodedImage
from uvos_stream.video.thumbnail import (
    Thumbnail,
    compute_colour_distance,
    compute_structure_similarity,
)

CUT_CONTEXT_FRAMES = 3
"""The maximum number of frames on each side of a frame that `is_cut` reads."""

_SAME_SHOT_SIMILARITY = 0.52
_STABLE_SIMILARITY = 0.62
_MAX_FLASH_DURATION_S = 0.3
_MAX_SHORT_GAP_S = 0.11
# The colour distance that a cut must exceed, indexed by the number of adjacent frame pairs (0, 1
# or 2) with stable structure. Camera motion accounts for more change when frames are further apart.
_SHORT_GAP_THRESHOLDS = (0.2, 0.1, 0.0)
_LONG_GAP_THRESHOLDS = (0.7, 0.42, 0.27)

ThumbnailGetter = Callable[[int], Thumbnail | None]


def is_cut(get_thumbnail: ThumbnailGetter) -> bool:
    """Return True if the frame at offset 0 starts a shot.

    `get_thumbnail` maps a frame offset to its thumbnail, or to None if there is no such frame. A
    cut requires a persistent drop in structure similarity, and a colour distance greater than that
    of the adjacent frame pairs. Later frames are requested only if the similarity drops.
    """
    current = get_thumbnail(0)
    history = _collect_thumbnails(get_thumbnail, range(-1, -CUT_CONTEXT_FRAMES - 1, -1))
    if current is None or not history or history[0].frame_shape != current.frame_shape:
        return True
    if current.is_flash:
        return False
    previous, *earlier_thumbnails = [
        thumbnail for thumbnail in history if not thumbnail.is_flash
    ] or history
    if compute_structure_similarity(previous, current) >= _SAME_SHOT_SIMILARITY:
        return False
    later_thumbnails = _collect_thumbnails(get_thumbnail, range(1, CUT_CONTEXT_FRAMES + 1))
    if _is_transient_change([previous, *earlier_thumbnails], [current, *later_thumbnails]):
        return False
    adjacent_pairs = [(thumbnail, previous) for thumbnail in earlier_thumbnails[:1]] + [
        (current, thumbnail) for thumbnail in later_thumbnails[:1]
    ]
    stable_pair_count = sum(
        compute_structure_similarity(*pair) >= _STABLE_SIMILARITY for pair in adjacent_pairs
    )
    adjacent_distances = [compute_colour_distance(*pair) for pair in adjacent_pairs] or [0]
    if current.time_s - history[0].time_s <= _MAX_SHORT_GAP_S:
        return compute_colour_distance(previous, current) > max(
            _SHORT_GAP_THRESHOLDS[stable_pair_count], 2 * min(adjacent_distances)
        )
    return compute_colour_distance(previous, current) > max(
        _LONG_GAP_THRESHOLDS[stable_pair_count], 2 * max(adjacent_distances)
    )


def _collect_thumbnails(get_thumbnail: ThumbnailGetter, offsets: Iterable[int]) -> list[Thumbnail]:
    return [thumbnail for offset in offsets if (thumbnail := get_thumbnail(offset))]


def _is_transient_change(
    thumbnails_before: list[Thumbnail], thumbnails_after: list[Thumbnail]
) -> bool:
    """Return True if the structure matches across one outlier frame, or across a short flash.

    Both lists are ordered by distance from the candidate cut.
    """
    return any(
        compute_structure_similarity(first, second) >= _STABLE_SIMILARITY
        for before_index, first in enumerate(thumbnails_before)
        for after_index, second in enumerate(thumbnails_after)
        if before_index + after_index == 1
        or (before_index + after_index and second.time_s - first.time_s <= _MAX_FLASH_DURATION_S)
    )


class LiveCutDetector:
    """A causal cut detector, which applies `is_cut` to the current and past frames only.

    >>> import numpy as np
    >>> image = DecodedImage(np.zeros((36, 64, 3), np.uint8), height=36, width=64)
    >>> detector = LiveCutDetector()
    >>> [detector.detect_cut(image, time_s) for time_s in (0.0, 0.04)]
    [True, False]
    """

    def __init__(self) -> None:
        self._history: deque[Thumbnail] = deque(maxlen=CUT_CONTEXT_FRAMES + 1)

    def detect_cut(self, image: DecodedImage, time_s: float) -> bool:
        """Append `image` to the frame history, and return True if it starts a shot."""
        history = self._history
        history.append(Thumbnail.from_image(image, time_s))
        return is_cut(lambda offset: history[offset - 1] if -len(history) < offset <= 0 else None)
