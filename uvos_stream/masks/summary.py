"""Incremental aggregation of one video's rows for the views `videos` and `subjects`.

It computes the same statistics as the SQL in `views.py`. Planning that SQL takes longer than this
module needs to aggregate 10,000 rows.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BEST_FRAME_FIELDS = [("best_frame", pa.int64()), ("best_time_s", pa.float64())]
_SUBJECT_SUMMARY_TYPE = pa.struct(
    [
        ("id", pa.int32()),
        ("label", pa.string()),
        ("start_s", pa.float64()),
        ("end_s", pa.float64()),
        ("first_frame", pa.int64()),
        ("last_frame", pa.int64()),
        ("frames", pa.int64()),
        *_BEST_FRAME_FIELDS,
        ("score", pa.float64()),
    ]
)
SUMMARY_SCHEMA = pa.schema(
    [
        ("video", pa.string()),
        ("frames", pa.int64()),
        ("span_s", pa.float64()),
        ("shots", pa.int64()),
        ("subject_share", pa.float64()),
        ("peak_presence", pa.float32()),
        *_BEST_FRAME_FIELDS,
        ("mask_doubt", pa.float64()),  # the mean over rows
        ("change_doubt", pa.float64()),  # the sum over rows
        ("subjects", pa.list_(_SUBJECT_SUMMARY_TYPE)),
    ]
)

Columns = dict[str, NDArray[Any]]
ShotIdLookup = Callable[[NDArray[np.int64]], NDArray[np.intp]]


class SummaryAccumulator:
    """An accumulator of the statistics of one video, whose rows must be added in frame order.

    The rows do not need the `rle` column. `get_shot_ids` is required only for format 1.
    """

    def __init__(self, get_shot_ids: ShotIdLookup | None = None) -> None:
        self._get_shot_ids = get_shot_ids
        self._video_totals = _RowTotals()
        self._totals_by_subject = dict[int, _RowTotals]()
        self._shot_count = 0
        self._nonempty_row_count = 0
        self._peak_presence = 0.0
        self._mask_doubt_sum = 0.0
        self._change_doubt_sum = 0.0
        self._previous_row: tuple[float, Columns] | None = None

    def add_rows(self, row_group: pa.Table) -> None:
        rows = _to_arrays(
            row_group, "frame", "time_s", "height", "width", "area", "score", "presence"
        )
        is_cut = row_group["cut"].to_numpy()
        presence = rows["presence"]
        self._video_totals.add_rows(rows, presence * rows["score"])
        self._shot_count += int(is_cut.sum())
        self._nonempty_row_count += int((rows["area"] > 0).sum())
        self._peak_presence = max(self._peak_presence, float(presence.max()))
        uncertainty = np.fmax(np.minimum(presence, 1 - presence), 1 - rows["score"])
        self._mask_doubt_sum += float(np.minimum(1, 2 * uncertainty).sum(dtype=float))
        subjects = _flatten_subjects(row_group, self._get_shot_ids)
        subjects |= {
            name: rows[name][subjects["row"]] for name in ("frame", "time_s", "height", "width")
        }
        change_doubts, self._previous_row = _compute_change_doubts(
            rows["time_s"], subjects, self._previous_row
        )
        self._change_doubt_sum += float(change_doubts[~is_cut].sum())
        for subject_id in np.unique(subjects["id"]).tolist():
            subject_rows = _select_rows(subjects, np.flatnonzero(subjects["id"] == subject_id))
            self._totals_by_subject.setdefault(subject_id, _RowTotals()).add_rows(
                subject_rows, subject_rows["score"]
            )

    def compute_statistics(self) -> dict[str, Any]:
        """Return the value of each column of `SUMMARY_SCHEMA` except `video`."""
        video_totals = self._video_totals
        return {
            "frames": video_totals.frames,
            "span_s": video_totals.end_s - video_totals.start_s,
            "shots": self._shot_count,
            "subject_share": self._nonempty_row_count / video_totals.frames,
            "peak_presence": self._peak_presence,
            "best_frame": video_totals.best_frame,
            "best_time_s": video_totals.best_time_s,
            "mask_doubt": self._mask_doubt_sum / video_totals.frames,
            "change_doubt": self._change_doubt_sum,
            "subjects": [
                totals.to_subject_summary(subject_id)
                for subject_id, totals in self._totals_by_subject.items()
            ],
        }


class _RowTotals:
    """Running aggregates over the rows of a video, or over the rows that contain one subject.

    The public attributes are named after the stored fields of `_SUBJECT_SUMMARY_TYPE`.
    """

    def __init__(self) -> None:
        self.frames = 0
        self.first_frame = 0
        self.last_frame = 0
        self.start_s = inf
        self.end_s = -inf
        self._best_rank_score = -inf
        self._score_sum = 0.0
        self.label: str | None = None
        self.best_frame: int | None = None
        self.best_time_s: float | None = None

    def add_rows(self, rows: Columns, scores: NDArray[np.float32]) -> None:
        """Update the aggregates with `rows` and their `scores`, all arrays of shape (N,)."""
        frames = rows["frame"]
        times_s = rows["time_s"]
        self.first_frame = self.first_frame if self.frames else int(frames[0])
        self.frames = self.frames + len(frames)
        self.last_frame = int(frames[-1])
        self.start_s = min(self.start_s, float(times_s.min()))
        self.end_s = max(self.end_s, float(times_s.max()))
        self._score_sum += float(scores.sum(dtype=float))
        labels = reversed(rows.get("label", ()))
        self.label = next((label for label in labels if label is not None), self.label)
        rank_scores = (
            scores * np.sqrt(rows["area"] / rows["height"] / rows["width"]) - frames * 1e-12
        )
        best_index = np.fmax(rank_scores, -inf).argmax()  # The score of an empty row is NaN.
        if rank_scores[best_index] > self._best_rank_score:
            self._best_rank_score = rank_scores[best_index]
            self.best_frame = int(frames[best_index])
            self.best_time_s = float(times_s[best_index])

    def to_subject_summary(self, subject_id: int) -> dict[str, Any]:
        fields = vars(self) | {"id": subject_id, "score": self._score_sum / self.frames}
        return {name: fields[name] for name in _SUBJECT_SUMMARY_TYPE.names}


def _flatten_subjects(row_group: pa.Table, get_shot_ids: ShotIdLookup | None) -> Columns:
    """Return columns with one element per subject per row of `row_group`.

    The column `row` contains the index of the element's row.
    """
    if "subjects" in row_group.column_names:
        subject_lists = row_group["subjects"].combine_chunks()
        row_indices = subject_lists.value_parent_indices().to_numpy()
        subjects = subject_lists.flatten()
        subjects = pa.Table.from_struct_array(subjects)
        columns = _to_arrays(subjects, "id", "label")
    else:
        assert get_shot_ids
        row_indices = np.flatnonzero(row_group["area"].to_numpy())
        subjects = row_group.take(row_indices)
        columns = {
            "id": get_shot_ids(subjects["frame"].to_numpy()) if len(row_indices) else row_indices
        }
    subjects = subjects.flatten()
    columns |= {name: subjects[f"bbox.{name}"].to_numpy() for name in "xywh"}
    return {"row": row_indices} | columns | _to_arrays(subjects, "area", "score")


def _compute_change_doubts(
    times_s: NDArray[np.float64], subjects: Columns, previous_row: tuple[float, Columns] | None
) -> tuple[NDArray[np.float64], tuple[float, Columns]]:
    """Return the `change_doubt` of each row, ignoring cuts, and the next call's `previous_row`.

    `times_s` and the doubts have shape (N,). `previous_row` contains the time and the normalised
    boxes of the row before these, or is None at the start of the video.
    """
    frame_sizes = np.stack([subjects["width"], subjects["height"]], 1)
    sizes = np.stack([subjects["w"], subjects["h"]], 1)
    centres = np.stack([subjects["x"], subjects["y"]], 1) + sizes / 2
    boxes = {
        "row": subjects["row"],
        "id": subjects["id"],
        "centre": centres / frame_sizes,
        "size": sizes / frame_sizes,
    }
    last_boxes = _select_rows(boxes, boxes["row"] == len(times_s) - 1)
    last_boxes["row"] = np.full_like(last_boxes["row"], -1)
    if previous_row:
        boxes = {name: np.concat([previous_row[1][name], column]) for name, column in boxes.items()}
    row_indices = boxes["row"]
    centres = boxes["centre"]
    sizes = boxes["size"]
    # A subject may move by half the frame per second. Both arrays have a padding element for the
    # subjects of the last row, which have no successor yet.
    max_motion = (
        np.diff(
            times_s, prepend=previous_row[0] if previous_row else times_s[0], append=times_s[-1]
        )
        / 2
    )
    doubts = np.zeros(len(times_s) + 1)

    keys = (row_indices.astype(np.int64) << 32) + boxes["id"]
    _, source_indices, target_indices = np.intersect1d(
        keys + (1 << 32), keys, assume_unique=True, return_indices=True
    )
    tolerance = (
        np.maximum(sizes[source_indices], sizes[target_indices]) / 4
        + max_motion[row_indices[target_indices], None]
    )
    np.maximum.at(
        doubts,
        row_indices[target_indices],
        (abs(centres[source_indices] - centres[target_indices]) / tolerance).max(1) - 1,
    )

    max_edge_offsets = (abs(centres - 0.5) + sizes / 2).max(1)
    # The first iteration scores disappearances, and the second scores appearances.
    for matched_indices, event_rows in (
        (source_indices, row_indices + 1),
        (target_indices, row_indices),
    ):
        unmatched_indices = np.delete(np.arange(len(row_indices)), matched_indices)
        unmatched_indices = unmatched_indices[
            event_rows[unmatched_indices] >= (0 if previous_row else 1)
        ]
        is_at_border = (
            max_edge_offsets[unmatched_indices] + max_motion[event_rows[unmatched_indices]] >= 0.48
        )
        np.maximum.at(doubts, event_rows[unmatched_indices], np.where(is_at_border, 0.1, 1))
    return np.minimum(1, doubts[:-1]), (times_s[-1], last_boxes)


def _to_arrays(table: pa.Table, *names: str) -> Columns:
    return {name: table[name].to_numpy() for name in names}


def _select_rows(columns: Columns, index: NDArray[Any]) -> Columns:
    return {name: column[index] for name, column in columns.items()}
