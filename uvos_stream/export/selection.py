"""The videos, frames and subjects that an export covers."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uvos_stream.errors import InputError
from uvos_stream.masks.layout import compute_video_key
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.shards import iter_video_row_groups
from uvos_stream.masks.source_frames import (
    InputChangedError,
    SourceFrameReader,
    find_original_source,
)
from uvos_stream.masks.video_names import build_file_names
from uvos_stream.storage.uri import is_bucket

FrameIndices = NDArray[np.int64]
MIN_FRAME_DIGITS = 5


@dataclass(frozen=True)
class Selection:
    """The selected frames and subjects of one video."""

    table: MaskTable
    video: str
    name: str
    """The base name of the video's output files."""
    frames: FrameIndices
    size: tuple[int, int]
    """The (height, width) of the largest selected frame."""
    frames_by_subject: Mapping[int, FrameIndices] | None = None
    """The selected frames of each subject id, or None if the condition is not on subjects."""
    on_frame: Callable[[], object] = lambda: None

    def iter_rows(self) -> Iterator[MaskRow]:
        """Yield each row of `frames` with only the selected subjects, and call `on_frame`."""
        first_frame = int(self.frames[0])
        last_frame = int(self.frames[-1])
        for row in self.table.rows(self.video, start=first_frame, stop=last_frame + 1):
            if _contains_frame(self.frames, row.frame):
                yield self._filter_subjects(row)
                self.on_frame()

    def disable_progress(self) -> Selection:
        """Return a copy whose `iter_rows` does not report progress."""
        return replace(self, on_frame=lambda: None)

    def format_frame(self, frame: int) -> str:
        """Return `frame` zero-padded to one width for the entire video, so that file names sort."""
        return f"{frame:0{self._frame_digit_count}d}"

    @cached_property
    def _frame_digit_count(self) -> int:
        digit_count = MIN_FRAME_DIGITS
        while next(
            iter_video_row_groups(self.table.uri, self.video, 10**digit_count, columns=["frame"]),
            None,
        ):
            digit_count += 1
        return digit_count

    def read_first_row(self) -> MaskRow:
        return next(self.iter_rows())

    def fill_gaps(self) -> Selection:
        """Return a selection of every row from the first selected frame through the last.

        A video then continues while the selected subjects are absent. A selection whose condition
        is not on subjects is returned unchanged.
        """
        if self.frames_by_subject is None:
            return self
        rows = self.table.rows(self.video, start=self.frames[0], stop=self.frames[-1] + 1)
        return replace(self, frames=np.fromiter((row.frame for row in rows), np.int64))

    def check_source_unchanged(self) -> None:
        """Raise `InputChangedError` if the source video has changed since it was segmented.

        This is for formats that do not read the source, so a missing or unreachable source is not
        an error. For a local table, a source in a bucket is not checked.
        """
        table = self.table
        record = self.table.records.get(compute_video_key(self.video))
        if not record or (is_bucket(table.root or record.uri) and not is_bucket(table.uri)):
            return
        try:
            find_original_source(self.video, record, table.root)
        except InputChangedError:
            raise
        except InputError:
            return

    def open_source_frames(self) -> SourceFrameReader:
        return self.table.open_source_frames(self.video, self.frames)

    def _filter_subjects(self, row: MaskRow) -> MaskRow:
        if (frames_by_subject := self.frames_by_subject) is None:
            return row
        return row.select_subjects(
            {
                subject_id
                for subject_id in frames_by_subject.keys() & row.subject_ids
                if _contains_frame(frames_by_subject[subject_id], row.frame)
            }
        )


def _contains_frame(frames: FrameIndices, frame: int) -> bool:
    """Return True if the ascending `frames` contain `frame`."""
    index = frames.searchsorted(frame)
    return bool(index < len(frames) and frames[index] == frame)


def get_setting(table: MaskTable, key: str) -> Any:
    """Return the mask setting with the dotted `key`, or None if `table` does not record it."""
    return table.job_record.mask_settings.get(key) if table.job_record else None


def get_text_prompts(table: MaskTable) -> list[str]:
    """Return the text prompts of the `--find` option that `table` was created with, in order."""
    return list(get_setting(table, "find") or ())


def read_labels(table: MaskTable) -> set[str | None]:
    """Return the labels of all subjects in `table`, including None if a subject is unlabelled."""
    return set(table.query("SELECT DISTINCT label FROM subjects")["label"].to_pylist())


def find_unmatched_prompts(table: MaskTable) -> list[str]:
    """Return the text prompts of `table` that are not the label of any subject."""
    text_prompts = get_text_prompts(table)
    labels = read_labels(table) if text_prompts else set()
    return [prompt for prompt in text_prompts if prompt not in labels]


def format_id_condition(video: str, subject_ids: Iterable[int]) -> str:
    """Return the SQL condition that selects `subject_ids` in `video`."""
    id_list = ", ".join(map(str, sorted(subject_ids)))
    return f"video = {duckdb.ConstantExpression(video)} AND id IN ({id_list})"


def query_video(table: MaskTable, video: str, columns: str, view: str) -> pa.Table:
    """Return `columns` of the rows of `video` in `view`, in ascending order."""
    video_literal = duckdb.ConstantExpression(video)
    return table.query(f"SELECT {columns} FROM {view} WHERE video = {video_literal} ORDER BY ALL")


def filter_rows(
    database: duckdb.DuckDBPyConnection, where: str | None
) -> tuple[duckdb.DuckDBPyRelation, bool]:
    """Return the relation of the rows that match `where`, and whether it has a row per subject.

    It has a row per subject if `where` names `id` or `label`, and otherwise a row per frame.
    """
    for from_clause in ("masks", "videos LEFT JOIN masks USING (video)"):
        with suppress(duckdb.BinderException):
            return database.sql(f"FROM {from_clause}").filter(where or "true"), False
    with suppress(duckdb.BinderException):
        return database.table("subject_masks").filter(where or "true"), True
    relation = database.sql("FROM videos JOIN subject_masks USING (video)")
    return relation.filter(where or "true"), True


def format_view_query(where: str | None) -> str:
    """Return SQL for `MaskTable.run_with_database` that names every view `filter_rows` may read."""
    return f"FROM masks, videos, subject_masks WHERE {where}"


def select_videos[T](
    table: MaskTable, where: str | None, consume_relation: Callable[[duckdb.DuckDBPyRelation], T]
) -> T:
    """Call `consume_relation` with the matching rows of the view `videos`, and return its result.

    A video matches if it satisfies `where` itself, or has a frame or a subject that does.
    """

    def query_videos(database: duckdb.DuckDBPyConnection) -> T:
        videos = database.table("videos")
        if where:
            videos = videos.join(filter_rows(database, where)[0].select("video"), "video", "semi")
        return consume_relation(videos.order("video"))

    return table.run_with_database(
        format_view_query(where) if where else "FROM videos", query_videos
    )


def select_frames(table: MaskTable, where: str | None) -> list[Selection]:
    """Return a selection for each video of `table` that has rows matching `where`."""
    names = build_file_names(table)

    def query_selections(database: duckdb.DuckDBPyConnection) -> list[Selection]:
        matching_rows, selects_subjects = filter_rows(database, where)
        subjects_by_video = dict[str, dict[int, FrameIndices]]()
        if selects_subjects:
            subject_frames = matching_rows.aggregate(
                "video, id, list(frame)", "video, id"
            ).to_arrow_table()
            for video, subject_id, frames in zip(*subject_frames.columns, strict=True):
                subjects_by_video.setdefault(video.as_py(), {})[subject_id.as_py()] = np.sort(
                    frames.values
                )
        video_frames = matching_rows.filter("frame IS NOT NULL").aggregate(
            "video, list(frame), arg_max([height, width], height::BIGINT * width)", "video"
        )
        return [
            Selection(
                table,
                video.as_py(),
                name,
                np.unique(frames.values),
                tuple(size.as_py()),
                subjects_by_video.get(video.as_py()),
            )
            for video, frames, size in zip(
                *video_frames.order("video").to_arrow_table().columns, strict=True
            )
            # A video has no name if a running job committed it after `names` was built.
            if (name := names.get(video.as_py()))
        ]

    return table.run_with_database(
        format_view_query(where) if where else "FROM masks", query_selections
    )


def explain_empty_selection(table: MaskTable, where: str) -> str:
    """Return the message for a `where` that matches no row."""
    if not re.search(r"\blabel\b", where, re.IGNORECASE):
        return "No rows match --where."
    if labels := sorted(filter(None, read_labels(table))):
        return f"No rows match --where. The table's labels are: {', '.join(labels)}."
    if text_prompts := get_text_prompts(table):
        return f"The table has no labels, since nothing matched --find {', '.join(text_prompts)}."
    return (
        "The table has no labels, so no rows match --where. Segment with --find, or label the "
        "subjects in `uvos view`."
    )


def quote_for_shell(sql: str) -> str:
    """Return `sql` quoted for a shell, in double quotes if none of its characters expands."""
    return shlex.quote(sql) if set(sql) & set('"$`\\!\n') else f'"{sql}"'
