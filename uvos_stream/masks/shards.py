"""Reading of a table's Parquet files, one row group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import inf
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from uvos_stream.errors import InputError, UsageError
from uvos_stream.masks.layout import FORMAT_VERSION, ShardFile, is_recording, iter_shards
from uvos_stream.storage import files
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import FILE_CHANGED_MESSAGE, ConflictError, NotFoundError


class ShardReader:
    """A reader of one shard file.

    A merged file can contain an hour of rows, so it is read with range requests. Any other file is
    read in one request.
    """

    def __init__(self, shard: ShardFile) -> None:
        self.shard = shard
        file_info = shard.file_info
        with self._translate_errors():
            if shard.last_part_frame > shard.first_frame:
                self._file = pq.ParquetFile(RangedFile(file_info), pre_buffer=False)
            else:
                data = files.read_bytes(file_info.uri)
                self._file = pq.ParquetFile(pa.BufferReader(data))
                if len(data) != file_info.size and not self._file.metadata.num_rows:
                    # A replacement emptied the shard after it was listed.
                    raise ConflictError(file_info.uri, FILE_CHANGED_MESSAGE)
            self.schema: pa.Schema = self._file.schema_arrow
            format_version = int((self.schema.metadata or {}).get(b"uvos.format", FORMAT_VERSION))
        if format_version > FORMAT_VERSION:
            raise UsageError(
                f"{file_info.uri} belongs to a mask table of the newer format {format_version}, "
                f"and this version reads up to format {FORMAT_VERSION}. Upgrade uvos-stream."
            )

    def read_first_value(self, column: str) -> Any:
        return next(self.iter_row_groups([column]))[column][0].as_py()

    def iter_row_groups(
        self, columns: Sequence[str] | None = None, start: int = 0, stop: float = inf
    ) -> Iterator[pa.Table]:
        """Yield `columns` of each row group that may contain frames in [`start`, `stop`)."""
        for index in range(self._file.num_row_groups):
            with self._translate_errors():
                frame_statistics = (
                    self._file.metadata.row_group(index).column(self._frame_column_index).statistics
                )
                if frame_statistics and (
                    frame_statistics.max < start or frame_statistics.min >= stop
                ):
                    continue
                row_group = self._file.read_row_group(index, columns, use_threads=False)
            if len(row_group):  # A replacement overwrites obsolete shards with empty files.
                yield row_group

    def iter_row_groups_without_rle(self) -> Iterator[pa.Table]:
        """Yield all row groups, without reading the `rle` of rows or subjects."""
        column_paths = (column.path for column in self._file.schema)
        return self.iter_row_groups([path for path in column_paths if not path.endswith("rle")])

    @property
    def _frame_column_index(self) -> int:
        return self._file.reader.column_name_idx("frame")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            remedy = "" if is_recording(self.shard.video_key) else " and segment its video again"
            uri = self.shard.file_info.uri
            raise InputError(f"{uri} is damaged ({error}). Delete it{remedy}.") from error


def iter_video_row_groups(
    table_uri: str,
    video: str,
    start: int = 0,
    stop: float = inf,
    columns: Sequence[str] | None = None,
) -> Iterator[pa.Table]:
    """Yield the rows of `video` whose `frame` is in [`start`, `stop`), as ordered row groups."""
    shards = _list_sorted_shards(table_uri, video)
    while True:
        try:
            for row_group in _iter_frame_range(shards, start, stop, columns):
                start = row_group["frame"][-1].as_py() + 1
                yield row_group
        except NotFoundError as error:
            # If a compaction merged the missing file, resume from `start` in the merged file.
            shards = (
                _list_sorted_shards(table_uri, video)
                if is_recording(shards[0].video_key)
                else shards
            )
            if not shards or any(shard.file_info.uri == error.uri for shard in shards):
                raise
        else:
            return


def _list_sorted_shards(table_uri: str, video: str) -> list[ShardFile]:
    return sorted(iter_shards(table_uri, video), key=lambda shard: shard.first_frame)


def _iter_frame_range(
    shards: list[ShardFile], start: int, stop: float, columns: Sequence[str] | None
) -> Iterator[pa.Table]:
    frame_ranges = pairwise([*(shard.first_frame for shard in shards), inf])
    for shard, (shard_start, shard_stop) in zip(shards, frame_ranges, strict=True):
        if shard_start < stop and shard_stop > start:
            for row_group in ShardReader(shard).iter_row_groups(columns, start, stop):
                frames = row_group["frame"].to_numpy()
                start_index = (frames < start).sum()
                stop_index = (frames < stop).sum()
                if stop_index > start_index:
                    yield row_group.slice(start_index, stop_index - start_index)
