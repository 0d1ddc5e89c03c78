import csv
import io
import json
import math
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tests.clips import iter_numbered_frames, write_video
from tests.tables import (
    METADATA,
    create_box_mask,
    create_mask_row,
    write_failure_record,
    write_video_masks,
)
from uvos_stream.cli.query import query_table
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import ROW_SCHEMA
from uvos_stream.masks.writer import write_rows


def create_transient_mask(frame, height, width):
    """Return a mask that is non-empty in frames 6 to 11, and largest in frame 8."""
    mask = create_box_mask(frame, height, width) & (6 <= frame < 12)
    mask[-5:] = frame == 8
    return mask


@pytest.fixture
def table_uri(tmp_path):
    video_path = write_video(tmp_path / "it's.mp4", iter_numbered_frames(24, cuts=[15]))
    write_video_masks(tmp_path / "out", video_path, create_transient_mask, root=tmp_path)
    empty_video_path = shutil.copy(video_path, tmp_path / "=empty.mp4")
    write_video_masks(
        tmp_path / "out",
        empty_video_path,
        lambda *args: create_box_mask(*args) & False,
        root=tmp_path,
    )
    write_failure_record(tmp_path / "out", "lost.mp4", "no such file")
    return str(tmp_path / "out")


def run_query(table_uri, sql):
    return MaskTable(table_uri).query(sql).to_pylist()


def run_query_command(table_uri, sql, output_format):
    arguments = [table_uri, sql, "--format", output_format]
    return CliRunner().invoke(query_table, arguments, catch_exceptions=False).stdout


def test_videos_view_summarises_every_input(table_uri):
    empty_video, subject_video, failed_video = run_query(table_uri, "FROM videos")
    assert subject_video == pytest.approx(
        {
            "video": "it's.mp4",
            "status": "done",
            "cause": None,
            "frames": 24,
            "duration_s": 23 / 24,
            "shots": 2,
            "subject_share": 0.25,
            "peak_presence": 0.99,
            "best_frame": 8,
            "best_time_s": 8 / 24,
            # The subject appears and disappears away from the border, within one second.
            "doubt": 1 - (1 - 0.04) * math.exp(-2),
        },
        abs=1e-4,
    )
    assert (empty_video["subject_share"], empty_video["best_frame"]) == (0, None)
    assert (failed_video["status"], failed_video["cause"], failed_video["frames"]) == (
        "failed",
        "no such file",
        0,
    )


@pytest.mark.parametrize("directory_name", ["plain", "video=a", "it's [1] *"])
def test_masks_view_matches_parquet_rows_for_any_directory_name(
    table_uri, tmp_path, directory_name
):
    moved_uri = shutil.move(table_uri, tmp_path / directory_name)
    assert run_query(moved_uri, "FROM masks ORDER BY video, frame") == sorted(
        pq.read_table(moved_uri, partitioning=None).to_pylist(),
        key=lambda row: (row["video"], row["frame"]),
    )


def test_query_supports_table_with_only_failed_inputs(tmp_path):
    write_failure_record(tmp_path, "lost.mp4", "no such file")
    assert run_query(tmp_path, "SELECT count(*) AS row_count FROM masks") == [{"row_count": 0}]
    assert run_query(tmp_path, "SELECT video FROM videos") == [{"video": "lost.mp4"}]


def test_query_supports_mixed_live_and_batch_rows(table_uri):
    live_row = create_mask_row("live://a/1", 0, create_box_mask(0, 8, 8))
    write_rows(table_uri, [live_row], METADATA, [datetime(2030, 1, 2, tzinfo=UTC)])
    assert MaskTable(table_uri).query("FROM masks").column_names == ROW_SCHEMA.names
    assert run_query(table_uri, "SELECT video FROM videos WHERE status = 'live'") == [
        {"video": live_row.video}
    ]
    output = run_query_command(
        table_uri, "SELECT wall_time FROM masks WHERE wall_time IS NOT NULL", "json"
    )
    assert [row["wall_time"][:7] for row in json.loads(output)] == ["2030-01"]


def test_video_filter_skips_shards_of_other_videos(table_uri):
    Path(get_shard_uri(table_uri, "it's.mp4", 10)).write_text("damaged")
    assert len(run_query(table_uri, "FROM masks m WHERE area = 0 AND m.video = '=empty.mp4'")) == 24
    assert run_query(table_uri, "SELECT frames FROM videos WHERE video = '=empty.mp4'") == [
        {"frames": 24}
    ]
    with pytest.raises(UvosError, match=r"10\.parquet") as exc_info:
        run_query(table_uri, "SELECT sum(area) FROM masks")
    assert exc_info.value.exit_code == 1


def test_area_query_does_not_read_rle_columns(table_uri):
    expected = run_query(table_uri, "SELECT count(*) FROM masks WHERE area > 0")
    for path in Path(table_uri).glob("v-*/*.parquet"):
        columns = pq.read_metadata(path).row_group(0).to_dict()["columns"]
        for rle_column in (
            column for column in columns if column["path_in_schema"].endswith("rle")
        ):
            with path.open("r+b") as file:
                file.seek(rle_column["data_page_offset"])
                file.write(b"\xff" * rle_column["total_compressed_size"])
    assert run_query(table_uri, "SELECT sum(frames) AS total FROM videos") == [{"total": 48}]
    assert run_query(table_uri, "SELECT count(*) FROM masks WHERE area > 0") == expected
    with pytest.raises(UvosError):
        run_query(table_uri, "SELECT rle FROM masks")


@pytest.mark.parametrize(
    ("sql", "expected_row_count"),
    [
        ("FROM masks WHERE video = 'it''s.mp4' OR frame = 0", 25),
        ("FROM masks WHERE video = '=empty.mp4' AND area < (SELECT max(area) FROM masks)", 24),
        ("FROM masks a JOIN masks b USING (frame) WHERE a.video = '=empty.mp4'", 48),
        ("FROM (SELECT 'x' AS video FROM masks) WHERE video = 'x'", 48),
        ("FROM videos AS v(name, video) WHERE video = 'done'", 2),
        ("FROM masks WHERE video = 'IT''S.mp4' COLLATE nocase", 24),
        ("FROM masks WHERE video = 'none'", 0),
    ],
)
def test_video_filter_pushdown_does_not_change_results(table_uri, sql, expected_row_count):
    assert len(run_query(table_uri, sql)) == expected_row_count


@pytest.mark.parametrize(
    "sql", ["SELECT size FROM masks", "SELEC 1", "SELECT video::INT FROM masks"]
)
def test_invalid_sql_reports_duckdb_error_and_view_columns(table_uri, sql):
    with pytest.raises(UsageError, match=r"(?s) Error: .*masks: video, frame.*videos: video, stat"):
        run_query_command(table_uri, sql, "json")


def test_json_output_is_a_valid_array_of_objects(table_uri):
    sql = 'SELECT bbox, score, \'nan\'::FLOAT AS "a""b" FROM masks WHERE frame = 6 ORDER BY video'
    assert json.loads(run_query_command(table_uri, sql, "json")) == [
        {"bbox": None, "score": None, 'a"b': None},
        {"bbox": {"x": 20, "y": 21, "w": 42, "h": 27}, "score": 0.95, 'a"b': None},
    ]
    assert json.loads(run_query_command(table_uri, "FROM masks LIMIT 0", "json")) == []
    assert len(json.loads(run_query_command(table_uri, "DESCRIBE masks", "json"))) == len(
        ROW_SCHEMA
    )


def test_csv_output_escapes_formulas_and_table_output_prints_names_verbatim(table_uri):
    sql = "SELECT video, -frames AS negated, '=1' AS rle FROM videos LIMIT 1"
    rows = list(csv.reader(io.StringIO(run_query_command(table_uri, sql, "csv"))))
    assert rows == [["video", "negated", "rle"], ["'=empty.mp4", "-24", "=1"]]
    assert "it's.mp4" in run_query_command(table_uri, "FROM videos", "table")
