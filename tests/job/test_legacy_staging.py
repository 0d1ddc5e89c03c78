"""Tests that staged files and undo backups in the legacy layout are finished or restored."""

import shutil
from dataclasses import replace

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import (
    build_markers,
    claim_output,
    create_plain_row,
    read_markers,
    run_fake_job,
)
from uvos_stream.hints import Hint
from uvos_stream.masks.layout import compute_video_key
from uvos_stream.masks.records import encode_record, get_record_uri, read_record
from uvos_stream.review.backup import read_backup, restore_backup
from uvos_stream.storage import files

HINTS = {"a.mp4": (Hint(id=1, frame=0, points=((5, 5),)),)}
VIDEO_KEY = compute_video_key("a.mp4")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("inputs") / "a.mp4", iter_numbered_frames(20))


def read_legacy_record(output_directory):
    """Return the video's record without the fields that the legacy format lacks."""
    record = read_record(str(output_directory), "a.mp4")
    fingerprint = replace(record.plan.fingerprint, content_hash=None, ctime_hash=None)
    return replace(record, plan=replace(record.plan, fingerprint=fingerprint), transaction_id=None)


def create_table(clip, output_directory, directory_name):
    """Write a table without hints, and legacy files in `_uvos/<directory_name>`.

    The legacy files have rows for `HINTS` with marker 2. Return their directory and record.
    """
    hinted_directory = output_directory.with_name("hinted")
    directory = output_directory / "_uvos" / directory_name / VIDEO_KEY
    run_fake_job([clip], output_directory, root=clip.parent)
    files.write_bytes(
        get_record_uri(str(output_directory), "a.mp4"),
        encode_record(read_legacy_record(output_directory)),
    )
    run_fake_job(
        [clip], hinted_directory, root=clip.parent, hints=HINTS, create_row=create_hinted_row
    )
    directory.mkdir(parents=True)
    for shard in hinted_directory.glob("v-*/*.parquet"):
        shutil.copy(shard, directory / f"{shard.stem}.staged")
    record = read_legacy_record(hinted_directory)
    (directory / "record.json").write_bytes(encode_record(record))
    return directory, record


def create_hinted_row(assembler, frame, _):
    return create_plain_row(assembler, frame, 2)


def test_partly_staged_legacy_redo_resumes(clip, tmp_path):
    directory, _ = create_table(clip, output_directory := tmp_path / "out", "staged")
    (directory / "000000016.staged").unlink()
    assert run_fake_job([clip], output_directory, root=clip.parent).counts == {"skipped": 1}
    summary = run_fake_job(
        [clip], output_directory, root=clip.parent, hints=HINTS, overwrite=True, shard_frames=5
    )
    assert summary.frames == 4
    assert read_markers(output_directory) == {"a.mp4": build_markers(20) | build_markers(16, 2)}
    assert not list(directory.iterdir())


@pytest.mark.parametrize("has_staged_shards", [True, False])
def test_interrupted_legacy_replacement_finishes_only_with_all_staged_shards(
    clip, tmp_path, has_staged_shards
):
    directory, staged_record = create_table(clip, output_directory := tmp_path / "out", "staged")
    replacing_record = replace(staged_record, status="unfinished", replacing=True)
    files.write_bytes(
        get_record_uri(str(output_directory), "a.mp4"), encode_record(replacing_record)
    )
    (output_directory / VIDEO_KEY / "000000016.parquet").unlink()
    if not has_staged_shards:
        (directory / "000000008.staged").unlink()
    summary = run_fake_job([clip], output_directory, root=clip.parent)
    if has_staged_shards:
        assert (summary.counts, read_markers(output_directory)) == (
            {"skipped": 1},
            {"a.mp4": build_markers(20, 2)},
        )
        assert not list(directory.iterdir())
    else:
        assert (summary.counts, read_markers(output_directory)) == (
            {"changed": 1},
            {"a.mp4": build_markers(16)},
        )


def test_legacy_undo_backup_is_restored(clip, tmp_path):
    directory, backup = create_table(clip, output_directory := tmp_path / "out", "undo")
    output, _ = claim_output([clip], output_directory, root=clip.parent, overwrite=True)
    restore_backup(output, "a.mp4", output.read_record("a.mp4"))
    assert (read_markers(output_directory), output.read_record("a.mp4")) == (
        {"a.mp4": build_markers(20, 2)},
        backup,
    )
    assert read_backup(output, output.read_record("a.mp4")) is None
    assert not list(directory.iterdir())
