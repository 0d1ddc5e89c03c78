"""Grouping of a directory's images into numbered series by file name."""

import re
from collections import defaultdict
from collections.abc import Sequence

from uvos_stream.storage.store import FileInfo
from uvos_stream.video.source import get_suffix

_NUMBER_PATTERN = re.compile(r"([0-9]+)")


def parse_name_numbers(image: FileInfo) -> tuple[int, ...]:
    """Return the integers in the file stem of `image`."""
    return tuple(map(int, _split_stem(image)[1::2]))


def find_longest_series(images: Sequence[FileInfo]) -> tuple[FileInfo, ...]:
    """Return the largest set of `images` whose names differ only in numbers, in natural order."""
    series: dict[tuple[bool, tuple[str, ...]], dict[tuple[int, ...], FileInfo]] = defaultdict(dict)
    for image in images:
        if numbers := parse_name_numbers(image):
            # If both `7.jpg` and `7.png` exist, the first is the frame and the second is its mask.
            series[get_suffix(image.uri) == ".webp", tuple(_split_stem(image)[::2])].setdefault(
                numbers, image
            )
    # Prefer a JPEG or PNG series, because WebP files next to one are copies for the web.
    best_key = max(
        series, key=lambda key: (not key[0] and len(series[key]) > 1, len(series[key])), default=()
    )
    return tuple(image for _, image in sorted(series[best_key].items())) if best_key else ()


def _split_stem(image: FileInfo) -> list[str]:
    """Split the file stem of `image` into alternating text and digit strings."""
    return _NUMBER_PATTERN.split(image.uri.rpartition("/")[2].rpartition(".")[0])
