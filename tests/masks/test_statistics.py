"""`videos` and `subjects` return the same results from stored statistics, without reading rows."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.masks.test_format_1 import FORMAT_1_SHOTS_TABLE, FORMAT_1_TABLE
from tests.masks.test_format_2 import FORMAT_2_TABLE
from tests.tables import METADATA, create_mask_row, upload_table, write_video_record
from uvos_stream.cli.compact import compact_table
from uvos_stream.errors import UvosError
from uvos_stream.hints import Hint
from uvos_stream.masks.layout import get_shard_uri, iter_shards
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import ShardPlan, VideoRecord
from uvos_stream.masks.statistics import backfill_statistics, bundle_statistics, store_statistics
from uvos_stream.masks.writer import write_rows
from uvos_stream.storage import files
from uvos_stream.video.fingerprint import Fingerprint

PLAN = ShardPlan("", Fingerprint(1, 1, "digest", "version"), (0, 1), (0,), 1)


def generate_random_rows(video, seed, row_count=30):
    """Return rows with cuts, time gaps, and up to 3 subjects that move, appear and disappear."""
    rng = np.random.default_rng(seed)
    rows = []
    time_s = 0.0
    left_edges = rng.integers(0, 60, 3)
    is_visible = rng.random(3) < 0.5
    for frame in range(row_count):
        id_map = np.zeros((40, 64), int)
        left_edges = np.clip(left_edges + rng.choice([0, 1, -1, 3, -4, 30], 3), 0, 60)
        is_visible ^= rng.random(3) < 0.2 * (seed % 4)
        for index in np.flatnonzero(is_visible):
            id_map[
                4 + 12 * index : 8 + 12 * index + frame % 3,
                left_edges[index] : left_edges[index] + 8,
            ] = index + 1
        time_s += rng.choice([0.04, 0.04, 0.5])
        fields = {"presence": rng.random(), "cut": rng.random() < 0.1}
        row = create_mask_row(video, 2 * frame, id_map, time_s=time_s, score=rng.random(), **fields)
        labels = [None, "owl", "it's é"]
        subjects = (replace(subject, label=labels[rng.integers(3)]) for subject in row.subjects)
        rows.append(replace(row, subjects=tuple(subjects)))
    return rows


def write_finished_video(table_uri, rows, shard_size=7, plan=PLAN):
    for start in range(0, len(rows), shard_size):
        write_rows(str(table_uri), rows[start : start + shard_size], METADATA)
    write_video_record(
        table_uri, record := VideoRecord(rows[0].video, "/a", None, "done", plan=plan)
    )
    return record


def query_summaries(table_uri, where_clause=""):
    table = MaskTable(table_uri)
    return [table.query(f"FROM {view} {where_clause}") for view in ("videos", "subjects")]


def assert_summaries_equal(actual, expected):
    for actual_table, expected_table in zip(actual, expected, strict=True):
        assert actual_table.schema == expected_table.schema
        assert actual_table.to_pylist() == [
            pytest.approx(row) for row in expected_table.to_pylist()
        ]


def corrupt_shards(table_uri, *videos):
    """Overwrite each shard of `videos` with unreadable data of the same size."""
    for video in videos:
        for _, _, file_info in iter_shards(str(table_uri), video):
            files.write_bytes(file_info.uri, b"x" * file_info.size)


def test_stored_statistics_match_row_scan_for_any_shard_size(tmp_path):
    videos = [f"it's {seed} é" for seed in range(16)]
    for seed, video in enumerate(videos):
        write_finished_video(
            tmp_path,
            generate_random_rows(video, seed, 1 + 5 * seed % 31),
            shard_size=(1, 4, 50)[seed % 3],
        )
    expected = query_summaries(tmp_path)
    assert backfill_statistics(str(tmp_path)) == (16, [])
    corrupt_shards(tmp_path, *videos)
    assert_summaries_equal(query_summaries(tmp_path), expected)
    assert len(set(expected[0]["doubt"])) == 16
    with pytest.raises(UvosError, match="parquet"):
        MaskTable(tmp_path).query("SELECT sum(area) FROM masks")


@pytest.mark.parametrize(
    "fixture_path",
    [FORMAT_1_TABLE, FORMAT_1_SHOTS_TABLE, FORMAT_2_TABLE],
    ids=lambda path: path.name,
)
def test_compact_backfills_statistics_without_changing_query_results(tmp_path, fixture_path):
    table_path = shutil.copytree(fixture_path, tmp_path / "out")
    assert "statistics of 1 video." in CliRunner().invoke(compact_table, [str(table_path)]).stdout
    assert CliRunner().invoke(compact_table, [str(table_path)]).stdout == "Nothing to do.\n"
    corrupt_shards(table_path, "cockatoo.mp4", "shots.mp4")
    assert_summaries_equal(query_summaries(table_path), query_summaries(fixture_path))


def test_statistics_stay_valid_in_bucket_copy_with_unsummarised_videos(tmp_path, bucket):
    record_a, record_b, _ = (
        write_finished_video(tmp_path, generate_random_rows(video, seed))
        for seed, video in enumerate("abc", 1)
    )
    expected = query_summaries(tmp_path)
    expected_for_a = query_summaries(tmp_path, "WHERE video = 'a'")
    store_statistics(str(tmp_path), record_a)
    bundle_statistics(str(tmp_path))
    upload_table(tmp_path, bucket)
    store_statistics(bucket, record_b)
    corrupt_shards(bucket, "a", "b")
    assert_summaries_equal(query_summaries(bucket), expected)
    assert_summaries_equal(query_summaries(bucket, "WHERE video = 'a'"), expected_for_a)


def test_statistics_are_invalidated_by_changed_shard_or_plan(tmp_path):
    def create_labelled_row(label):
        row = create_mask_row("a", 0, np.ones((2, 2), bool))
        return replace(row, subjects=(replace(row.subjects[0], label=label),))

    def query_subjects():
        sql = "SELECT frames, label FROM subjects WHERE video <> 'b'"
        return [tuple(subject.values()) for subject in table.query(sql).to_pylist()]

    table_uri = str(tmp_path)
    write_finished_video(table_uri, generate_random_rows("b", 0, 2))
    write_finished_video(
        table_uri,
        [create_labelled_row("cat"), replace(create_labelled_row("cat"), frame=1)],
        shard_size=1,
    )
    table = MaskTable(table_uri)
    original_size = Path(get_shard_uri(table_uri, "a", 0)).stat().st_size
    backfill_statistics(table_uri)
    assert query_subjects() == [(2, "cat")]
    files.delete_file(get_shard_uri(table_uri, "a", 1))
    assert query_subjects() == [(1, "cat")]
    backfill_statistics(table_uri)
    write_finished_video(
        table_uri,
        [create_labelled_row("dog")],
        plan=replace(PLAN, hints=(Hint(id=1, label="dog"),)),
    )
    assert Path(get_shard_uri(table_uri, "a", 0)).stat().st_size == original_size
    assert query_subjects() == [(1, "dog")]


def test_corrupt_statistics_are_ignored_and_corrupt_shard_is_reported(tmp_path, caplog):
    table_uri = str(tmp_path)
    record_a, _ = (
        write_finished_video(table_uri, generate_random_rows(video, 1, 9)) for video in "ab"
    )
    expected = query_summaries(table_uri)
    backfill_statistics(table_uri)
    for path in [tmp_path / "_uvos/statistics.json", *tmp_path.glob("_uvos/statistics/*")]:
        path.write_bytes(path.read_bytes()[:40])
    assert_summaries_equal(query_summaries(table_uri), expected)
    corrupt_shards(table_uri, "a")
    store_statistics(table_uri, record_a)
    assert "Cannot store the statistics of a" in caplog.text
    stored_count, [error_message] = backfill_statistics(table_uri)
    assert (stored_count, "000000000.parquet is damaged" in error_message) == (1, True)
