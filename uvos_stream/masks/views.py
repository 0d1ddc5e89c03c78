"""The SQL definitions of the views that a query can use.

They are built on four internal views:

_stored_rows         the rows of the Parquet files
_inputs              the job's video records
_statistics          the stored statistics, which most videos have
_unsummarised_rows   the rows of the videos that have no stored statistics

In a row of format 1, `subjects` is null, and the function `_shot_id` returns the id of its mask.

`summary.py` computes the same statistics as `_SUBJECT_TOTALS_SQL`, `_CHANGES_SQL` and
`_VIDEO_TOTALS_SQL`.
"""

HIGH_DOUBT_THRESHOLD = 0.5
"""The minimum `doubt` at which a frame or a video is flagged for review."""

_MASKS_SQL = """
SELECT * REPLACE (
    CASE WHEN subjects IS NOT NULL THEN subjects WHEN area = 0 THEN [] ELSE [{
        id: _shot_id(video, frame), rle: rle, area: area, bbox: bbox, score: score, label: NULL
    }] END AS subjects
) FROM _stored_rows
"""

# This does not select from `masks`, where any field of `subjects` also reads the union's `rle`.
_SUBJECT_MASKS_SQL = """
SELECT
    video, frame, time_s, height, width,
    CASE WHEN subject IS NULL THEN _shot_id(video, frame) ELSE subject.id END AS id,
    subject.label,
    coalesce(subject.rle, rle) AS rle,
    coalesce(subject.area, area) AS area,
    coalesce(subject.bbox, bbox) AS bbox,
    coalesce(subject.score, score) AS score,
    pts, presence, cut
FROM (SELECT *, unnest(coalesce(subjects, if(area > 0, [NULL], []))) AS subject FROM _rows)
"""

_SUBJECT_TOTALS_SQL = """
SELECT
    video,
    id,
    arg_max(label, frame) AS label,
    min(time_s) AS start_s,
    max(time_s) AS end_s,
    min(frame) AS first_frame,
    max(frame) AS last_frame,
    count(*) AS frames,
    arg_max(frame, rank_score) AS best_frame,
    arg_max(time_s, rank_score) AS best_time_s,
    avg(score) AS score
FROM (
    SELECT *, score * sqrt(area / height / width) - frame * 1e-12 AS rank_score FROM _subject_masks
)
GROUP BY video, id
"""

_STORED_SUBJECT_TOTALS_SQL = "SELECT video, unnest(subjects, recursive := true) FROM _statistics"

_SUBJECTS_SQL = "SELECT * REPLACE (round(score, 4) AS score) FROM _totals ORDER BY video, id"

# Boxes are converted to centres and sizes, as fractions of the frame. `max_motion` is the distance
# that a subject may move between two rows at half the frame per second. It scales with the time
# step, so that a low `--fps` does not make normal motion look like an error.
_CHANGES_SQL = """
WITH pixel_boxes AS (
    SELECT
        * EXCLUDE (rle, subjects),
        coalesce([subject.id FOR subject IN subjects], if(area > 0, [1], [])) AS ids,
        coalesce([subject.bbox FOR subject IN subjects], if(area > 0, [bbox], [])) AS boxes
    FROM _rows
), normalised_boxes AS (
    SELECT * REPLACE ([
        {
            x: (box.x + box.w / 2) / width, y: (box.y + box.h / 2) / height,
            w: box.w / width, h: box.h / height
        }
        FOR box IN boxes
    ] AS boxes)
    FROM pixel_boxes
), lagged_boxes AS (
    SELECT
        *,
        lag(ids) OVER frame_order AS previous_ids,
        lag(boxes) OVER frame_order AS previous_boxes,
        (time_s - lag(time_s) OVER frame_order) / 2 AS max_motion
    FROM normalised_boxes WINDOW frame_order AS (PARTITION BY video ORDER BY frame)
), box_pairs AS (
    SELECT *, [
        {src: previous_boxes[list_position(previous_ids, id)], dst: boxes[list_position(ids, id)]}
        FOR id IN list_distinct(previous_ids || ids)
    ] AS pairs
    FROM lagged_boxes
), scored_pairs AS (
    SELECT *, [
        CASE
            -- Positive if the centre moves by more than a quarter of the box plus max_motion.
            WHEN pair.src IS NOT NULL AND pair.dst IS NOT NULL THEN greatest(
                abs(pair.src.x - pair.dst.x) / (greatest(pair.src.w, pair.dst.w) / 4 + max_motion),
                abs(pair.src.y - pair.dst.y) / (greatest(pair.src.h, pair.dst.h) / 4 + max_motion)
            ) - 1
            -- The subject appears or disappears: 0.1 at the frame's border, and 1 elsewhere.
            WHEN greatest(
                abs(pair.src.x - 0.5) + pair.src.w / 2, abs(pair.src.y - 0.5) + pair.src.h / 2,
                abs(pair.dst.x - 0.5) + pair.dst.w / 2, abs(pair.dst.y - 0.5) + pair.dst.h / 2
            ) + max_motion >= 0.48 THEN 0.1
            ELSE 1
        END
        FOR pair IN pairs
    ] AS pair_doubts
    FROM box_pairs
)
SELECT
    *,
    least(1, 2 * greatest(least(presence, 1 - presence), 1 - score))::DOUBLE AS mask_doubt,
    if(cut, 0, least(1, greatest(0, list_max(pair_doubts)))) AS change_doubt
FROM scored_pairs
"""

_FRAME_DOUBTS_SQL = """
SELECT
    video, frame, time_s,
    round(greatest(mask_doubt, change_doubt), 4) AS doubt,
    round(mask_doubt, 4) AS mask_doubt,
    round(change_doubt, 4) AS change_doubt
FROM _changes
"""

_VIDEO_TOTALS_SQL = """
SELECT
    video,
    count(*) AS frames,
    max(time_s) - min(time_s) AS span_s,
    count(*) FILTER (cut) AS shots,
    avg((area > 0)::INTEGER) AS subject_share,
    max(presence) AS peak_presence,
    arg_max(frame, rank_score) AS best_frame,
    arg_max(time_s, rank_score) AS best_time_s,
    avg(mask_doubt) AS mask_doubt,
    sum(change_doubt) AS change_doubt
FROM (
    -- Rank by presence, score and size. The last term breaks ties in favour of the earliest frame.
    SELECT *, presence * score * sqrt(area / height / width) - frame * 1e-12 AS rank_score
    FROM _changes
)
GROUP BY video
"""

_STORED_VIDEO_TOTALS_SQL = "SELECT * EXCLUDE (subjects) FROM _statistics"

_VIDEOS_SQL = """
SELECT
    video,
    coalesce(status, if(starts_with(video, 'live://'), 'live', 'unfinished')) AS status,
    cause,
    coalesce(frames, 0) AS frames,
    coalesce(duration_s, span_s) AS duration_s,
    coalesce(shots, 0) AS shots,
    subject_share, peak_presence, best_frame, best_time_s,
    -- A change affects one row and is negligible in a mean over rows, so use a rate per second.
    round(1 - (1 - mask_doubt) * exp(-change_doubt / greatest(span_s, 1)), 4) AS doubt
FROM _inputs FULL JOIN _totals USING (video)
ORDER BY video
"""


def _prepend_ctes(query: str, **ctes: str) -> str:
    """Return `query` preceded by a WITH clause that defines each of `ctes` as `_<name>`."""
    definitions = ", ".join(f"_{name} AS NOT MATERIALIZED ({sql})" for name, sql in ctes.items())
    return f"WITH {definitions} {query}"


def _build_summary_query(
    query: str, stored_totals_sql: str, totals_sql: str, scan_rows: bool, **ctes: str
) -> str:
    scanned_totals_sql = _prepend_ctes(totals_sql, rows="FROM _unsummarised_rows", **ctes)
    return _prepend_ctes(
        query,
        totals=f"({stored_totals_sql}) UNION ALL BY NAME ({scanned_totals_sql})"
        if scan_rows
        else stored_totals_sql,
    )


def build_view_queries(*, scan_rows: bool) -> dict[str, str]:
    """Return the SQL of each view by name. If `scan_rows` is False, skip `_unsummarised_rows`."""
    return {
        "masks": _MASKS_SQL,
        "videos": _build_summary_query(
            _VIDEOS_SQL,
            _STORED_VIDEO_TOTALS_SQL,
            _VIDEO_TOTALS_SQL,
            scan_rows,
            changes=_CHANGES_SQL,
        ),
        "subject_masks": _prepend_ctes(_SUBJECT_MASKS_SQL, rows="FROM _stored_rows"),
        "subjects": _build_summary_query(
            _SUBJECTS_SQL,
            _STORED_SUBJECT_TOTALS_SQL,
            _SUBJECT_TOTALS_SQL,
            scan_rows,
            subject_masks=_SUBJECT_MASKS_SQL,
        ),
        "frame_doubts": _prepend_ctes(
            _FRAME_DOUBTS_SQL, rows="FROM _stored_rows", changes=_CHANGES_SQL
        ),
    }
