"""Readers see each row exactly once, even if `uvos compact` is interrupted or runs concurrently."""

import json
import random
import shutil
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tests.masks.test_format_1 import FORMAT_1_SHOTS_TABLE
from tests.masks.test_format_2 import FORMAT_2_TABLE
from tests.tables import METADATA, create_mask_row, upload_table
from uvos_stream.cli import compact, query
from uvos_stream.errors import UvosError
from uvos_stream.export import run
from uvos_stream.live.recording.recorder import Recorder
from uvos_stream.masks import query_output
from uvos_stream.masks.compaction import merge_recordings
from uvos_stream.masks.layout import get_shard_uri, iter_shard_files, iter_shards
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.writer import write_rows
from uvos_stream.review.playback import Playback
from uvos_stream.storage import disk, files

VIDEO = "live://door/20300101T005900Z-0123abcd"
START_TIME = datetime(2030, 1, 1, 0, 59, tzinfo=UTC)


@pytest.fixture(params=["tmp_path", "bucket"])
def table_uri(request):
    return str(request.getfixturevalue(request.param))


def write_recording(table_uri, frames, shard_size=2, interval_s=10):
    """Write `frames` as live shards. With the default `interval_s`, frame 6 starts a new hour."""
    for start in frames[::shard_size]:
        shard_frames = range(start, min(start + shard_size, frames.stop))
        rows = [create_mask_row(VIDEO, frame, np.eye(4, dtype=bool)) for frame in shard_frames]
        write_rows(
            table_uri,
            rows,
            METADATA,
            [START_TIME + timedelta(seconds=interval_s * frame) for frame in shard_frames],
        )


def list_shard_stems(table_uri):
    return [
        shard.file_info.uri.rpartition("/")[2].removesuffix(".parquet")
        for shard in iter_shard_files(table_uri)
    ]


def read_frame_indices(table_uri):
    return [row.frame for row in MaskTable(table_uri).rows(VIDEO)]


def query_frame_indices(table_uri):
    return MaskTable(table_uri).query("SELECT frame FROM masks ORDER BY frame")["frame"].to_pylist()


class SimulatedCrashError(Exception):
    pass


@contextmanager
def intercept_mutations(callback):
    """Call `callback` before each write or deletion, with the index of that operation."""
    counter = count()

    def wrap_operation(operation):
        return lambda *args: (callback(next(counter)), operation(*args))[1]

    wrappers = {
        name: wrap_operation(getattr(files, name))
        for name in ("write_bytes", "create_file", "delete_file")
    }
    with patch.dict(vars(files), wrappers):
        yield


def run_interrupted_compaction(table_uri, crash_step):
    def simulate_crash(step):
        if step >= crash_step:
            raise SimulatedCrashError

    with intercept_mutations(simulate_crash), suppress(SimulatedCrashError):
        merge_recordings(table_uri)


@contextmanager
def inject_compaction(module, function_name, table_uri, call_index=0):
    """Run a full compaction immediately before call `call_index` of `module.<function_name>`."""
    function = getattr(module, function_name)
    counter = count()

    def call_after_compaction(*args, **kwargs):
        if next(counter) == call_index:
            assert merge_recordings(table_uri).deleted_count
        return function(*args, **kwargs)

    with patch.object(module, function_name, call_after_compaction):
        yield
    assert next(counter) > call_index


@pytest.mark.parametrize("crash_step", range(10))
def test_interrupted_compaction_preserves_rows_and_completes_on_rerun(table_uri, crash_step):
    write_recording(table_uri, range(10))
    run_interrupted_compaction(table_uri, crash_step)
    # Only the last `crash_step` lets the compaction finish, so the parameters cover every step.
    assert (len(list_shard_stems(table_uri)) == 2) == (crash_step == 9)
    assert read_frame_indices(table_uri) == query_frame_indices(table_uri) == list(range(10))
    write_recording(table_uri, range(10, 12))
    assert not merge_recordings(table_uri).error_messages
    assert list_shard_stems(table_uri) == ["000000000-000000004", "000000006-000000010"]
    assert read_frame_indices(table_uri) == list(range(12))


@pytest.mark.parametrize("race_step", range(9))
def test_concurrent_compactions_preserve_each_row_once(tmp_path, race_step):
    def run_concurrent_compaction(step):
        if step == race_step:
            write_recording(table_uri, range(10, 12))
            assert not merge_recordings(table_uri).error_messages

    write_recording(table_uri := str(tmp_path), range(10))
    with intercept_mutations(run_concurrent_compaction):
        assert not merge_recordings(table_uri).error_messages
    assert read_frame_indices(table_uri) == list(range(12))
    merge_recordings(table_uri)
    assert pq.read_table(table_uri)["frame"].to_pylist() == list(range(12))


@pytest.mark.parametrize("seed", range(4))
def test_random_appends_rewrites_and_crashes_preserve_each_row_once(tmp_path, seed):
    rng = random.Random(seed)
    table_uri = str(tmp_path)
    row_count = 0
    for _ in range(8):
        write_recording(
            table_uri,
            range(row_count, row_count := row_count + 2 * rng.randint(1, 3)),
            interval_s=400,
        )
        # Rewrite an earlier shard, as the replay of a crashed recorder's spool does.
        replay_start = 2 * rng.randrange(row_count // 2)
        write_recording(table_uri, range(replay_start, replay_start + 2), interval_s=400)
        run_interrupted_compaction(table_uri, rng.randrange(8))
        assert read_frame_indices(table_uri) == list(range(row_count))
    assert not merge_recordings(table_uri).error_messages
    assert pq.read_table(table_uri)["frame"].to_pylist() == list(range(row_count))


def test_open_reader_resumes_in_merged_file(table_uri):
    write_recording(table_uri, range(10))
    rows = MaskTable(table_uri).rows(VIDEO, start=1)
    playback = Playback(MaskTable(table_uri), VIDEO)
    initial_frames = [next(rows).frame, next(rows).frame]
    assert playback.timeline["frames"] == list(range(10))
    merge_recordings(table_uri)
    assert initial_frames + [row.frame for row in rows] == list(range(1, 10))
    assert playback.get_row(7).frame == 7


def test_query_restarts_after_compaction_and_prints_each_row_once(table_uri):
    write_recording(table_uri, range(10))
    with inject_compaction(query_output, "write_json", table_uri):
        result = CliRunner().invoke(
            query.query_table, [table_uri, "SELECT frame FROM masks", "--format=json"]
        )
    assert [row["frame"] for row in json.loads(result.stdout)] == list(range(10))


def test_export_restarts_after_compaction(tmp_path):
    write_recording(table_uri := str(tmp_path / "[out]"), range(10))
    with inject_compaction(run, "write_csv", table_uri):
        run.export(table_uri, "csv", tmp_path / "videos.csv")
    assert (tmp_path / "videos.csv").read_text().splitlines()[1].startswith(f"{VIDEO},live,,10,")


@pytest.mark.parametrize("video", [VIDEO, None])
def test_listing_is_repeated_after_concurrent_compaction(tmp_path, video):
    write_recording(table_uri := str(tmp_path), range(10))
    with inject_compaction(disk, "_build_file_info", table_uri, call_index=1):
        assert [shard.first_frame for shard in iter_shards(table_uri, video)] == [0, 6]


@pytest.mark.parametrize(
    "fixture_path", [FORMAT_1_SHOTS_TABLE, FORMAT_2_TABLE], ids=lambda path: path.name
)
def test_compaction_preserves_rows_metadata_and_batch_shards(table_uri, fixture_path):
    def read_content(table):
        rows = [list(table.rows(video)) for video in table.videos()]
        return rows, table.query("SELECT *, wall_time FROM masks ORDER BY video, frame")

    upload_table(fixture_path, table_uri)
    assert CliRunner().invoke(compact.compact_table, [table_uri]).exit_code == 0
    assert read_content(MaskTable(table_uri)) == read_content(MaskTable(fixture_path))
    *batch_shards, merged_shard = iter_shards(table_uri)
    assert len(batch_shards) == len(list(fixture_path.glob("v-shots*/*")))
    schema = pq.read_schema(pa.py_buffer(files.read_bytes(merged_shard.file_info.uri)))
    assert schema.equals(pq.read_schema(next(fixture_path.glob("v-2*/*"))), check_metadata=True)


def test_compaction_preserves_rows_while_recorder_writes(table_uri, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    frame = 0
    written_count = 0
    with Recorder(table_uri, interval_s=0.002) as recorder:
        while written_count < 4:
            row = create_mask_row(VIDEO, frame, np.eye(4, dtype=bool)).to_dict()
            recorder.add_row(row | {"wall_time": START_TIME.isoformat()}, METADATA)
            result = merge_recordings(table_uri)
            assert not result.error_messages
            frame += 1
            written_count += result.written_count
    assert read_frame_indices(table_uri) == list(range(frame))


def test_range_read_of_merged_file_skips_other_row_groups(tmp_path):
    write_recording(table_uri := str(tmp_path), range(1600), shard_size=550, interval_s=0)
    merge_recordings(table_uri)
    [path] = tmp_path.glob("v-*/*")
    with path.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 100)
    assert [row.frame for row in MaskTable(table_uri).rows(VIDEO, start=1598)] == [1598, 1599]
    with pytest.raises(UvosError, match="damaged"):
        read_frame_indices(table_uri)


def test_compaction_deletes_nothing_if_a_shard_is_corrupt_or_has_unmerged_rows(tmp_path):
    write_recording(table_uri := str(tmp_path / "out"), range(6))
    backup_path = shutil.copy(shard_path := Path(get_shard_uri(table_uri, VIDEO, 2)), tmp_path)
    shard_path.write_text("damaged")
    error = CliRunner().invoke(compact.compact_table, [table_uri]).exception
    assert f"{shard_path} is damaged" in str(error)
    assert len(list_shard_stems(table_uri)) == 3
    shard_path.unlink()
    merge_recordings(table_uri)
    shutil.copy(backup_path, shard_path)
    [error_message] = merge_recordings(table_uri).error_messages
    assert error_message.startswith(f"{shard_path} has rows that")
    assert shard_path.exists()
