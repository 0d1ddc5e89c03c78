"""The file layout of a mask table. `table_uri` (OUT below) is a result of `normalise_uri`.

OUT/<video key>/<first frame>.parquet    the rows of one shard
OUT/<video key>/<first>-<last>.parquet   a recording's shards from <first> to <last>, merged
OUT/_uvos/job.json                       the model and settings that produced the rows
OUT/_uvos/videos/<video key>.json        each input's shard plan and status
OUT/_uvos/statistics/<video key>.json    each finished video's statistics
OUT/_uvos/videos.json, statistics.json   bundles of those two directories, read in one request
OUT/_uvos/summary.json                   the summary of the last run
OUT/_uvos/pending/                       shards that are about to be moved into the table
OUT/_uvos/staged/<video key>/            replacement shards for a video, and their record
OUT/_uvos/undo/<video key>/              shards and record from before the last `uvos view` edit
OUT/_uvos/leases/                        the videos that each running job is processing
OUT/_uvos/compaction                     a token that changes before merged parts are deleted

`uvos compact` writes a merged file, changes the token, and only then deletes the merged parts.
So a listing covers every row if the token did not change during the listing.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from uvos_stream.errors import UvosError
from uvos_stream.storage import files
from uvos_stream.storage.store import FileInfo, NotFoundError
from uvos_stream.storage.uri import join_uri

FORMAT_VERSION = 2
"""The version of this layout and of the row schema."""

_SHARD_PATH_PATTERN = re.compile(r"(v-[\w-]*-[0-9a-f]{16})/([0-9]+)(?:-[0-9]+)?\.parquet", re.ASCII)
# The stem of a live recording consists of its start time and its id.
_RECORDING_KEY_PATTERN = re.compile(r"v-[0-9]{8}T[0-9]{6}Z-[0-9a-f]{8}-[0-9a-f]{16}")


class ShardFile(NamedTuple):
    """A Parquet file in a listing of a table."""

    video_key: str
    first_frame: int
    file_info: FileInfo

    @property
    def last_part_frame(self) -> int:
        """The `first_frame` of the last part of a merged file, or of the file itself otherwise."""
        stem = self.file_info.uri.rpartition("/")[2].removesuffix(".parquet")
        return int(stem.rpartition("-")[2])


def compute_video_key(video: str) -> str:
    """Return the name of the directory that contains the rows of `video`.

    >>> compute_video_key("/data/my clip.mp4")
    'v-my_clip-d94ef5c4f9c3ad91'
    """
    stem = re.sub(r"[^A-Za-z0-9-]+", "_", PurePosixPath(video).stem)[:60]
    return f"v-{stem}-{hashlib.sha256(video.encode()).hexdigest()[:16]}"


def get_shard_uri(table_uri: str, video: str, first_frame: int) -> str:
    """Return the URI of the shard of `video` that starts at `first_frame`.

    The file name is zero-padded, so that lexicographic order equals frame order.
    """
    return join_uri(table_uri, compute_video_key(video), f"{first_frame:09d}.parquet")


def get_merged_shard_uri(
    table_uri: str, video_key: str, first_frame: int, last_part_frame: int
) -> str:
    """Return the URI of the file that merges the shards `first_frame` to `last_part_frame`."""
    return join_uri(table_uri, video_key, f"{first_frame:09d}-{last_part_frame:09d}.parquet")


def is_recording(video_key: str) -> bool:
    """Return whether `video_key` belongs to a live recording. Only recordings are compacted.

    >>> is_recording(compute_video_key("live://camera/20270104T224217Z-32abe265"))
    True
    """
    return bool(_RECORDING_KEY_PATTERN.fullmatch(video_key))


def get_metadata_uri(table_uri: str, *components: str) -> str:
    """Return the URI of `components` in the metadata directory, which Arrow's readers ignore."""
    return join_uri(table_uri, "_uvos", *components)


def get_compaction_token_uri(table_uri: str) -> str:
    return get_metadata_uri(table_uri, "compaction")


def iter_shard_files(table_uri: str, video_key: str | None = None) -> Iterator[ShardFile]:
    """Yield the raw listing of the shard files of `video_key`, or of all videos if it is None.

    During a compaction, a row may be in two of these files or in none.
    """
    prefix_length = len(join_uri(table_uri, ""))
    directory = table_uri if video_key is None else join_uri(table_uri, video_key)
    for file_info in files.iter_files(
        directory, lambda subdirectory: subdirectory.startswith("v-", prefix_length)
    ):
        if match := _SHARD_PATH_PATTERN.fullmatch(file_info.uri, prefix_length):
            yield ShardFile(match[1], int(match[2]), file_info)


def iter_shards(table_uri: str, video: str | None = None) -> Iterator[ShardFile]:
    """Yield shard files that contain each committed row of `video` exactly once.

    If `video` is None, yield the shards of all videos, with those of recordings last.
    """
    if video is not None:
        video_key = compute_video_key(video)
        yield from (
            list_recording_shards(table_uri, video_key)
            if is_recording(video_key)
            else iter_shard_files(table_uri, video_key)
        )
        return
    token = _read_compaction_token(table_uri)
    shards_by_recording = dict[str, list[ShardFile]]()
    for shard in iter_shard_files(table_uri):
        if is_recording(shard.video_key):
            shards_by_recording.setdefault(shard.video_key, []).append(shard)
        else:
            yield shard
    if _read_compaction_token(table_uri) == token:
        for shards in shards_by_recording.values():
            yield from _drop_superseded_shards(shards)
        return
    # The first listing omits a recording if all its files were merged meanwhile, so list again.
    for video_key in sorted(
        {*shards_by_recording, *(shard.video_key for shard in iter_shard_files(table_uri))}
    ):
        if is_recording(video_key):
            yield from list_recording_shards(table_uri, video_key)


def list_recording_shards(table_uri: str, video_key: str) -> list[ShardFile]:
    """Return the files that contain each row of recording `video_key` once, in frame order."""
    while True:
        token = _read_compaction_token(table_uri)
        shards = list(iter_shard_files(table_uri, video_key))
        if _read_compaction_token(table_uri) == token:
            return list(_drop_superseded_shards(shards))


def retry_on_compaction[T](table_uri: str, operation: Callable[[], T]) -> T:
    """Return `operation()`, retrying if it fails on a recording's file during a compaction."""
    while True:
        token = _read_compaction_token(table_uri)
        try:
            return operation()
        except UvosError as error:
            if (
                not _RECORDING_KEY_PATTERN.search(str(error))
                or _read_compaction_token(table_uri) == token
            ):
                raise


def _drop_superseded_shards(shards: Iterable[ShardFile]) -> Iterator[ShardFile]:
    """Yield `shards` in frame order, omitting those that a merged file in `shards` contains."""
    max_part_frame = -1
    for shard in sorted(shards, key=lambda shard: (shard.first_frame, -shard.last_part_frame)):
        if shard.last_part_frame > max_part_frame:
            max_part_frame = shard.last_part_frame
            yield shard


def _read_compaction_token(table_uri: str) -> bytes | None:
    try:
        return files.read_bytes(get_compaction_token_uri(table_uri))
    except NotFoundError:
        return None
