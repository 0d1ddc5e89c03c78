"""Tests of resuming, overwriting and rejecting a table that an earlier run wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
from botocore.client import BaseClient

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import (
    build_markers,
    claim_output,
    commit_rows,
    index_source,
    plan_assembler,
    read_markers,
    run_fake_job,
)
from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint
from uvos_stream.job.assembler import open_assembler
from uvos_stream.job.output import JobOutput, ReplacedError
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import JobRecord, read_records
from uvos_stream.storage import files


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    write_video(directory / "a.mp4", iter_numbered_frames(20))
    write_video(directory / "b.mp4", iter_numbered_frames(12, cuts=[0]))
    return directory


@pytest.fixture
def input_directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "clips")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_statuses(output_directory):
    return sorted(record.status for record in read_records(str(output_directory)).values())


def test_rerun_skips_finished_videos(input_directory, output_directory):
    assert run_fake_job([input_directory], output_directory).counts == {"done": 2}
    summary = run_fake_job([input_directory], output_directory)
    assert (summary.counts, summary.frames, summary.exit_code) == ({"skipped": 2}, 0, 0)
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20),
        "b.mp4": build_markers(12),
    }
    assert not list((output_directory / "_uvos").rglob("*.parquet"))


def test_killed_job_resumes_with_stored_plan(input_directory, output_directory):
    run_fake_job([input_directory / "a.mp4"], output_directory, shard_frames=8, kill_position=11)
    assert read_statuses(output_directory) == ["unfinished"]
    assert run_fake_job([input_directory / "a.mp4"], output_directory, shard_frames=5).frames == 12
    assert sorted(int(file.stem) for file in output_directory.glob("v-a-*/*")) == [0, 8, 16]
    assert read_markers(output_directory) == {"a.mp4": build_markers(20)}


def test_resume_recreates_deleted_shard(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    next(output_directory.glob("v-a-*/*8.parquet")).unlink()
    assert run_fake_job([input_directory], output_directory).frames == 8
    assert read_markers(output_directory)["a.mp4"] == build_markers(20)


def test_input_copied_to_new_root_is_skipped(input_directory, output_directory, tmp_path):
    run_fake_job([input_directory], output_directory, root=input_directory)
    moved_directory = shutil.copytree(
        input_directory, tmp_path / "moved", copy_function=shutil.copy
    )
    assert run_fake_job([moved_directory], output_directory, root=moved_directory).counts == {
        "skipped": 2
    }
    assert {record.root for record in read_records(str(output_directory)).values()} == {
        str(moved_directory)
    }


def test_changed_settings_raise_error_naming_difference(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    with pytest.raises(UsageError, match=r"marker was 1, now 2.*--overwrite"):
        run_fake_job([input_directory], output_directory, marker=2)
    assert read_markers(output_directory)["a.mp4"] == build_markers(20)


def test_format_1_table_requires_overwrite_of_all_videos(input_directory, output_directory):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "table-format-1", output_directory)
    with pytest.raises(UsageError, match=r"format is 1.*another --out.*--overwrite"):
        run_fake_job([input_directory], output_directory)
    with pytest.raises(UsageError, match=r"orphan.*cockatoo\.mp4"):
        run_fake_job([input_directory], output_directory, overwrite=True)
    shutil.copy(input_directory / "a.mp4", input_directory / "cockatoo.mp4")
    assert (
        run_fake_job(
            [input_directory], output_directory, root=input_directory, overwrite=True
        ).exit_code
        == 0
    )
    assert read_markers(output_directory)["cockatoo.mp4"] == build_markers(20)


def test_changed_settings_are_accepted_after_run_without_rows(input_directory, output_directory):
    assert run_fake_job([input_directory / "typo.mp4"], output_directory).exit_code == 1
    assert run_fake_job([input_directory], output_directory, marker=2).exit_code == 0


def test_overwrite_is_rejected_if_it_would_orphan_rows(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    with pytest.raises(UsageError, match=r"orphan.*b\.mp4"):
        run_fake_job([input_directory / "a.mp4"], output_directory, marker=2, overwrite=True)
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20),
        "b.mp4": build_markers(12),
    }


def test_overwrite_preserves_unrelated_files(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    notes_path = next(output_directory.glob("v-a-*")) / "_notes.txt"
    notes_path.write_text("mine")
    run_fake_job([input_directory], output_directory, marker=2, shard_frames=7, overwrite=True)
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20, 2),
        "b.mp4": build_markers(12, 2),
    }
    assert notes_path.read_text() == "mine"


def test_killed_overwrite_with_new_settings_keeps_old_rows_and_resumes(
    input_directory, output_directory
):
    run_fake_job([input_directory], output_directory)
    run_fake_job([input_directory], output_directory, marker=2, overwrite=True, kill_position=16)
    rejected_summary = run_fake_job([input_directory], output_directory, marker=2)
    assert "other settings" in rejected_summary.problems[0].cause
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20),
        "b.mp4": build_markers(12),
    }
    assert (
        run_fake_job([input_directory], output_directory, marker=2, overwrite=True).frames == 4 + 12
    )
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20, 2),
        "b.mp4": build_markers(12, 2),
    }


def test_killed_overwrite_of_changed_input_keeps_old_rows_and_resumes(
    input_directory, output_directory
):
    run_fake_job([clip := input_directory / "a.mp4"], output_directory)
    shutil.copy(input_directory / "b.mp4", clip)
    run_fake_job([clip], output_directory, overwrite=True, kill_position=8)
    assert read_markers(output_directory) == {"a.mp4": build_markers(20)}
    assert run_fake_job([clip], output_directory, overwrite=True).frames == 4
    assert read_markers(output_directory) == {"a.mp4": build_markers(12)}


def test_video_with_outdated_settings_has_unfinished_status(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    output, sources = claim_output([input_directory], output_directory, marker=2, overwrite=True)
    commit_rows(assembler := plan_assembler(output, next(iter(sources))), 0, 20, marker=2)
    assembler.close()
    videos = (
        MaskTable(output_directory).query("SELECT status, frames, cause FROM videos").to_pydict()
    )
    assert (videos["status"], videos["frames"]) == (["done", "unfinished"], [20, 12])
    assert "earlier settings" in videos["cause"][1]


def test_edit_outside_sampled_byte_ranges_is_detected(input_directory, output_directory):
    clip = input_directory / "a.mp4"
    clip.write_bytes(clip.read_bytes() + (400_000).to_bytes(4) + b"free" + bytes(400_000 - 8))
    run_fake_job([clip], output_directory)
    with clip.open("r+b") as file:
        file.seek(50_000)
        file.write(b"edited")
    assert run_fake_job([clip], output_directory).counts == {"changed": 1}
    assert run_fake_job([clip], output_directory, overwrite=True).counts == {"done": 1}
    assert run_fake_job([clip], output_directory).counts == {"skipped": 1}


def test_open_assembler_fails_if_hints_changed_during_open(input_directory, output_directory):
    clip = input_directory / "a.mp4"
    hints = (Hint(id=1, frame=0, points=((5, 5),)),)
    output, (source,) = claim_output([clip], output_directory)
    video_without_hints = index_source(source)
    run_fake_job([clip], output_directory, hints={str(clip): hints}, kill_position=8)
    assert open_assembler(output, video_without_hints, None, (0, 20)).action == "fail"


def test_object_lock_bucket_supports_write_and_overwrite(input_directory, minio, bucket):
    bucket_name = f"{bucket.removeprefix('s3://')}-locked"
    minio.client.create_bucket(Bucket=bucket_name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    minio.client.put_object_lock_configuration(
        Bucket=bucket_name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    table_uri = f"s3://{bucket_name}/masks"
    clip = input_directory / "a.mp4"
    for marker, shard_frames in ((1, 8), (2, 20), (3, 8)):
        assert (
            run_fake_job(
                [clip], table_uri, marker=marker, shard_frames=shard_frames, overwrite=True
            ).exit_code
            == 0
        )
        assert [row.area for row in MaskTable(table_uri).rows(str(clip))] == [marker] * 20


def test_shard_commit_makes_five_s3_requests(input_directory, bucket, monkeypatch):
    output, (source,) = claim_output([input_directory / "a.mp4"], bucket)
    assembler = plan_assembler(output, source)
    operations = []
    make_api_call = BaseClient._make_api_call

    def record_call(client, operation, parameters):
        operations.append(operation)
        return make_api_call(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", record_call)
    commit_rows(assembler, 0, 8)
    assert len(operations) == 5


def test_overwrite_keeps_rows_of_unreadable_input(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    (input_directory / "b.mp4").write_bytes(b"not a video")
    assert run_fake_job([input_directory], output_directory, marker=2, overwrite=True).counts == {
        "done": 1,
        "failed": 1,
    }
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20, 2),
        "b.mp4": build_markers(12, 1),
    }


def test_overwrite_without_readable_inputs_restores_old_settings(input_directory, output_directory):
    run_fake_job([input_directory / "a.mp4"], output_directory)
    (input_directory / "a.mp4").rename(input_directory / "away")
    assert run_fake_job(
        [input_directory / "a.mp4"], output_directory, marker=2, overwrite=True
    ).counts == {"failed": 1}
    (input_directory / "away").rename(input_directory / "a.mp4")
    assert run_fake_job([input_directory / "a.mp4"], output_directory).counts == {"skipped": 1}


@pytest.mark.parametrize("destroy_input", [Path.unlink, lambda clip: clip.write_bytes(b"")])
def test_missing_finished_input_fails_without_changing_record(
    input_directory, output_directory, destroy_input
):
    run_fake_job([input_directory], output_directory)
    expected_records = read_records(str(output_directory))
    destroy_input(input_directory / "a.mp4")
    assert run_fake_job([input_directory / "a.mp4"], output_directory).counts == {"failed": 1}
    assert read_records(str(output_directory)) == expected_records


def test_failed_retry_preserves_incomplete_record(input_directory, output_directory):
    run_fake_job([input_directory / "a.mp4"], output_directory, dropped_positions=[9])
    expected_records = read_records(str(output_directory))
    output, sources = claim_output([input_directory / "a.mp4"], output_directory)
    assert plan_assembler(output, next(iter(sources))).close("the model died").status == "failed"
    assert read_records(str(output_directory)) == expected_records


def test_changed_input_keeps_rows_until_overwritten(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    shutil.copy(input_directory / "b.mp4", input_directory / "a.mp4")
    (problem,) = run_fake_job([input_directory], output_directory).problems
    assert (problem.video, problem.status) == (str(input_directory / "a.mp4"), "changed")
    assert read_markers(output_directory)["a.mp4"] == build_markers(20)
    assert run_fake_job([input_directory], output_directory, overwrite=True).frames == 12
    assert read_markers(output_directory)["a.mp4"] == build_markers(12)


def test_restored_input_returns_to_done_status(
    input_directory, original_directory, output_directory
):
    run_fake_job([input_directory], output_directory)
    shutil.copy(input_directory / "b.mp4", input_directory / "a.mp4")
    run_fake_job([input_directory], output_directory)
    shutil.copy(original_directory / "a.mp4", input_directory / "a.mp4")
    assert run_fake_job([input_directory], output_directory).counts == {"skipped": 2}
    assert read_statuses(output_directory) == ["done", "done"]


def test_changed_input_without_rows_is_replanned(input_directory, output_directory):
    run_fake_job([input_directory / "a.mp4"], output_directory, kill_position=3)
    shutil.copy(input_directory / "b.mp4", input_directory / "a.mp4")
    assert run_fake_job([input_directory / "a.mp4"], output_directory).exit_code == 0
    assert read_markers(output_directory) == {"a.mp4": build_markers(12)}


def test_grown_recording_is_replanned(tmp_path, output_directory):
    clip = write_video(tmp_path / "a.ts", iter_numbered_frames(48), options={"bf": "0"})
    full_content = clip.read_bytes()
    clip.write_bytes(full_content[: len(full_content) // 376 * 188])
    run_fake_job([clip], output_directory)
    assert len(read_markers(output_directory)["a.ts"]) < 48
    clip.write_bytes(full_content)
    assert run_fake_job([clip], output_directory, shard_frames=9).exit_code == 0
    assert read_markers(output_directory) == {"a.ts": build_markers(48)}


def test_failed_input_is_retried_on_next_run(input_directory, original_directory, output_directory):
    (input_directory / "a.mp4").write_bytes(b"")
    (problem,) = run_fake_job([input_directory], output_directory).problems
    assert problem.cause == "the file is empty"
    shutil.copy(original_directory / "a.mp4", input_directory / "a.mp4")
    assert run_fake_job([input_directory], output_directory).counts == {"done": 1, "skipped": 1}


def test_empty_directory_failure_is_cleared_once_it_contains_videos(
    input_directory, output_directory, tmp_path
):
    (directory := tmp_path / "card").mkdir()
    run_fake_job([directory], output_directory)
    assert read_statuses(output_directory) == ["failed"]
    shutil.copy(input_directory / "a.mp4", directory)
    run_fake_job([directory], output_directory)
    assert read_statuses(output_directory) == ["done"]


def test_resume_recomputes_shard_with_missing_rows(input_directory, output_directory):
    clip = input_directory / "a.mp4"
    run_fake_job([clip], output_directory, dropped_positions=[9], kill_position=16)
    summary = run_fake_job([clip], output_directory, dropped_positions=[9])
    assert (summary.frames, summary.counts) == (11, {"incomplete": 1})
    assert run_fake_job([clip], output_directory, dropped_positions=[9]).frames == 7
    os.utime(clip)  # Simulate a repair of bytes that the fingerprint does not sample.
    assert run_fake_job([clip], output_directory).counts == {"done": 1}
    assert read_markers(output_directory) == {"a.mp4": build_markers(20)}


def test_rows_without_record_are_not_duplicated(input_directory, output_directory):
    run_fake_job([input_directory], output_directory)
    shutil.rmtree(output_directory / "_uvos")
    assert run_fake_job([input_directory], output_directory, shard_frames=5).counts == {
        "changed": 2
    }
    run_fake_job([input_directory], output_directory, shard_frames=5, overwrite=True)
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(20),
        "b.mp4": build_markers(12),
    }


def test_concurrent_jobs_with_same_settings_share_plan(input_directory, output_directory):
    first_output, sources = claim_output([input_directory], output_directory)
    second_output, _ = claim_output([input_directory], output_directory)
    source = next(iter(sources))
    assemblers = (
        plan_assembler(first_output, source, shard_frames=8),
        plan_assembler(second_output, source, shard_frames=5),
    )
    for assembler in assemblers:
        commit_rows(assembler, 0, 20)
    assert [assembler.close().status for assembler in assemblers] == ["done", "done"]
    assert read_markers(output_directory) == {"a.mp4": build_markers(20)}


def test_shard_write_raises_after_job_record_is_replaced(input_directory, output_directory):
    output, sources = claim_output([input_directory / "a.mp4"], output_directory)
    assembler = plan_assembler(output, next(iter(sources)), shard_frames=5)
    commit_rows(assembler, 0, 5)
    run_fake_job([input_directory / "a.mp4"], output_directory, marker=2, overwrite=True)
    with pytest.raises(ReplacedError):
        commit_rows(assembler, 5, 10)
    assert read_markers(output_directory) == {"a.mp4": build_markers(20, 2)}


def test_preemption_cancels_verified_shard_write(input_directory, bucket, monkeypatch):
    output, (source,) = claim_output([input_directory / "a.mp4"], bucket)
    assembler = plan_assembler(output, source, shard_frames=5)

    def move_file_after_preemption(*uris):
        monkeypatch.setattr(files, "move_file", move_file)
        other_output, _ = claim_output(
            [input_directory / "a.mp4"], bucket, marker=2, overwrite=True
        )
        commit_rows(other_assembler := plan_assembler(other_output, source), 0, 20, marker=2)
        other_assembler.close()
        move_file(*uris)

    move_file = files.move_file
    monkeypatch.setattr(files, "move_file", move_file_after_preemption)
    with pytest.raises(ReplacedError):
        commit_rows(assembler, 5, 10)
    assert [row.area for row in MaskTable(bucket).rows(source.video)] == [2] * 20


def test_second_concurrent_claim_with_different_settings_is_rejected(input_directory, bucket):
    outputs = [
        JobOutput(f"{bucket}/out", JobRecord({"marker": marker}), {}, False) for marker in (1, 2)
    ]
    for output in outputs:
        output.validate_table([])
    outputs[0].claim_table()
    with pytest.raises(UsageError, match="Another job"):
        outputs[1].claim_table()
    run_fake_job([input_directory], f"{bucket}/out", kill_position=8)
    assert run_fake_job([input_directory], f"{bucket}/out").frames == 24


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps({"format": 99, "recipe": []}), "format 99.*Upgrade"), ("{", "damaged")],
)
def test_unsupported_or_corrupt_job_record_is_rejected(
    input_directory, output_directory, content, message
):
    run_fake_job([input_directory], output_directory)
    (output_directory / "_uvos" / "job.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        run_fake_job([input_directory], output_directory, overwrite=True)
