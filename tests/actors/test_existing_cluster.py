"""Tests of jobs that connect to an existing cluster, including actor and node failures."""

import json
import re
import shutil
import time
from contextlib import suppress

import cv2
import psutil
import pytest

from tests.actors.job_process import (
    SKIP_GPU_CHECK_CODE,
    SMALL_VIEW_OVERRIDES,
    JobProcess,
    assert_rows_match,
    build_timeout_setup_code,
    find_descendants,
    read_rows_by_video,
    run_job,
)
from tests.clips import iter_numbered_frames, read_sample_frames, write_video
from tests.servers import fetch_url
from uvos_stream import iter_rows
from uvos_stream.actors.cluster import connect_cluster
from uvos_stream.job.memory_estimate import MemoryEstimator, VideoShape
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model


def get_raylet_pid(node):
    return node.all_processes["raylet"][0].process.pid


@pytest.fixture
def address_option(cluster):
    """The `--address` option for `cluster`. Teardown removes the nodes that the test added."""
    yield f"--address={cluster.address}"
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)


def test_job_writes_every_row_once_after_each_actor_type_is_killed(
    cluster, address_option, tmp_path
):
    # Rows are produced one block at a time, so eight blocks leave work to do after each kill.
    frames = [frame for frame in read_sample_frames(48) for _ in range(8)]
    clip = write_video(tmp_path / "clip.mp4", frames, frame_rate=8)
    output_directory = tmp_path / "out"
    with JobProcess(
        clip,
        address_option,
        "--preset=fast",
        out=output_directory,
        shard__frames=16,
        workers__chunk_mb=1,
    ) as job:
        committed_shards = job.wait_for_shards(1)
        for actor_type in ("DecodeActor", "CrfActor", "ModelActor"):
            for actor in job.wait_until(
                lambda actor_type=actor_type: find_descendants(
                    get_raylet_pid(cluster.head_node), actor_type
                )
            ):
                actor.kill()
            job.wait_until(
                lambda actor_type=actor_type: (
                    f"the {actor_type[:3].lower()}" in job.read_log().lower()
                )
            )
            committed_shards = (
                job.wait_for_shards(len(job.get_shard_versions()) + 1) | committed_shards
            )
        metrics = fetch_url(f"http://127.0.0.1:{cluster.head_node.metrics_export_port}/metrics")
        job.wait_for_exit(0)
        assert committed_shards.items() <= job.get_shard_versions().items()
    assert_rows_match(
        read_rows_by_video(output_directory)["clip.mp4"],
        list(iter_rows(clip, preset="fast", settings=SMALL_VIEW_OVERRIDES)),
    )
    for name in ("frames_total{", "queue_depth{", "frames_per_second{", 'failures_total{.*"CRF"'):
        assert re.search(f"ray_uvos_{name}", metrics)


def test_actor_failure_fails_only_its_video_and_actor_is_restarted(address_option, tmp_path):
    valid_video = write_video(tmp_path / "in" / "good.mp4", iter_numbered_frames(24))
    expected_causes = {
        "a-stall.mp4": "the model made no progress for 20 s",
        "b-sticky.mp4": "the model raised RuntimeError: CUDA error",
        "crash-late.mp4": "the decoder crashed",
        "hang.mp4": "the decoder made no progress for 2 s",
    }
    for name in expected_causes:
        shutil.copy(valid_video, valid_video.with_name(name))
    output_directory = tmp_path / "out"
    with (tmp_path / "stdout").open("w") as stdout_file:
        settings = {"workers__hang_s": 2, "shard__retries": 0}
        run_job(
            valid_video.parent,
            address_option,
            "--json",
            out=output_directory,
            expected_code=1,
            stdout=stdout_file,
            **settings,
        )
    problems = json.loads((output_directory / "_uvos" / "summary.json").read_text())["problems"]
    assert json.loads((tmp_path / "stdout").read_text())["problems"] == problems
    causes = {problem["video"].rpartition("/")[2]: problem["cause"] for problem in problems}
    assert causes.keys() == expected_causes.keys()
    assert all(causes[name].startswith(cause) for name, cause in expected_causes.items()), causes
    assert {name: len(rows) for name, rows in read_rows_by_video(output_directory).items()} == {
        "good.mp4": 24
    }


def test_job_uses_added_gpu_node_and_node_loss_consumes_no_retry(
    cluster, address_option, clip, clip_rows, tmp_path
):
    def find_trace_files(node):
        return list(tmp_path.glob(f"trace*.node-{get_raylet_pid(node)}"))

    first_node = cluster.add_node(num_cpus=1, num_gpus=1)
    output_directory = tmp_path / "out"
    videos = (
        shutil.copy(clip, tmp_path / "trace.mp4"),
        write_video(tmp_path / "trace-2.mp4", iter_numbered_frames(8)),
    )
    settings = {"shard__frames": 4, "shard__retries": 0, "workers__gpu_lanes": 1}
    with JobProcess(
        *videos, address_option, out=output_directory, setup_code=SKIP_GPU_CHECK_CODE, **settings
    ) as job:
        committed_shards = job.wait_for_shards(1)
        (model_process,) = find_descendants(get_raylet_pid(first_node), "ModelActor")
        model_process.suspend()  # Work must remain when the second node joins.
        try:
            second_node = cluster.add_node(num_cpus=1, num_gpus=1)
            job.wait_until(lambda: find_trace_files(second_node))
            assert len(find_descendants(get_raylet_pid(second_node), "ModelActor")) == 1
            assert not find_descendants(get_raylet_pid(cluster.head_node), "ModelActor")
        finally:
            cluster.remove_node(first_node, allow_graceful=False)
            with suppress(psutil.NoSuchProcess):
                model_process.kill()
        log = job.wait_for_exit(0)
        assert committed_shards.items() <= job.get_shard_versions().items()
    assert [line for line in log.splitlines() if re.search(r"\b(node|raylet)\b", line)] == [
        "A node was lost. Its frames are rescheduled on other nodes."
    ]
    assert_rows_match(read_rows_by_video(output_directory)["trace.mp4"], clip_rows)


def test_gpu_slot_count_is_limited_by_node_memory_and_gpus_option(
    cluster, address_option, clip, clip_rows, tmp_path
):
    settings = JobSettings.from_options(None, SMALL_VIEW_OVERRIDES)
    estimator = MemoryEstimator(find_model("rgbl"), settings, "cuda")
    span_bytes = estimator.estimate_span_bytes(VideoShape(*clip_rows[0].mask().shape, 12, 128))
    memory_bytes = int(2 * estimator.model_bytes + 3.5 * (estimator.slot_bytes + span_bytes))
    node = cluster.add_node(num_cpus=2, num_gpus=2, memory=memory_bytes)
    output_directory = tmp_path / "out"
    short_videos = [
        write_video(tmp_path / f"{index}.mp4", iter_numbered_frames(8)) for index in range(2)
    ]
    frame_directory = tmp_path / "growing"
    frame_directory.mkdir()
    for index, frame in enumerate(read_sample_frames(8)):
        size = (96, 54) if index < 4 else (192, 108)
        cv2.imwrite(frame_directory / f"{index:05d}.png", cv2.resize(frame, size))
    inputs = clip, *short_videos, frame_directory

    def count_actors():
        actor_types = ("ModelActor", "DecodeActor", "CrfActor")
        return [
            len(find_descendants(get_raylet_pid(node), actor_type)) for actor_type in actor_types
        ]

    with JobProcess(
        *inputs,
        address_option,
        "--gpus=1",
        out=output_directory,
        setup_code=SKIP_GPU_CHECK_CODE,
        shard__frames=8,
    ) as job:
        job.wait_until(lambda: count_actors() >= [2, 3, 3])
        job.wait_for_shards(2)
        model_count, *slot_counts = count_actors()
        assert model_count == 2
        assert max(slot_counts) <= 5  # Of 16 slots, 3 fit for the clip and 5 for a short video.
        log = job.wait_for_exit(0)
    assert log.count("torch cannot use the GPU") == log.count("Memory limits concurrency") == 1
    assert "retr" not in log
    rows = read_rows_by_video(output_directory)
    assert_rows_match(rows.pop("clip.mp4"), clip_rows)
    assert [row.width for row in rows.pop("growing")] == [96] * 4 + [192] * 4
    assert [len(video_rows) for video_rows in rows.values()] == [8, 8]


def test_training_report_queue_survives_node_loss_and_actor_crash(cluster, address_option, capsys):
    from uvos_stream.train.launch import _show_progress

    worker_node = cluster.add_node(num_cpus=1)
    with connect_cluster(cluster.address, minimal=True), _show_progress(3) as report_queue:
        assert report_queue.empty()
        (process,) = find_descendants(get_raylet_pid(cluster.head_node), "_QueueActor")
        cluster.remove_node(worker_node, allow_graceful=False)
        process.kill()
        report_queue.put((1, {"loss": 1}))
    assert "step 1 of 3" in capsys.readouterr().err


def test_unusable_gpu_logs_warning_and_falls_back_to_cpu(cluster, address_option, clip, tmp_path):
    cluster.add_node(num_cpus=0, num_gpus=1)
    with JobProcess(clip, address_option, "--end=0.2", out=tmp_path) as job:
        job.wait_until(lambda: find_descendants(get_raylet_pid(cluster.head_node), "ModelActor"))
        assert re.search(
            "torch cannot use the GPU of .*, so the model runs on its CPU: .", job.wait_for_exit(0)
        )


def test_job_warns_and_times_out_when_cluster_has_no_gpu(cluster, clip, tmp_path):
    variables = {"RAY_ADDRESS": cluster.address}
    log = run_job(
        clip,
        out=tmp_path,
        env=variables,
        setup_code=build_timeout_setup_code(6),
        device="cuda",
        expected_code=1,
    )
    assert re.search("Waiting for a free GPU.*has no GPU, and no autoscaler", log, re.DOTALL)


def test_job_rejects_input_path_missing_on_nodes(address_option, clip, tmp_path):
    # Each process has a different /proc/self/cwd, which simulates a separate disk on each node.
    log = run_job(
        "/proc/self/cwd/clip.mp4", address_option, out=tmp_path, cwd=clip.parent, expected_code=2
    )
    assert "cannot access /proc/self/cwd/clip.mp4" in log


def test_job_survives_bucket_outage(address_option, minio, bucket, clip, clip_rows):
    # The cluster started before the credentials were set, so its decoders need the driver's.
    minio.upload_file(clip, f"{bucket}/in/clip.mp4")
    with JobProcess(
        f"{bucket}/in", address_option, out=f"{bucket}/out", shard__frames=8, workers__hang_s=3
    ) as job:
        job.wait_for_shards(1)
        minio.stop_process()
        try:
            time.sleep(8)
            assert job.process.poll() is None
        finally:
            minio.start_process()
        assert minio.env["AWS_SECRET_ACCESS_KEY"] not in job.wait_for_exit(0)
    assert_rows_match(read_rows_by_video(f"{bucket}/out")["clip.mp4"], clip_rows)


def test_concurrent_job_with_different_settings_is_rejected(address_option, clip, tmp_path):
    with (
        JobProcess(clip, address_option, "--end=1", out=tmp_path) as first_job,
        JobProcess(clip, address_option, "--start=10", out=tmp_path) as second_job,
    ):
        first_job.wait_for_exit(0, 2)
        second_job.wait_for_exit(0, 2)
        assert {first_job.process.returncode, second_job.process.returncode} == {0, 2}
    frames = [row.frame for row in read_rows_by_video(tmp_path)["clip.mp4"]]
    assert frames == list(range(120, 128) if first_job.process.returncode else range(12))
