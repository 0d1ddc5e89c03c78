"""Batch job throughput, network traffic and memory: `python -m benchmarks.jobs [NAME]...`.

Each time covers the whole command, including start-up. The targets apply at `--size 1`. At smaller
sizes, start-up is a larger fraction of the time.
"""

import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click
import cv2
import pyarrow as pa

from benchmarks.harness import RESOLUTIONS, SIZE_4K, JobHarness, time_command
from benchmarks.interfaces import ITER_ROWS_SCRIPT, SHORT_CLIP_FRAMES
from benchmarks.replay import create_replay_actor_class
from tests.clips import SAMPLE_CLIP
from tests.servers import fetch_url
from uvos_stream.actors import worker_slots
from uvos_stream.actors.cluster import connect_cluster, count_usable_cores
from uvos_stream.batch import segment
from uvos_stream.job.decode_stage import open_video
from uvos_stream.job.in_process import InProcessPipeline
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model
from uvos_stream.models.load import prepare_model
from uvos_stream.video.inputs import find_source


def benchmark_first_row(harness):
    job = harness.run_job(SAMPLE_CLIP)
    cpu_s = harness.measure_stages(SAMPLE_CLIP)[0].sum()
    yield "sample clip: time to first row", f"{job.first_row_s:.1f} s", "under 8 s"
    yield "  whole command; its stages on one core", f"{job.elapsed_s:.1f} s; {cpu_s:.1f} s", ""


def benchmark_short_clip(harness):
    video = harness.create_sample_clip(SHORT_CLIP_FRAMES)
    job_s = median(harness.run_job(video).elapsed_s for _ in range(3))
    iter_rows_s = median(
        time_command(sys.executable, "-c", ITER_ROWS_SCRIPT, video) for _ in range(3)
    )
    label = f"{SHORT_CLIP_FRAMES} frames: {job_s:.1f} s vs. iter_rows"
    yield label, f"{job_s / iter_rows_s:.2f}x", "at most 2x"


def benchmark_parallel_efficiency(harness):
    clips = harness.clip_paths or [
        harness.create_sample_clip(70, start_frame=start) for start in range(0, 280, 70)
    ]
    clips = clips[: harness.scale_count(60)]
    repeat_count = max(1, harness.scale_count(60) // len(clips))
    cpu_s = repeat_count * harness.measure_stages(harness.copy_clips(clips, len(clips)))[0].sum()
    input_directory = harness.copy_clips(clips, repeat_count * len(clips))
    core_count = count_usable_cores()
    job = harness.run_job(input_directory)
    single_core_job = harness.run_job(input_directory, core_count=1)
    label = f"{repeat_count * len(clips)} clips in {job.elapsed_s:.1f} s"
    yield f"{label}: efficiency", f"{cpu_s / core_count / job.elapsed_s:.0%}", "at least 85%"
    yield (
        f"  {core_count} cores vs. one",
        f"{single_core_job.elapsed_s / job.elapsed_s:.2f}x",
        "2: at least 1.8x",
    )


def benchmark_stages(harness):
    clips = (harness.clip_paths or [SAMPLE_CLIP])[: harness.scale_count(20)]
    post_decode_cpu_s = {}
    for name, size in RESOLUTIONS.items():
        resized_clips = [harness.resize_clip(clip, size, 48) for clip in clips]
        stage_cpu_s, frame_count = harness.measure_stages(
            harness.copy_clips(resized_clips, len(resized_clips))
        )
        value = "; ".join(f"{1000 * cpu_s / frame_count:.1f}" for cpu_s in stage_cpu_s)
        yield f"{name}, ms/frame: decode; model; CRF", value, ""
        post_decode_cpu_s[name] = stage_cpu_s[1:].sum()
    ratio = post_decode_cpu_s["480p"] / post_decode_cpu_s["1080p"]
    yield "1080p vs. 480p, excluding decoding", f"{ratio:.0%}", "at least 70%"


def benchmark_driver(harness):
    """Measure the driver's CPU time on hours of video, with model actors that replay real rows."""
    settings = JobSettings.from_options(None, {}, preset=harness.preset)
    model = find_model(settings.model)
    chunks = []
    video = open_video(find_source(harness.create_sample_clip(280)), model, settings)
    for chunk in InProcessPipeline(video, model, settings, thread_count=1).iter_joined_rows():
        chunks.append(chunk)
        if chunk.stop == video.blocks[0].stop:
            break
    rows = pa.concat_batches([chunk.rows for chunk in chunks])
    actor_class = create_replay_actor_class(rows, chunks[-1].states[1].closing)
    # One hour of video, which the job indexes but never decodes.
    long_video = harness.loop_clip(harness.create_sample_clip(240, (112, 64)), 360)
    with (
        connect_cluster(minimal=True),
        patch.object(worker_slots, "ModelActor", actor_class),
        harness.serve_bucket(),
    ):
        for storage_name, output_uri in (
            ("disk", harness.directory / "replayed"),
            ("S3", "s3://footage/replayed"),
        ):
            input_directory = harness.copy_clips([long_video], harness.scale_count(10))
            start_time = time.process_time()
            frame_count = segment(input_directory, output_uri, preset=harness.preset).frames
            fps = frame_count / (time.process_time() - start_time)
            label = (
                f"driver, {frame_count:,} rows of {rows.nbytes / len(rows) / 1e3:.1f} kB "
                f"to {storage_name}"
            )
            yield label, f"{fps:,.0f} frames/s", "at least 20,000"


def benchmark_decode_overhead(harness):
    counts_path = harness.directory / "decoded"

    def install_frame_counter():
        from uvos_stream.video.reader import VideoReader

        def close(reader, original_close=VideoReader.close):
            with counts_path.open("a") as file:
                print(reader.decoded_frame_count, file=file)
            original_close(reader)

        VideoReader.close = close

    runtime_env = {"worker_process_setup_hook": install_frame_counter}
    with connect_cluster(minimal=True, num_cpus=8, runtime_env=runtime_env):
        frame_count = segment(
            harness.create_sample_clip(280), harness.directory / "masks", preset=harness.preset
        ).frames
    ratio = sum(map(int, counts_path.read_text().split())) / frame_count
    yield f"frames decoded, of {frame_count} on 8 worker slots", f"{ratio:.2f}x", "at most 1.5x"


def benchmark_memory(harness):
    repeat_count = harness.scale_count(10)
    short_job, long_job = (
        harness.run_job(
            harness.loop_clip(harness.create_sample_clip(280), loop_count), measure_memory=True
        )
        for loop_count in (repeat_count, 10 * repeat_count)
    )
    uhd_job = harness.run_job(
        harness.loop_clip(harness.create_sample_clip(48, SIZE_4K), 6), measure_memory=True
    )
    for label, job, target in (("480p", long_job, "under 4 GB"), ("4K", uhd_job, "under 6 GB")):
        yield f"peak memory at {label}: PSS; RSS", f"{job.pss_gb:.2f}; {job.rss_gb:.2f} GB", target
    label = f"  {2800 * repeat_count:,} frames vs. {280 * repeat_count:,}"
    yield label, f"{long_job.pss_gb / short_job.pss_gb - 1:+.0%}", "within 10%"


def benchmark_many_clips(harness):
    repeat_count = harness.scale_count(40)
    clips = [harness.create_sample_clip(10, start_frame=start) for start in range(0, 250, 10)]
    multi_clip_job = harness.run_job(harness.copy_clips(clips, 25 * repeat_count))
    single_clip_job = harness.run_job(
        harness.loop_clip(harness.create_sample_clip(250), repeat_count)
    )
    label = f"{25 * repeat_count:,} clips of 10 frames vs. one clip"
    yield label, f"{single_clip_job.elapsed_s / multi_clip_job.elapsed_s:.0%}", "at least 70%"


def benchmark_frame_sampling(harness):
    video = harness.loop_clip(
        harness.create_sample_clip(280), repeat_count := harness.scale_count(40)
    )
    speedup = harness.run_job(video).elapsed_s / harness.run_job(video, "--fps", "2").elapsed_s
    yield f"--fps 2 vs. all {280 * repeat_count:,} frames", f"{speedup:.1f}x", "at least 3x"


def benchmark_bucket_traffic(harness):
    video = harness.loop_clip(
        harness.create_sample_clip(280), repeat_count := harness.scale_count(20)
    )
    with harness.serve_bucket() as server:
        harness.run_job(server.upload_file(video, "s3://footage/long.mp4"))
        time.sleep(11)  # MinIO refreshes its metrics every 10 s.
        metrics = fetch_url(f"{server.url}/minio/v2/metrics/cluster")
    sent_bytes = float(
        re.search(r"^minio_s3_traffic_sent_bytes\S* (\S+)", metrics, re.MULTILINE)[1]
    )
    label = f"bytes from the bucket, MP4 of {280 * repeat_count:,} frames"
    yield label, f"{sent_bytes / video.stat().st_size:.2f}x", "at most 1.3x"


def benchmark_listing(harness):
    object_count = harness.scale_count(100_000)
    with harness.serve_bucket() as server, ThreadPoolExecutor(8) as pool:
        keys = (f"{index // 1000}/{index}.mp4" for index in range(object_count))
        put_object = server.client.put_object
        list(pool.map(lambda key: put_object(Bucket="footage", Key=key, Body=b"x"), keys))
        job = harness.run_job("s3://footage", "--dry-run", measure_memory=True)
    value = f"{job.elapsed_s:.1f} s; {job.rss_gb:.2f} GB"
    yield f"--dry-run over {object_count:,} objects", value, "100,000: 60 s; 1 GB"


BENCHMARKS = {
    "sample": benchmark_first_row,
    "short": benchmark_short_clip,
    "efficiency": benchmark_parallel_efficiency,
    "stages": benchmark_stages,
    "driver": benchmark_driver,
    "decoded": benchmark_decode_overhead,
    "memory": benchmark_memory,
    "clips": benchmark_many_clips,
    "fps": benchmark_frame_sampling,
    "fetched": benchmark_bucket_traffic,
    "listing": benchmark_listing,
}
"""By command-line name. Each yields a label, a measured value and a target for every line."""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option(
    "--size", "scale", default=0.1, show_default=True, help="The fraction of the full workload."
)
@click.option("--preset", default="balanced", show_default=True)
@click.option(
    "--clips",
    "clip_directory",
    type=Path,
    help="A directory of MP4 files for `efficiency` and `stages`.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    help="Override a setting in the benchmarks that run `uvos segment`.",
)
def main(names, scale, preset, clip_directory, assignments):
    cv2.setNumThreads(1)
    settings = JobSettings.from_options(None, {}, preset=preset)
    prepare_model(find_model(settings.model), settings)
    with tempfile.TemporaryDirectory() as directory:
        harness = JobHarness(
            Path(directory), scale, preset, clip_directory and sorted(clip_directory.glob("*.mp4"))
        )
        harness.run_job = partial(
            harness.run_job, *(f"--set={assignment}" for assignment in assignments)
        )
        for name in names or ("sample", "efficiency"):
            for label, value, target in BENCHMARKS[name](harness):
                print(f"{label:<48} {value:>18}   {target}", flush=True)


if __name__ == "__main__":
    main()
