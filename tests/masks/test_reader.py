from pathlib import Path

import numpy as np
import pytest

from tests.clips import iter_numbered_frames, read_frame_number, write_video
from tests.tables import (
    METADATA,
    create_box_mask,
    create_mask_row,
    write_failure_record,
    write_video_masks,
)
from uvos_stream.errors import InputError, UsageError
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.writer import write_rows


@pytest.fixture
def table(tmp_path):
    write_video_masks(
        tmp_path / "out",
        write_video(tmp_path / "clip.mp4", iter_numbered_frames(40)),
        root=tmp_path,
    )
    return MaskTable(tmp_path / "out")


def test_pictures_yields_matching_mask_and_image_for_frame_range(table):
    results = list(table.pictures("clip.mp4", start=18, stop=23))
    assert [row.frame for row, _, _ in results] == [18, 19, 20, 21, 22]
    for row, mask, image in results:
        assert np.array_equal(mask, create_box_mask(row.frame, 64, 112))
        assert read_frame_number(image) == row.frame


def test_reader_opens_shards_lazily_and_reports_corrupt_shard(table):
    Path(get_shard_uri(table.uri, "clip.mp4", 20)).write_text("damaged")
    assert len(list(table.masks("clip.mp4", start=30))) == 10
    rows = table.rows("clip.mp4")
    assert [next(rows).frame for _ in range(20)] == list(range(20))
    with pytest.raises(InputError, match=r"20\.parquet is damaged"):
        next(rows)


def test_stem_resolves_to_video_only_if_unique(table):
    assert len(list(table.rows("clip"))) == 40
    write_failure_record(table.uri, "b/clip.mov", "it is empty")
    with pytest.raises(UsageError, match="several videos named clip"):
        MaskTable(table.uri).rows("clip")
    with pytest.raises(UsageError, match="no video other"):
        table.rows("other")


@pytest.mark.parametrize("name", ["missing", "clip.mp4", "."])
def test_mask_table_rejects_path_without_table(tmp_path, table, name):
    with pytest.raises(UsageError, match="is not a mask table"):
        MaskTable(tmp_path / name)


def test_mask_table_rejects_newer_format(tmp_path):
    write_rows(
        str(tmp_path),
        [create_mask_row("a", 0, create_box_mask(0, 8, 8))],
        METADATA | {"uvos.format": "3"},
    )
    with pytest.raises(UsageError, match="newer format 3"):
        MaskTable(tmp_path)
