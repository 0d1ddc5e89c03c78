"""Warnings that list what to check in the videos that `redact` has written."""

from collections.abc import Iterator, Mapping, Sequence

import duckdb
import numpy as np
import pyarrow as pa

from uvos_stream.export.redact.targets import RedactionTarget
from uvos_stream.export.selection import FrameIndices, Selection, get_setting
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.views import HIGH_DOUBT_THRESHOLD

MAX_LISTED_INTERVALS = 12
INTERVAL_GAP_S = 1.0
"""High-doubt frames that are at most this far apart are reported as one interval."""

_DOUBT_QUERY = """
SELECT
    video,
    any_value(videos.doubt) AS video_doubt,
    list(frame ORDER BY frame) AS frames,
    list(time_s ORDER BY frame) AS times,
    list(frame_doubts.doubt ORDER BY frame) AS doubts
FROM frame_doubts JOIN videos USING (video)
WHERE video IN (FROM written_videos)
GROUP BY video ORDER BY video
"""


def iter_warnings(
    table: MaskTable, selections: Sequence[Selection], targets: Mapping[str, RedactionTarget]
) -> Iterator[str]:
    """Yield a message for each reason to check the written videos, which are `selections`."""
    if not selections:
        return
    if roi := get_setting(table, "roi"):
        yield f"The table was created with roi={roi}. Subjects entirely outside it are not hidden."
    written_frames = {selection.video: selection.frames for selection in selections}
    for video in written_frames:
        if not targets[video].hidden_ids:
            yield f"{video}: nothing is hidden, since it has no subject to hide."

    def read_doubts(database: duckdb.DuckDBPyConnection) -> pa.Table:
        database.register("written_videos", pa.table({"video": list(written_frames)}))
        return database.sql(_DOUBT_QUERY).to_arrow_table()

    for row in table.run_with_database(_DOUBT_QUERY, read_doubts).to_struct_array():
        video = row["video"].as_py()
        if intervals := _find_high_doubt_intervals(row, written_frames[video]):
            descriptions = [
                _format_interval(*interval) for interval in intervals[:MAX_LISTED_INTERVALS]
            ]
            if omitted_count := len(intervals[MAX_LISTED_INTERVALS:]):
                descriptions.append(f"and {omitted_count:,} more, which `uvos view` marks")
            yield f"{video}: doubt is high. Check the result at {', '.join(descriptions)}."


def _find_high_doubt_intervals(
    row: pa.StructScalar, written_frames: FrameIndices
) -> list[tuple[float, float]]:
    """Return the (start, end) output times of the high-doubt intervals in a `_DOUBT_QUERY` row."""
    is_written = np.isin(row["frames"].values, written_frames)
    times_s = np.asarray(row["times"].values)[is_written]
    doubts = np.asarray(row["doubts"].values)[is_written]
    threshold = HIGH_DOUBT_THRESHOLD
    # Many small changes can put a video above the threshold although none of its frames is.
    if row["video_doubt"].as_py() >= HIGH_DOUBT_THRESHOLD:
        threshold = min(threshold, doubts.max())
    high_doubt_times_s = times_s[doubts >= threshold] - times_s[0]
    runs = np.split(
        high_doubt_times_s, np.flatnonzero(np.diff(high_doubt_times_s) > INTERVAL_GAP_S) + 1
    )
    return [(float(run[0]), float(run[-1])) for run in runs if len(run)]


def _format_interval(start_s: float, end_s: float) -> str:
    start = _format_time(start_s)
    end = _format_time(end_s)
    return start if start == end else f"{start}-{end}"


def _format_time(time_s: float) -> str:
    minutes, seconds = divmod(round(time_s, 1), 60)
    return f"{minutes:.0f}:{seconds:04.1f}"
