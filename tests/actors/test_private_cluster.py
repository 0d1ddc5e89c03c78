"""Tests of jobs that start a private cluster."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.actors.job_process import (
    JobProcess,
    assert_rows_match,
    find_descendants,
    read_rows_by_video,
    run_job,
)
from tests.clips import find_innermost_point, iter_numbered_frames, remux_video, write_video
from uvos_stream import iter_rows


def assert_processes_exited(processes):
    def is_alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    assert not [
        process for process in psutil.wait_procs(processes, timeout=10)[1] if is_alive(process)
    ]


def test_job_resumes_after_sigint_and_after_driver_is_killed(clip, clip_rows, tmp_path):
    with JobProcess(clip, out=tmp_path, shard__frames=4, workers__chunk_mb=1) as job:
        job.wait_for_shards(1)
        ray_processes = find_descendants(job.process.pid)
        os.killpg(job.process.pid, signal.SIGINT)
        assert "run the same command again to resume" in job.wait_for_exit(130)
        assert_processes_exited(ray_processes)
        committed_shards = job.get_shard_versions()
    with JobProcess(clip, out=tmp_path, shard__frames=50, workers__chunk_mb=1) as job:
        committed_shards = job.wait_for_shards(len(committed_shards) + 1) | committed_shards
        # Ray's agent may retry reporting the kill for a minute before it exits.
        ray_processes = set(find_descendants(job.process.pid)) - set(
            find_descendants(job.process.pid, "Agent")
        )
        job.process.kill()
    with JobProcess(clip, out=tmp_path) as job:
        job.wait_for_exit(0)
        assert len(committed_shards) < len(job.get_shard_versions()) == 32
        assert committed_shards.items() <= job.get_shard_versions().items()
    assert_processes_exited(ray_processes)
    assert_rows_match(read_rows_by_video(tmp_path)["clip.mp4"], clip_rows)
    assert "1 already done" in run_job(clip, out=tmp_path)


def test_job_reports_bad_inputs_finishes_valid_ones_and_uses_only_loopback(tmp_path):
    strace = shutil.which("strace") or pytest.skip("strace is not on PATH")
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    trace_path = tmp_path / "trace"
    valid_video = write_video(input_directory / "good #1 [é].MP4", iter_numbered_frames(48))
    (input_directory / "empty.mp4").touch()
    (input_directory / "text.mp4").write_text("not a video")
    (input_directory / "notes.txt").touch()
    complete_video = remux_video(
        valid_video, tmp_path / "complete.mp4", container_options={"movflags": "faststart"}
    )
    (input_directory / "cut.mp4").write_bytes(
        complete_video.read_bytes()[: complete_video.stat().st_size * 2 // 3]
    )
    syscall_filter = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace_prefix = [
        strace,
        "-f",
        "--seccomp-bpf",
        "-s0",
        "-e",
        syscall_filter,
        "-o",
        str(trace_path),
    ]

    log = run_job(
        input_directory,
        tmp_path / "missing.mp4",
        "--fps=6",
        out=output_directory,
        command_prefix=strace_prefix,
        expected_code=1,
    )

    for pattern in (
        r"failed .*/empty\.mp4: the file is empty",
        r"failed .*/text\.mp4: it is not a video",
        r"failed .*/missing\.mp4: no such file",
        r"incomplete .*/cut\.mp4: it is truncated",
        r"Ignored 1 non-video file",
    ):
        assert re.search(pattern, log)
    rows = read_rows_by_video(output_directory)
    assert [row.frame for row in rows[valid_video.name]] == list(range(0, 48, 4))
    assert 0 < len(rows["cut.mp4"]) < 12
    summary = json.loads((output_directory / "_uvos" / "summary.json").read_text())
    assert summary["counts"] == {"done": 1, "incomplete": 1, "failed": 3}
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace_path.read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_job_segments_growing_recording_and_deletes_ray_temp_files(tmp_path):
    recording_bytes = write_video(tmp_path / "recording.ts", iter_numbered_frames(48)).read_bytes()
    clip = tmp_path / "a.ts"
    output_directory = tmp_path / "out"
    null_packet = b"\x47\x1f\xff\x10" + bytes(184)
    clip.write_bytes(recording_bytes[: len(recording_bytes) // 376 * 188])
    run_job(clip, out=output_directory, shard__frames=8)
    initial_row_count = len(read_rows_by_video(output_directory)["a.ts"])
    clip.write_bytes(recording_bytes)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temp_directory,
        clip.open("ab", buffering=0) as recording_file,
        JobProcess(clip, out=output_directory, env={"TMPDIR": temp_directory}) as job,
    ):

        def append_packet():
            """Append a packet to `clip`, and return True once the job has written its summary."""
            recording_file.write(null_packet)
            assert len(job.get_shard_versions()) >= -(-initial_row_count // 8)
            return (output_directory / "_uvos" / "summary.json").stat().st_mtime > initial_mtime

        initial_mtime = clip.stat().st_mtime
        job.wait_until(append_packet)
        assert "still being written" in job.wait_for_exit(0)
        assert not list(Path(temp_directory).iterdir())
    assert initial_row_count < 48
    assert [row.frame for row in read_rows_by_video(output_directory)["a.ts"]] == list(range(48))


def test_full_disk_leaves_readable_table_that_resumes(tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], check=False).returncode:
        pytest.skip("unshare cannot create the mount namespace for a small tmpfs")
    video = write_video(tmp_path / "a.mp4", iter_numbered_frames(48))
    disk = tmp_path / "disk"
    disk_copy = tmp_path / "disk_copy"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=32k none disk; "$@"; code=$?; cp -r disk disk_copy; exit $code'
    small_disk_prefix = ["unshare", "-rm", "sh", "-c", script, "sh"]
    log = run_job(
        video,
        out=disk,
        command_prefix=small_disk_prefix,
        cwd=tmp_path,
        expected_code=1,
        shard__frames=4,
    )
    assert re.search("No space left on device.* resume", log)
    committed_row_count = len(read_rows_by_video(disk_copy)["a.mp4"])
    assert 0 < committed_row_count < 48
    assert f"\n{committed_row_count} frames in" in log
    run_job(video, out=disk_copy)
    assert [row.frame for row in read_rows_by_video(disk_copy)["a.mp4"]] == list(range(48))


def test_hints_and_text_prompts_match_in_process_rows_and_are_stored(two_subject_scene, tmp_path):
    images, ground_truth = two_subject_scene
    looped_images = (images + images[::-1]) * 3
    hinted_video = write_video(tmp_path / "hinted.mp4", looped_images[:80], frame_rate=8)
    unhinted_video = write_video(tmp_path / "other.mp4", images[:6], frame_rate=8)
    output_directory = tmp_path / "masks"
    hint = {
        "video": "hinted",
        "id": 3,
        "frame": 4,
        "points": [find_innermost_point(ground_truth[4] == 1)],
    }
    (hints_path := tmp_path / "hints.json").write_text(json.dumps([hint]))
    options = ["--find", "person, submarine", "--preset", "fast"]
    log = run_job(
        hinted_video,
        unhinted_video,
        "--hints",
        hints_path,
        *options,
        out=output_directory,
        view_overrides={},
        shard__frames=30,
    )
    assert "Nothing matched --find 'submarine'." in log
    rows = read_rows_by_video(output_directory)
    expected_rows = iter_rows(
        hinted_video, hints=hints_path, find="person, submarine", preset="fast"
    )
    assert_rows_match(rows["hinted.mp4"], list(expected_rows))
    subjects = {
        (subject.id, subject.label) for row in rows["hinted.mp4"] for subject in row.subjects
    }
    assert subjects == {(1, "person"), (3, None)}
    assert [[subject.label for subject in row.subjects] for row in rows["other.mp4"]] == [
        ["person"]
    ] * 6
    assert "2 already done" in run_job(
        hinted_video, unhinted_video, *options, out=output_directory, view_overrides={}
    )
    log = run_job(
        hinted_video,
        "--box=9,9,50,50",
        *options,
        out=output_directory,
        view_overrides={},
        expected_code=1,
    )
    assert "hints have changed" in log
