import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from tests.tables import METADATA, create_mask_row
from uvos_stream.cli.query import query_table
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.writer import write_rows


def create_id_map(left_edges):
    """Return a 100x100 id map with a box of width 10 for each id and x in `left_edges`."""
    id_map = np.zeros((100, 100), int)
    for subject_id, left in left_edges.items():
        id_map[40:60, left : left + 10] = subject_id
    return id_map


def write_video_rows(table_uri, video, frames, frame_rate=24, cuts=(0,), **row_fields):
    rows = [
        create_mask_row(
            video,
            index,
            create_id_map(left_edges),
            time_s=index / frame_rate,
            cut=index in cuts,
            **row_fields,
        )
        for index, left_edges in enumerate(frames)
    ]
    for start in range(0, len(rows), 2):
        write_rows(str(table_uri), rows[start : start + 2], METADATA)
    return rows


def run_query(table_uri, sql):
    return [tuple(row.values()) for row in MaskTable(table_uri).query(sql).to_pylist()]


@pytest.mark.parametrize("storage_fixture", ["tmp_path", "bucket"])
def test_subjects_round_trip_through_reader_and_subject_masks_view(request, storage_fixture):
    table_uri = request.getfixturevalue(storage_fixture)
    rng = np.random.default_rng(0)
    frames = [
        {subject_id: rng.integers(90) for subject_id in range(1, 1 + index % 4)}
        for index in range(9)
    ]
    rows = write_video_rows(table_uri, "a", frames)
    assert list(MaskTable(table_uri).rows("a")) == [
        replace(
            row,
            score=pytest.approx(row.score),
            presence=pytest.approx(row.presence),
            subjects=tuple(replace(subject, score=pytest.approx(0.95)) for subject in row.subjects),
        )
        for row in rows
    ]
    assert all((row.id_map() == create_id_map(frames[row.frame])).all() for row in rows)
    assert run_query(
        table_uri, "SELECT frame, id, rle, area, bbox.x FROM subject_masks ORDER BY ALL"
    ) == [
        (row.frame, subject.id, subject.rle, subject.area, subject.bbox.x)
        for row in rows
        for subject in row.subjects
    ]


def test_subjects_view_summarises_each_subject(tmp_path):
    rows = write_video_rows(
        tmp_path, "a", [{}, {1: 95}, {1: 80, 2: 0}, {2: 0}, {1: 94}], frame_rate=2
    )
    write_video_rows(tmp_path, "b", [{1: 0}])
    labelled_subjects = tuple(replace(subject, label="=owl") for subject in rows[3].subjects)
    write_rows(str(tmp_path), [rows[2], replace(rows[3], subjects=labelled_subjects)], METADATA)
    sql = "SELECT video, id, label, start_s, end_s, frames, best_frame FROM subjects"
    output = CliRunner().invoke(query_table, [str(tmp_path), sql, "--format=json"]).stdout
    assert [tuple(subject.values()) for subject in json.loads(output)] == [
        ("a", 1, None, 0.5, 2, 3, 2),
        ("a", 2, "=owl", 1, 1.5, 2, 2),
        ("b", 1, None, 0, 0, 1, 0),
    ]
    assert "'=owl" in CliRunner().invoke(query_table, [str(tmp_path), sql, "--format=csv"]).stdout


TWO_SUBJECTS = {1: 30, 2: 60}


@pytest.mark.parametrize(
    ("new_edges", "options", "expected"),
    [
        ({1: 32, 2: 58}, {}, 0),
        ({3: 45}, {"cuts": (0, 2)}, 0),
        (TWO_SUBJECTS | {3: 0}, {}, 0.1),
        (TWO_SUBJECTS | {3: 45}, {}, 1),
        ({1: 30}, {}, 1),
        ({}, {}, 1),
        ({1: 60, 2: 30}, {}, 1),
        ({1: 30, 3: 60}, {}, 1),
        ({1: 45, 2: 75}, {}, 1),
        ({1: 45, 2: 75}, {"frame_rate": 2}, 0),
        (TWO_SUBJECTS | {3: 15}, {}, 1),
        (TWO_SUBJECTS | {3: 15}, {"frame_rate": 2}, 0.1),
    ],
)
def test_change_doubt_is_nonzero_only_at_implausible_change(tmp_path, new_edges, options, expected):
    write_video_rows(
        tmp_path, "a", [TWO_SUBJECTS, TWO_SUBJECTS, new_edges, new_edges], **{"cuts": ()} | options
    )
    actual = run_query(tmp_path, "SELECT change_doubt FROM frame_doubts ORDER BY frame")
    assert actual == [(0,), (0,), (expected,), (0,)]


def test_video_doubt_increases_with_abrupt_changes_and_low_scores(tmp_path):
    for video, final_edges, score in [
        ("static", TWO_SUBJECTS, 0.95),
        ("border_entry", TWO_SUBJECTS | {3: 90}, 0.95),
        ("id_swap", {1: 60, 2: 30}, 0.95),
        ("low_score", TWO_SUBJECTS, 0.55),
    ]:
        write_video_rows(
            tmp_path, video, [TWO_SUBJECTS] * 5 + [final_edges], frame_rate=24, score=score
        )
    videos, doubts = zip(
        *run_query(tmp_path, "SELECT video, doubt FROM videos ORDER BY 2"), strict=True
    )
    assert videos == ("static", "border_entry", "id_swap", "low_score")
    assert doubts[0] == pytest.approx(0.1)
    assert len(set(doubts)) == 4
