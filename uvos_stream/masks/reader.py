"""The Python reader of a mask table, which loads one file at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uvos_stream.errors import UsageError
from uvos_stream.masks.format_1 import ShotIdResolver
from uvos_stream.masks.layout import iter_shard_files, iter_shards, retry_on_compaction
from uvos_stream.masks.records import VideoRecord, read_job_record, read_record, read_records
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.shards import ShardReader, iter_video_row_groups
from uvos_stream.storage import files
from uvos_stream.storage.uri import normalise_uri

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from uvos_stream.masks.source_frames import SourceFrameReader


class NoTableError(UsageError):
    """The path or URI does not contain a mask table."""


class MaskTable:
    """A reader of the mask table that `uvos segment` or a live recording wrote.

    Files are read one at a time, and masks and frames are decoded lazily. In every method, `video`
    is a value of the `video` column, or a file name or stem that matches exactly one video.

    Args:
        out: The table's directory, or its `s3://` or `gs://` prefix.
        root: The directory or prefix that now contains the videos, if they have been moved.

    Attributes:
        uri: The normalised form of `out`.
        root: The normalised form of `root`, or None.
        job_record: The model and settings that a batch job used, or None if the table contains
            only live recordings.

    Raises:
        UsageError: If `out` is not a mask table, its bucket is inaccessible, or its format is newer
            than this version supports.

    Example:
        >>> from uvos_stream import MaskTable
        >>> table = MaskTable("masks")
        >>> for row, mask, image in table.pictures("clip.mp4", stop=30):
        ...     subject_pixels = image[mask]
        ...     print(row.frame, len(subject_pixels) == row.area)
        0 True
        20 True
    """

    def __init__(self, out: str | Path, *, root: str | Path | None = None) -> None:
        self.uri = normalise_uri(out)
        self.root = None if root is None else normalise_uri(root)
        files.check_bucket(self.uri)
        self.job_record = None if Path(self.uri).is_file() else read_job_record(self.uri)
        self._shot_id_resolver = ShotIdResolver(self.uri)
        if not self.job_record and (
            Path(self.uri).is_file() or not retry_on_compaction(self.uri, self._open_first_shard)
        ):
            raise NoTableError(
                f"{self.uri} is not a mask table. Specify the directory that was passed as --out."
            )

    @cached_property
    def records(self) -> dict[str, VideoRecord]:
        """The record of each batch input, by video key. Live recordings have no record."""
        return read_records(self.uri)

    def videos(self) -> list[str]:
        """List the videos in the table, including inputs that failed and have no rows.

        Returns:
            The sorted values of the `video` column of the `videos` view.

        Raises:
            UvosError: If a record or shard cannot be read.

        Example:
            >>> from pathlib import Path
            >>> from uvos_stream import MaskTable
            >>> [Path(video).name for video in MaskTable("masks").videos()]
            ['clip.mp4']
        """
        return retry_on_compaction(self.uri, self._list_videos)

    def query(self, sql: str) -> pa.Table:
        """Run `sql` on the table's views.

        Args:
            sql: A DuckDB query on `masks`, `subject_masks`, `subjects`, `videos` or `frame_doubts`.

        Returns:
            The result as an Arrow table.

        Raises:
            UsageError: If `sql` is invalid. The message lists the columns of each view.
            UvosError: If a file of the table cannot be read.

        Example:
            >>> from uvos_stream import MaskTable
            >>> MaskTable("masks").query("SELECT status, frames FROM videos").to_pylist()
            [{'status': 'done', 'frames': 14}]
        """
        return self.run_with_database(sql, lambda database: database.sql(sql).to_arrow_table())

    def run_with_database[T](self, sql: str, callback: Callable[[DuckDBPyConnection], T]) -> T:
        """Call `callback` with a DuckDB connection that has the views that `sql` needs.

        Args:
            sql: The query that `callback` will run. It determines which files are listed.
            callback: A function that runs `sql` and consumes the result. It is called again if
                `uvos compact` merges a file before the query has read it.

        Returns:
            The return value of `callback`.

        Raises:
            UsageError: If `sql` is invalid.
            UvosError: If a file of the table cannot be read.

        Example:
            >>> from uvos_stream import MaskTable
            >>> sql = "SELECT min(frame) FROM masks"
            >>> MaskTable("masks").run_with_database(sql, lambda db: db.sql(sql).fetchall())
            [(0,)]
        """
        from uvos_stream.masks.query import open_database

        def run_callback() -> T:
            with open_database(
                self.uri, sql, self._shot_id_resolver, is_live=not self.job_record
            ) as database:
                return callback(database)

        return retry_on_compaction(self.uri, run_callback)

    def rows(self, video: str, *, start: int = 0, stop: int | None = None) -> Iterator[MaskRow]:
        """Iterate over the rows of `video` whose `frame` is in [`start`, `stop`).

        Args:
            video: A `video` value, or a file name or stem that matches exactly one video.
            start: The first frame index, inclusive.
            stop: The frame index at which to stop, exclusive, or None to read to the end.

        Returns:
            An iterator of `MaskRow`s in frame order.

        Raises:
            UsageError: If `video` matches no video or more than one.
            InputError: During iteration, if a shard is damaged.

        Example:
            >>> from uvos_stream import MaskTable
            >>> [row.frame for row in MaskTable("masks").rows("clip", start=10, stop=61)]
            [20, 40, 60]
        """
        return self._iter_rows(self._resolve_video(video), start, np.inf if stop is None else stop)

    def masks(
        self, video: str, *, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[MaskRow, NDArray[np.bool_]]]:
        """Iterate over the rows of `video` in [`start`, `stop`), with their decoded masks.

        Args:
            video: A `video` value, or a file name or stem that matches exactly one video.
            start: The first frame index, inclusive.
            stop: The frame index at which to stop, exclusive, or None to read to the end.

        Returns:
            An iterator of `(row, mask)` in frame order. `mask` is the union of all subjects, a bool
            array of shape (row.height, row.width).

        Raises:
            UsageError: If `video` matches no video or more than one.
            InputError: During iteration, if a shard is damaged.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row, mask = next(MaskTable("masks").masks("clip.mp4"))
            >>> row.frame, mask.shape, mask.dtype.name
            (0, (720, 1280), 'bool')
        """
        return ((row, row.mask()) for row in self.rows(video, start=start, stop=stop))

    def pictures(
        self, video: str, *, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[MaskRow, NDArray[np.bool_], NDArray[np.uint8]]]:
        """Iterate over the rows of `video` in [`start`, `stop`), with their masks and frames.

        Args:
            video: A `video` value, or a file name or stem that matches exactly one video.
            start: The first frame index, inclusive.
            stop: The frame index at which to stop, exclusive, or None to read to the end.

        Yields:
            `(row, mask, image)` in frame order. `mask` is a bool array of shape (height, width),
            and `image` is the upright RGB frame, a uint8 array of shape (height, width, 3).

        Raises:
            UsageError: If `video` matches no video or more than one.
            InputError: If the input is missing or has changed since it was segmented, if `video` is
                a live recording, or if a shard is damaged.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row, mask, image = next(MaskTable("masks").pictures("clip.mp4", start=20))
            >>> row.frame, mask.shape, image.shape, image.dtype.name
            (20, (720, 1280), (720, 1280, 3), 'uint8')
        """
        with self.open_source_frames(video) as frame_reader:
            for row, mask in self.masks(video, start=start, stop=stop):
                yield row, mask, frame_reader.read_pixels(row)

    def open_source_frames(
        self,
        video: str,
        frames: NDArray[np.int64] | None = None,
        max_short_side: int | None = None,
    ) -> SourceFrameReader:
        """Open the input from which the rows of `video` were computed.

        Args:
            video: A `video` value, or a file name or stem that matches exactly one video.
            frames: The ascending indices of the frames that will be read, of shape (N,), or None
                for all frames.
            max_short_side: The length in pixels to which a frame's shorter side is downscaled, or
                None for the full size.

        Returns:
            A `SourceFrameReader`, to be used as a context manager.

        Raises:
            UsageError: If `video` matches no video or more than one.
            InputError: If the input is missing or has changed since it was segmented, or if `video`
                is a live recording.

        Example:
            >>> from uvos_stream import MaskTable
            >>> table = MaskTable("masks")
            >>> with table.open_source_frames("clip.mp4", max_short_side=360) as frame_reader:
            ...     frame_reader.read_pixels(next(table.rows("clip.mp4"))).shape
            (360, 640, 3)
        """
        from uvos_stream.masks.source_frames import SourceFrameReader, find_original_source

        video = self._resolve_video(video)
        source = find_original_source(video, read_record(self.uri, video), self.root)
        return SourceFrameReader(source, frames, max_short_side)

    def _open_first_shard(self) -> ShardReader | None:
        """Return a reader of the first shard, if any. Raise `UsageError` if its format is newer."""
        first_shard = next(iter_shard_files(self.uri), None) or next(iter_shards(self.uri), None)
        return first_shard and ShardReader(first_shard)

    def _list_videos(self) -> list[str]:
        videos_by_key = {key: record.video for key, record in self.records.items()}
        for shard in iter_shards(self.uri):
            if shard.video_key not in videos_by_key:
                videos_by_key[shard.video_key] = ShardReader(shard).read_first_value("video")
        return sorted(videos_by_key.values())

    def _resolve_video(self, name: str) -> str:
        if next(iter_shards(self.uri, name), None) or read_record(self.uri, name):
            return name
        path = Path(name).absolute().as_posix()
        matches = [
            video
            for video in self.videos()
            if video == path or name in (PurePosixPath(video).name, PurePosixPath(video).stem)
        ]
        if len(matches) != 1:
            detail = f"several videos named {name}: {matches}" if matches else f"no video {name}"
            raise UsageError(f"{self.uri} has {detail}. Specify a value of its `video` column.")
        return matches[0]

    def _iter_rows(self, video: str, start: int, stop: float) -> Iterator[MaskRow]:
        for row_group in iter_video_row_groups(self.uri, video, start, stop):
            for row_dict in row_group.to_pylist():
                row = MaskRow.from_dict(row_dict)
                yield row if "subjects" in row_dict else self._assign_shot_id(row)

    def _assign_shot_id(self, row: MaskRow) -> MaskRow:
        subjects = (
            replace(subject, id=int(self._shot_id_resolver.resolve_frames(row.video, row.frame)))
            for subject in row.subjects
        )
        return replace(row, subjects=tuple(subjects))
