"""Short names of a table's videos, used to name exports and to match ground-truth masks."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import PurePosixPath

from uvos_stream.masks.layout import compute_video_key
from uvos_stream.masks.reader import MaskTable
from uvos_stream.video.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix

_UNSAFE_CHARACTER_PATTERN = re.compile(
    r'[\\/\x00-\x1f:*?"<>|]' if os.name == "nt" else r"[\\/\x00-\x1f]"
)
_MAX_STEM_BYTES = 180  # A hash and an extension must still fit in the file name length limit.


def get_video_stems(table: MaskTable) -> dict[str, str]:
    """Return a mapping from each `video` value in `table` to its stem.

    The stem is the file name without its extension, or the name of a frame directory.
    """
    stems = {}
    for video in table.videos():
        if record := table.records.get(compute_video_key(video)):
            path = PurePosixPath(record.uri)
            is_single_file = record.plan and record.plan.fingerprint.files == 1
            is_file = is_single_file or get_suffix(record.uri) in VIDEO_SUFFIXES | IMAGE_SUFFIXES
            stems[video] = path.stem if is_file else path.name
        else:
            stems[video] = video.removeprefix("live://").replace("/", "-")
    return stems


def build_file_names(table: MaskTable) -> dict[str, str]:
    """Return a mapping from each `video` value in `table` to a safe, unique file name.

    The name is the sanitised stem, followed by the video's hash if two names would collide.
    """
    names = {video: _sanitise_stem(stem) for video, stem in get_video_stems(table).items()}
    name_counts = Counter(map(_normalise_name, names.values()))
    return {
        video: name
        if name_counts[_normalise_name(name)] == 1
        else f"{name}-{compute_video_key(video)[-16:]}"
        for video, name in names.items()
    }


def _sanitise_stem(stem: str) -> str:
    name = (
        _UNSAFE_CHARACTER_PATTERN.sub("_", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    )
    return re.sub(r"^\.|[. ]$|^$", "_", name)


def _normalise_name(name: str) -> str:
    """Return `name` in NFC and case-folded, as macOS and Windows file systems compare names."""
    return unicodedata.normalize("NFC", name).casefold()
