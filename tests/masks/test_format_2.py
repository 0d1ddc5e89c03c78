"""Backward compatibility with a table of format 2. Never regenerate this fixture.

It was created from the shots.mp4 that test_format_1.py describes, in /tmp/clips:

uvos segment /tmp/clips --root /tmp/clips --out table-format-2 --set shard.frames=10
uvos serve --out table-format-2 & uvos stream /tmp/clips/shots.mp4
"""

from collections import Counter
from pathlib import Path

from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import encode_record

FORMAT_2_TABLE = Path(__file__).parents[1] / "fixtures" / "table-format-2"
LIVE_VIDEO = "live://shots/20270104T224944Z-23e1e5d7"
EXPECTED_AREAS = {
    (LIVE_VIDEO, 1): 18716,
    (LIVE_VIDEO, 2): 18220,
    ("shots.mp4", 1): 18116,
    ("shots.mp4", 2): 18400,
}


def test_format_2_subject_masks_decode_to_expected_areas():
    table = MaskTable(FORMAT_2_TABLE)
    areas = Counter()
    for row in (row for video in table.videos() for row in table.rows(video)):
        areas.update({(row.video, subject.id): subject.mask().sum() for subject in row.subjects})
    assert areas == EXPECTED_AREAS


def test_subject_masks_view_reads_format_2():
    result = MaskTable(FORMAT_2_TABLE).query(
        "SELECT video, id, sum(area) AS total_area FROM subject_masks GROUP BY ALL"
    )
    assert {
        (row["video"], row["id"]): row["total_area"] for row in result.to_pylist()
    } == EXPECTED_AREAS


def test_format_2_records_round_trip_byte_for_byte():
    table = MaskTable(FORMAT_2_TABLE)
    [(key, record)] = table.records.items()
    assert encode_record(table.job_record) == (FORMAT_2_TABLE / "_uvos/job.json").read_bytes()
    assert encode_record(record) == (FORMAT_2_TABLE / f"_uvos/videos/{key}.json").read_bytes()
