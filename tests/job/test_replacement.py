"""Tests that shard replacement never loses or duplicates rows under input changes and kills."""

import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import (
    build_markers,
    claim_output,
    commit_rows,
    create_plain_row,
    index_source,
    plan_assembler,
    read_markers,
    run_fake_job,
)
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import read_record
from uvos_stream.masks.row import BoxXYWH, Subject
from uvos_stream.masks.statistics import backfill_statistics
from uvos_stream.masks.writer import encode_rows
from uvos_stream.storage import files
from uvos_stream.storage.store import StorageError
from uvos_stream.structures.rle import encode_rle_patch
from uvos_stream.video.inputs import find_source

SHOT_FRAMES = 20
COLUMN_RLES = [encode_rle_patch(np.ones((2, 1), bool), x, 0, 2, 2) for x in (0, 1)]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """The bytes of two MPEG-TS recordings, which remain decodable when truncated anywhere."""
    path = tmp_path_factory.mktemp("recordings") / "a.ts"
    return [
        write_video(path, iter_numbered_frames(60, cuts=cuts)).read_bytes() for cuts in ([], [0])
    ]


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def grown_recording(recordings, tmp_path, output_directory):
    """The path of a recording that has grown since it was segmented, and its stored markers."""
    (clip := tmp_path / "a.ts").write_bytes(recordings[0][: len(recordings[0]) // 376 * 188])
    assert run_fake_job([clip], output_directory).exit_code == 0
    clip.write_bytes(recordings[0])
    return clip, read_markers(output_directory)


class SimulatedKill(Exception):
    """A simulated process kill."""


@contextmanager
def kill_after_mutations(mutation_count, check_invariants=lambda: None):
    """Simulate a kill after `mutation_count` storage mutations within the context.

    `check_invariants` is called after each mutation.
    """

    def wrap_mutation(mutation):
        def call_mutation(*arguments):
            nonlocal mutation_count
            if (mutation_count := mutation_count - 1) < 0:
                raise SimulatedKill
            result = mutation(*arguments)
            check_invariants()
            return result

        return call_mutation

    mutation_names = (
        "write_bytes",
        "create_file",
        "replace_version",
        "move_file",
        "delete_file",
        "delete_version",
    )
    wrappers = {name: wrap_mutation(getattr(files, name)) for name in mutation_names}
    with patch.dict(vars(files), wrappers), suppress(SimulatedKill):
        yield


def create_row_with_subjects(assembler, frame, marker):
    """Return a row with two subjects per shot.

    As with a real tracker, the ids in the last shot depend on the video's length.
    """
    frame_count = assembler.plan.frame_count
    shot_index = frame // SHOT_FRAMES
    rles = (
        COLUMN_RLES[::-1]
        if shot_index == (frame_count - 1) // SHOT_FRAMES and frame_count % 2
        else COLUMN_RLES
    )
    subjects = (
        Subject(2 * shot_index + id_offset, rle, 2, BoxXYWH(0, 0, 1, 2), 1, None, 2, 2)
        for id_offset, rle in enumerate(rles, 1)
    )
    return replace(
        create_plain_row(assembler, frame, marker), subjects=tuple(subjects), score=frame_count
    )


def read_committed_frames(output_directory):
    """Return the frame numbers in all Parquet files below `output_directory`.

    Assert that no frame is duplicated, and that each id has the same mask in every frame.
    """
    frames = []
    rle_by_id = {}
    for shard in output_directory.rglob("*.parquet"):
        for row in pq.ParquetFile(shard).read(["frame", "subjects"], False).to_pylist():
            frames.append(row["frame"])
            for subject in row["subjects"]:
                assert rle_by_id.setdefault(subject["id"], subject["rle"]) == subject["rle"]
    assert len(frames) == len(set(frames))
    return set(frames)


@pytest.mark.parametrize("seed", range(8))
def test_committed_rows_are_never_lost_or_duplicated(recordings, tmp_path, output_directory, seed):
    rng = random.Random(seed)
    clip = tmp_path / "a.ts"
    moved_path = tmp_path / "moved.ts"
    recording_index = 0
    size = len(recordings[0]) // 3
    clip.write_bytes(recordings[recording_index][:size])
    committed_frames = set()
    overwrite = False

    def check_invariants():
        frames = read_committed_frames(output_directory)
        record = read_record(str(output_directory), str(clip))
        if record and record.replacing:  # Rows that are not in the table must be staged.
            for shard in output_directory.rglob("*.staged"):
                frames.update(pq.ParquetFile(shard).read(["frame"])["frame"].to_pylist())
        if overwrite and record.replacing:  # The new input may be shorter.
            committed_frames.intersection_update(range(record.plan.frame_count))
        assert committed_frames <= frames
        committed_frames.update(frames)

    def run_job():
        shard_frames = rng.choice([5, 8, 30])
        return run_fake_job(
            [clip],
            output_directory,
            shard_frames=shard_frames,
            overwrite=overwrite,
            create_row=create_row_with_subjects,
        )

    for _ in range(20):
        action = rng.choices(["append", "replace", "move", "kill", "resume"], [5, 1, 1, 6, 2])[0]
        current_path = clip if clip.exists() else moved_path
        previous_record = read_record(str(output_directory), str(clip))
        if action == "append":
            with current_path.open("ab") as file:
                size += file.write(
                    recordings[recording_index][
                        size : size + rng.randint(1, len(recordings[0]) // 6)
                    ]
                )
        elif action == "replace":
            recording_index = 1 - recording_index
            size = current_path.write_bytes(
                recordings[recording_index][: rng.randint(4000, len(recordings[recording_index]))]
            )
        elif action == "move":
            current_path.rename(moved_path if current_path == clip else clip)
        else:
            overwrite = (
                bool(previous_record) and previous_record.status == "changed" and rng.random() < 0.7
            )
            with kill_after_mutations(
                rng.randint(0, 25) if action == "kill" else 10**6, check_invariants
            ):
                if run_job().exit_code == 0:
                    assert read_committed_frames(output_directory) == set(
                        range(len(index_source(find_source(clip)).sampled_frames))
                    )
            if (
                current_path == moved_path
                and previous_record
                and previous_record.plan
                and not previous_record.replacing
            ):
                assert read_record(str(output_directory), str(clip)) == previous_record
        check_invariants()

    with suppress(FileNotFoundError):
        moved_path.rename(clip)
    overwrite = True
    run_job()
    run_fake_job([clip], tmp_path / "fresh", create_row=create_row_with_subjects)
    assert pq.read_table(output_directory).equals(pq.read_table(tmp_path / "fresh"))


@pytest.mark.parametrize("has_same_ids", [True, False])
def test_replacement_recovers_from_kill_at_any_mutation(recordings, tmp_path, has_same_ids):
    clip = tmp_path / "a.ts"
    size_by_frame_count = {}
    for size in range(len(recordings[0]) // 188 * 188, 4000, -188 * 2):
        clip.write_bytes(recordings[0][:size])
        size_by_frame_count[len(index_source(find_source(clip)).sampled_frames)] = size
    old_frame_count = next(
        frame_count
        for frame_count in size_by_frame_count
        if 30 < frame_count < 40 and frame_count % 2 != has_same_ids
    )
    for mutation_count in range(100):
        output_directory = tmp_path / str(mutation_count)
        summary = None
        clip.write_bytes(recordings[0][: size_by_frame_count[old_frame_count]])
        run_fake_job([clip], output_directory, shard_frames=15, create_row=create_row_with_subjects)
        clip.write_bytes(recordings[0])
        with kill_after_mutations(mutation_count):
            summary = run_fake_job(
                [clip], output_directory, shard_frames=15, create_row=create_row_with_subjects
            )
        assert read_committed_frames(output_directory) >= set(
            range(old_frame_count if has_same_ids else 15)
        )
        assert {
            row.frame for row in MaskTable(output_directory).rows(str(clip))
        } == read_committed_frames(output_directory)
        clip.unlink()
        run_fake_job([clip], output_directory)
        assert read_committed_frames(output_directory) in (
            set(range(old_frame_count)),
            set(range(60)),
        )
        assert read_record(str(output_directory), str(clip)).plan.frame_count == len(
            read_committed_frames(output_directory)
        )
        if summary:
            break
    assert (summary.frames, mutation_count > 10) == (60, True)


def test_readers_handle_shards_emptied_by_replacement(grown_recording, output_directory):
    clip, _ = grown_recording
    table = MaskTable(output_directory)
    video = str(clip)
    rows_in_progress = table.rows(video)
    next(rows_in_progress)
    for shard in sorted(output_directory.glob("v-*/*.parquet"))[1:]:
        shard.write_bytes(encode_rows([], {}))
    with pytest.raises(StorageError, match="changed while"):
        list(rows_in_progress)
    assert [row.frame for row in table.rows(video)] == list(range(8))
    assert backfill_statistics(str(output_directory)) == (1, [])
    assert table.query("SELECT count(*) AS row_count FROM masks")["row_count"].to_pylist() == [8]


def test_redo_of_growing_recording_keeps_old_rows_until_commit(
    grown_recording, recordings, output_directory
):
    clip, old_markers = grown_recording
    output, sources = claim_output([clip], output_directory)
    assembler = plan_assembler(output, next(iter(sources)))
    clip.write_bytes(recordings[0] + recordings[1])
    commit_rows(assembler, 0, 60)
    assert (
        read_markers(output_directory),
        read_record(str(output_directory), str(clip)).status,
    ) == (old_markers, "done")
    assert assembler.close().status == "done"
    assert read_markers(output_directory) == {"a.ts": build_markers(60)}
    assert not list(output_directory.rglob("*.staged"))


def test_failed_redo_leaves_table_unchanged_and_resumes(grown_recording, output_directory):
    clip, old_markers = grown_recording
    record = read_record(str(output_directory), str(clip))
    output, sources = claim_output([clip], output_directory)
    assembler = plan_assembler(output, next(iter(sources)))
    commit_rows(assembler, 0, 16)
    assert assembler.close("the model died").status == "failed"
    assert (
        read_markers(output_directory),
        read_record(str(output_directory), str(clip)),
        output.committed_row_count,
    ) == (old_markers, record, 0)
    assert run_fake_job([clip], output_directory).frames == 60 - 16
    assert read_markers(output_directory) == {"a.ts": build_markers(60)}


def test_replacement_with_fewer_rows_requires_overwrite(grown_recording, output_directory):
    clip, old_markers = grown_recording
    (problem,) = run_fake_job([clip], output_directory, dropped_positions=range(5, 60)).problems
    assert "now gives 5 rows" in problem.cause
    assert read_markers(output_directory) == old_markers
    run_fake_job([clip], output_directory, dropped_positions=range(5, 60), overwrite=True)
    assert read_markers(output_directory) == {"a.ts": build_markers(5)}


def test_grown_recording_is_replaced_in_bucket_table(recordings, tmp_path, bucket):
    (clip := tmp_path / "a.ts").write_bytes(recordings[0][: len(recordings[0]) // 376 * 188])
    run_fake_job([clip], bucket)
    clip.write_bytes(recordings[0])
    assert run_fake_job([clip], bucket).frames == 60
    assert run_fake_job([clip], bucket).counts == {"skipped": 1}
    assert not [entry for entry in files.iter_files(bucket) if "staged" in entry.uri]
