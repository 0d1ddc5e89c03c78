"""Tests of a job on a cluster that Ray's autoscaler scales up from zero workers."""

import time

from tests.actors.job_process import JobProcess, build_timeout_setup_code, read_rows_by_video
from tests.clips import iter_numbered_frames, write_video

RESOURCE_TIMEOUT_S = 30
"""On a busy machine, the autoscaler takes many seconds to detect the job's resource request."""


def test_job_waits_for_slow_node_launch_and_survives_node_killing_video(
    autoscaling_cluster, tmp_path
):
    videos = [
        write_video(tmp_path / name, iter_numbered_frames(8)) for name in ("killer.mp4", "good.mp4")
    ]
    options = [f"--address={autoscaling_cluster.address}", "--allow-bad-inputs"]
    output_directory = tmp_path / "out"
    (gate_file := tmp_path / "slow-launch").touch()
    setup_code = build_timeout_setup_code(RESOURCE_TIMEOUT_S)
    with JobProcess(
        *videos, *options, out=output_directory, setup_code=setup_code, shard__retries=0
    ) as job:
        job.wait_until(lambda: "Waiting for a free CPU" in job.read_log())
        timeout_deadline = time.monotonic() + RESOURCE_TIMEOUT_S
        job.wait_until(lambda: "its autoscaler is starting a node" in job.read_log())
        time.sleep(max(timeout_deadline - time.monotonic(), 0))
        assert job.process.poll() is None, job.read_log()
        gate_file.unlink()
        log = job.wait_for_exit(0)
    assert "killer.mp4: 3 nodes were lost" in log
    assert {name: len(rows) for name, rows in read_rows_by_video(output_directory).items()} == {
        "good.mp4": 8
    }
