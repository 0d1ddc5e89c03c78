"""Tests of a table's video keys, shard files and records."""

import re
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from uvos_stream.masks import records
from uvos_stream.masks.layout import compute_video_key, iter_shards
from uvos_stream.masks.records import VideoRecord
from uvos_stream.masks.row import ROW_SCHEMA, BoxXYWH, MaskRow, Subject
from uvos_stream.masks.writer import build_file_metadata, write_rows
from uvos_stream.storage import files


def create_row(frame, video="/a.mp4"):
    mask_fields = "013", 1, BoxXYWH(0, 0, 1, 1), 0.5
    subject = Subject(3, *mask_fields, "owl", 2, 2)
    return MaskRow(video, frame, frame, 0.5, 2, 2, *mask_fields, 1, False, (subject,))


@pytest.mark.parametrize("video", ["../..", ".", "a=1.mp4", "鳥 #1 [%].MOV", "x" * 300, "_a\n.mp4"])
def test_video_key_is_path_safe_and_readable_by_arrow(tmp_path, video):
    assert re.fullmatch(r"v-[\w-]{17,80}", compute_video_key(video), re.ASCII)
    write_rows(str(tmp_path), [create_row(7, video)], {})
    assert pq.read_table(tmp_path).schema == ROW_SCHEMA
    assert [shard[:2] for shard in iter_shards(str(tmp_path))] == [(compute_video_key(video), 7)]


def test_videos_with_same_stem_have_distinct_keys():
    videos = "a/clip.mp4", "b/clip.mp4", "a/clip.mov"
    assert len({compute_video_key(video) for video in videos}) == 3


def test_shards_round_trip_in_frame_order_with_metadata(tmp_path):
    for frame in (100, 9, 20):
        uri = write_rows(
            str(tmp_path), [create_row(frame)], build_file_metadata("abc", {"preset": "fast"})
        )
    rows = map(MaskRow.from_dict, pq.read_table(tmp_path).to_pylist())
    assert list(rows) == [create_row(9), create_row(20), create_row(100)]
    assert pq.read_metadata(uri).metadata[b"uvos.model"] == b"abc"


def test_write_rows_stores_wall_time(tmp_path):
    now = datetime.now(UTC)
    write_rows(str(tmp_path), [create_row(0)], {}, [now])
    assert pq.read_table(tmp_path)["wall_time"].to_pylist() == [now]


def test_read_records_fetches_only_records_changed_since_bundling(tmp_path, monkeypatch):
    table_uri = str(tmp_path)

    def write_record(video, status):
        record = VideoRecord(video, f"/{video}", None, status)
        files.write_bytes(records.get_record_uri(table_uri, video), records.encode_record(record))

    for video in "abc":
        write_record(video, "failed")
    records.read_records(table_uri, update_bundle=True)
    write_record("b", "done")
    files.delete_file(records.get_record_uri(table_uri, "c"))
    requested_uris = []
    read_bytes = files.read_bytes
    monkeypatch.setattr(
        files, "read_bytes", lambda uri: requested_uris.append(uri) or read_bytes(uri)
    )
    actual = records.read_records(table_uri).values()
    assert [(record.video, record.status) for record in actual] == [("a", "failed"), ("b", "done")]
    assert requested_uris[1:] == [records.get_record_uri(table_uri, "b")]
