"""Classification of a numbered image series as video frames or independent still images."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from uvos_stream.errors import InputError
from uvos_stream.storage.files import read_range
from uvos_stream.storage.store import FileInfo, OutageError, StorageError
from uvos_stream.video.image import IMAGE_FORMATS, decode_image
from uvos_stream.video.thumbnail import (
    Thumbnail,
    compute_colour_distance,
    compute_structure_similarity,
)

# Images are compared within `_RUN_COUNT` runs of `_RUN_LENGTH` consecutive files.
_RUN_COUNT = 3
_RUN_LENGTH = 4
_MIN_CONTINUOUS_RATIO = 0.7  # Above 2/3, the ratio for a camera that shoots bursts of three.
# A pair is continuous if it meets either strict threshold, or both loose thresholds.
_STRICT_MIN_SIMILARITY = 0.75
_STRICT_MAX_COLOUR_DISTANCE = 0.05
_LOOSE_MIN_SIMILARITY = 0.52
_LOOSE_MAX_COLOUR_DISTANCE = 0.2
_PIXEL_TOLERANCE = 5  # Out of 255.
_MAX_GAP_S = 1  # EXIF timestamps have a resolution of one second.


def has_unrelated_images(series: Sequence[FileInfo]) -> bool:
    """Return True if too few consecutive images of `series` are continuous for it to be a video."""
    get_sample = cache(lambda image_index: _load_sample(series[image_index]))
    starts = np.linspace(0, max(len(series) - _RUN_LENGTH, 0), _RUN_COUNT).astype(int).tolist()
    index_pairs = {
        pair
        for start in starts
        for pair in pairwise(range(start, min(start + _RUN_LENGTH, len(series))))
    }
    continuity_flags = [
        _is_continuous(first_sample, second_sample)
        for first_index, second_index in sorted(index_pairs)
        if (first_sample := get_sample(first_index)) and (second_sample := get_sample(second_index))
    ]
    return sum(continuity_flags) < _MIN_CONTINUOUS_RATIO * len(continuity_flags)


@dataclass(frozen=True)
class _ImageSample:
    thumbnail: Thumbnail
    capture_time: datetime | None


def _load_sample(image: FileInfo) -> _ImageSample | None:
    """Return the sample of `image`, or None if it is unreadable. The decoder reports that later."""
    try:
        data = read_range(image, 0, image.size)
        return _ImageSample(
            Thumbnail.from_image(decode_image(data, image.uri, max_short_side=144), 0),
            _parse_capture_time(data),
        )
    except OutageError:
        raise
    except InputError, StorageError:
        return None


def _parse_capture_time(data: bytes) -> datetime | None:
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        exif = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS).getexif()
        timestamp = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        return datetime.strptime(str(timestamp)[:19], "%Y:%m:%d %H:%M:%S")
    return None


def _is_continuous(first_sample: _ImageSample, second_sample: _ImageSample) -> bool:
    first = first_sample.thumbnail
    second = second_sample.thumbnail
    gap_s = (
        (second_sample.capture_time - first_sample.capture_time).total_seconds()
        if first_sample.capture_time and second_sample.capture_time
        else 0
    )
    # Images from a fixed trail camera are all similar, so only `gap_s` separates them.
    if first.frame_shape != second.frame_shape or abs(gap_s) > _MAX_GAP_S:
        return False
    if (similarity := compute_structure_similarity(first, second)) >= _STRICT_MIN_SIMILARITY:
        return True
    first_foreground = _extract_foreground(first)
    second_foreground = _extract_foreground(second)
    # Product catalogue images share only their background, so compare the foregrounds.
    if first_foreground is not None and second_foreground is not None:
        min_area, max_area = sorted((len(first_foreground), len(second_foreground)))
        return (
            min_area > 0.8 * max_area
            and np.abs(first_foreground.mean(0) - second_foreground.mean(0)).max()
            < _PIXEL_TOLERANCE
        )
    return compute_colour_distance(first, second) < (
        _LOOSE_MAX_COLOUR_DISTANCE
        if similarity >= _LOOSE_MIN_SIMILARITY
        else _STRICT_MAX_COLOUR_DISTANCE
    )


def _extract_foreground(thumbnail: Thumbnail) -> NDArray | None:
    """Return the (N, 3) pixels of `thumbnail` that differ from its border colour.

    Return None if the border is not a uniform colour.
    """
    pixels = thumbnail.pixels.astype(int)
    foreground = np.abs(pixels - np.median(pixels[[0, -1]], (0, 1))).max(2) > _PIXEL_TOLERANCE
    border = np.concatenate([foreground[0], foreground[-1], foreground[:, 0], foreground[:, -1]])
    return pixels[foreground] if border.mean() < 0.15 else None
