"""Backward compatibility with tables that version 0.1.0 wrote. Never regenerate these fixtures.

The first was created from the sample clip and an empty file, empty.mp4, in /tmp/clips:

uvos segment /tmp/clips --root /tmp/clips --out table-format-1 --fps 1 --end 6 --set shard.frames=4

The second was created from shots.mp4 in that directory, which has six frames of the sample clip,
six blank frames, and the first six frames again:

uvos segment /tmp/clips --root /tmp/clips --out table-format-1-shots --set shard.frames=5
uvos serve --out table-format-1-shots & uvos stream /tmp/clips/shots.mp4
"""

import shutil
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.clips import SAMPLE_CLIP
from tests.live.helpers import create_jpeg, receive_reply, run_server
from tests.tables import upload_table
from uvos_stream.export.run import export
from uvos_stream.live.recording.recorder import Recorder
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import encode_record

FORMAT_1_TABLE = Path(__file__).parents[1] / "fixtures" / "table-format-1"
FORMAT_1_SHOTS_TABLE = FORMAT_1_TABLE.with_name("table-format-1-shots")
LIVE_VIDEO = "live://shots/20270104T224217Z-32abe265"
EXPECTED_IDS = [[1]] * 6 + [[]] * 6 + [[2]] * 6
EXPECTED_AREAS = {0: 171291, 20: 346658, 40: 355877, 60: 572950, 80: 706093, 100: 751661}


def test_format_1_masks_decode_to_expected_areas():
    assert {
        row.frame: mask.sum() for row, mask in MaskTable(FORMAT_1_TABLE).masks("cockatoo.mp4")
    } == EXPECTED_AREAS


def test_videos_view_reads_format_1_records():
    videos = MaskTable(FORMAT_1_TABLE).query(
        "SELECT video, status, cause, frames, duration_s FROM videos"
    )
    assert [tuple(video.values()) for video in videos.to_pylist()] == [
        ("cockatoo.mp4", "done", None, 6, 14),
        ("empty.mp4", "failed", "the file is empty", 0, None),
    ]


def test_format_1_records_round_trip_byte_for_byte():
    table = MaskTable(FORMAT_1_TABLE)
    assert encode_record(table.job_record) == (FORMAT_1_TABLE / "_uvos/job.json").read_bytes()
    for key, record in table.records.items():
        assert encode_record(record) == (FORMAT_1_TABLE / f"_uvos/videos/{key}.json").read_bytes()


def test_format_1_fingerprint_matches_unchanged_input(tmp_path):
    result = export(
        FORMAT_1_TABLE, "overlay", tmp_path, root=SAMPLE_CLIP.parent, where="frame = 20"
    )
    assert (result.videos, result.failures) == (1, [])


@pytest.fixture
def table_uri(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return str(shutil.copytree(FORMAT_1_SHOTS_TABLE, tmp_path / "shots"))


def read_subject_ids(table, video, **frame_range):
    return [[subject.id for subject in row.subjects] for row in table.rows(video, **frame_range)]


@pytest.mark.parametrize("video", ["shots.mp4", LIVE_VIDEO])
def test_format_1_has_one_subject_per_nonempty_shot(video):
    table = MaskTable(FORMAT_1_SHOTS_TABLE)
    assert read_subject_ids(table, video, start=16) == EXPECTED_IDS[16:]
    assert read_subject_ids(table, video) == EXPECTED_IDS
    rows = list(table.rows(video))
    assert all((row.subjects[0].mask() == row.mask()).all() for row in rows if row.area)
    masks = table.query(f"SELECT subjects FROM masks WHERE video = '{video}' ORDER BY frame")
    assert masks["subjects"].to_pylist() == [row.to_dict()["subjects"] for row in rows]
    subject_masks = table.query(
        f"SELECT id, rle FROM subject_masks WHERE video = '{video}' AND frame = 17"
    )
    assert subject_masks.to_pylist() == [{"id": 2, "rle": rows[17].rle}]


def test_subjects_view_reads_format_1_from_bucket(bucket):
    upload_table(FORMAT_1_SHOTS_TABLE, bucket)
    subjects = MaskTable(bucket).query("SELECT id, first_frame, frames FROM subjects").to_pylist()
    assert [tuple(subject.values()) for subject in subjects] == [(1, 0, 6), (2, 12, 6)] * 2


@pytest.mark.parametrize("has_job_record", [True, False])
def test_live_server_appends_to_format_1_table(table_uri, has_job_record):
    if not has_job_record:
        shutil.rmtree(f"{table_uri}/_uvos")
    with (
        run_server({"record.out": table_uri}) as server,
        server.open_socket("/v1/stream?name=z") as socket,
    ):
        socket.send(create_jpeg(1))
        new_video = receive_reply(socket)["video"]
    table = MaskTable(table_uri)
    assert [read_subject_ids(table, video) for video in table.videos()] == [
        EXPECTED_IDS,
        [[1]],
        EXPECTED_IDS,
    ]
    result = table.query("SELECT video, id, status FROM subjects JOIN videos USING (video)")
    assert sorted(zip(*result.to_pydict().values(), strict=True))[:3] == [
        (LIVE_VIDEO, 1, "live"),
        (LIVE_VIDEO, 2, "live"),
        (new_video, 1, "live"),
    ]
    assert export(table_uri, "report", f"{table_uri}.html").videos == 3
    polars_rows = pl.scan_parquet(f"{table_uri}/*/*.parquet", extra_columns="ignore")
    assert len(polars_rows.select("area").collect()) == pq.read_table(table_uri).num_rows == 37


def test_spooled_format_1_rows_keep_their_shot_ids(table_uri):
    table = MaskTable(table_uri)
    last_shard_path = max(Path(table_uri).glob("v-2027*/*.parquet"))
    shard_rows = pq.read_table(last_shard_path)
    metadata = {key.decode(): value.decode() for key, value in shard_rows.schema.metadata.items()}
    last_shard_path.unlink()
    assert read_subject_ids(table, LIVE_VIDEO) == EXPECTED_IDS[:4]
    with Recorder(table_uri) as recorder:
        for row in shard_rows.to_pylist():
            recorder.add_row(row | {"wall_time": row["wall_time"].isoformat()}, metadata)
    assert read_subject_ids(table, LIVE_VIDEO) == EXPECTED_IDS
