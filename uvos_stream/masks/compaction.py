"""Merging of a live recording's small shard files into one file per hour.

`layout.py` describes how concurrent readers stay consistent.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uvos_stream.errors import InputError, UvosError
from uvos_stream.masks.layout import (
    ShardFile,
    get_compaction_token_uri,
    get_merged_shard_uri,
    is_recording,
    iter_shard_files,
    list_recording_shards,
    retry_on_compaction,
)
from uvos_stream.masks.shards import ShardReader
from uvos_stream.masks.writer import WALL_TIME_FIELD, encode_row_groups
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError

_MIN_ROWS_PER_GROUP = 1024


@dataclass
class CompactionResult:
    """The numbers of files that a compaction wrote and deleted, and its errors."""

    written_count: int = 0
    deleted_count: int = 0
    error_messages: list[str] = field(default_factory=list)
    """One message for each recording whose compaction was aborted by an error."""


def merge_recordings(table_uri: str) -> CompactionResult:
    """Merge each recording in `table_uri` into one file per wall-clock hour.

    Return the numbers of files written and deleted, and the error of each recording that failed.
    """
    result = CompactionResult()
    newest_frames = dict[str, int]()
    for shard in iter_shard_files(table_uri):
        if is_recording(shard.video_key):
            newest_frames[shard.video_key] = max(
                shard.last_part_frame, newest_frames.get(shard.video_key, 0)
            )
    for video_key in newest_frames:
        try:
            retry_on_compaction(
                table_uri,
                partial(_merge_recording, table_uri, video_key, newest_frames[video_key], result),
            )
        except UvosError as error:
            result.error_messages.append(str(error))
    return result


def _merge_recording(
    table_uri: str, video_key: str, newest_frame: int, result: CompactionResult
) -> None:
    # A recorder writes its files in order, but a concurrent listing can include a new file and omit
    # its predecessor. All files up to `newest_frame` existed before this listing started.
    shards = [
        shard
        for shard in list_recording_shards(table_uri, video_key)
        if shard.first_frame <= newest_frame
    ]
    _delete_shards(table_uri, _find_superseded_shards(table_uri, video_key, shards), result)
    for _, readers in groupby(
        files.map_requests(table_uri, ShardReader, shards), _compute_merge_key
    ):
        _merge_shards(table_uri, readers, result)


def _compute_merge_key(reader: ShardReader) -> object:
    """Return the hour and schema of `reader`. Adjacent shards with equal keys are merged.

    A merged file has the same key as its parts. So if two files overlap, one always contains the
    other, regardless of the number of concurrent compactions.
    """
    if WALL_TIME_FIELD.name not in reader.schema.names:
        return reader.shard
    hour = reader.read_first_value(WALL_TIME_FIELD.name).timestamp() // 3600
    return hour, reader.schema, reader.schema.metadata


def _merge_shards(table_uri: str, readers: Iterator[ShardReader], result: CompactionResult) -> None:
    first_reader = next(readers)
    second_reader = next(readers, None)
    parts = list[ShardFile]()
    if second_reader is None:
        return

    def iter_row_groups() -> Iterator[pa.Table]:
        for reader in chain([first_reader, second_reader], readers):
            parts.append(reader.shard)
            yield from reader.iter_row_groups()

    data = encode_row_groups(first_reader.schema, _coalesce_row_groups(iter_row_groups()))
    files.create_file(
        get_merged_shard_uri(
            table_uri,
            first_reader.shard.video_key,
            first_reader.shard.first_frame,
            parts[-1].last_part_frame,
        ),
        data,
    )
    result.written_count += 1
    _delete_shards(table_uri, parts, result)


def _coalesce_row_groups(row_groups: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending_groups = []
    row_count = 0
    for row_group in row_groups:
        pending_groups.append(row_group)
        if (row_count := row_count + len(row_group)) >= _MIN_ROWS_PER_GROUP:
            yield pa.concat_tables(pending_groups)
            pending_groups = []
            row_count = 0
    if pending_groups:
        yield pa.concat_tables(pending_groups)


def _find_superseded_shards(
    table_uri: str, video_key: str, shards: list[ShardFile]
) -> list[ShardFile]:
    """Return the files of `video_key` whose rows are already in a merged file of `shards`.

    These were either merged but not deleted, or were written again from a recorder's spool.
    """
    all_shards = list(iter_shard_files(table_uri, video_key))
    superseded_shards = []
    for merged_shard in (shard for shard in shards if shard.last_part_frame > shard.first_frame):
        parts = [
            shard
            for shard in all_shards
            if merged_shard.first_frame
            <= shard.first_frame
            <= shard.last_part_frame
            <= merged_shard.last_part_frame
            and shard.file_info.uri != merged_shard.file_info.uri
        ]
        if parts:
            validate_part = partial(_validate_part, merged_shard, _read_frame_indices(merged_shard))
            list(files.map_requests(table_uri, validate_part, parts))
            superseded_shards += parts
    return superseded_shards


def _validate_part(
    merged_shard: ShardFile, merged_frames: NDArray[np.int64], part: ShardFile
) -> None:
    with suppress(NotFoundError):  # A concurrent compaction has deleted `part`.
        if not np.isin(_read_frame_indices(part), merged_frames).all():
            raise InputError(
                f"{part.file_info.uri} has rows that are missing from the merged file "
                f"{merged_shard.file_info.uri}, which supersedes it. Move it out of the table."
            )


def _read_frame_indices(shard: ShardFile) -> NDArray[np.int64]:
    return pa.concat_tables(ShardReader(shard).iter_row_groups(["frame"]))["frame"].to_numpy()


def _delete_shards(table_uri: str, shards: list[ShardFile], result: CompactionResult) -> None:
    if shards:
        files.write_bytes(get_compaction_token_uri(table_uri), secrets.token_hex(16).encode())
        for _ in files.map_requests(
            table_uri, files.delete_file, [shard.file_info.uri for shard in shards]
        ):
            result.deleted_count += 1
