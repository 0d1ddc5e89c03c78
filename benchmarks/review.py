"""Benchmarks of `uvos view` in Chromium. The masks are synthetic, so no model is needed.

python -m benchmarks.review browse   time from launch to the first thumbnail, with 10,000 videos
python -m benchmarks.review watch    seek latency and playback rate in one hour of 1080p video
"""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from urllib.parse import quote

import av
import click
import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.answers import create_blob_mask, write_file, write_synthetic_table
from benchmarks.harness import SIZE_1080P
from tests.browser import CHROMIUM_FLAGS, find_chromium
from tests.clips import read_sample_frames, write_video
from tests.review.helpers import run_review_server
from tests.tables import METADATA, create_mask_row, write_video_record
from uvos_stream.masks import records
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.writer import encode_rows
from uvos_stream.video.fingerprint import compute_fingerprint
from uvos_stream.video.inputs import find_source

FRAME_RATE = 30
LOOP_FRAMES = 250
SHARD_FRAMES = 1024
MEASURE_SEEK_MS_SCRIPT = """(fraction) => new Promise((resolve) => {
  const startTime = performance.now();
  const bounds = timeline.getBoundingClientRect();
  const observer = new MutationObserver(() => resolve(performance.now() - startTime));
  observer.observe(clock, { childList: true });
  timeline.onpointermove({ buttons: 1, offsetX: fraction * bounds.width });
})"""
MEASURE_PLAYBACK_FPS_SCRIPT = """() => new Promise((resolve) => {
  const clockValues = new Set();
  const observer = new MutationObserver(() => clockValues.add(clock.textContent));
  observer.observe(clock, { childList: true });
  play.click();
  setTimeout(() => clockValues.clear(), 1000);
  setTimeout(() => resolve(clockValues.size / 10), 11000);
})"""


@click.group(help=__doc__.replace("\n\n", "\n\n\b\n"))
@click.pass_context
def main(context):
    playwright = context.with_resource(sync_playwright())
    browser = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
    directory = Path(context.with_resource(tempfile.TemporaryDirectory()))
    context.obj = directory, browser.new_page(viewport={"width": 1440, "height": 900})


@main.command("browse")
@click.option("--videos", "video_count", default=10_000, show_default=True)
@click.option("--frames", "frame_count", default=1000, show_default=True, help="Frames per video.")
@click.pass_obj
def benchmark_video_list(resources, video_count, frame_count):
    directory, page = resources
    get_video_name = f"{directory}/{{:07d}}.mp4".format
    write_video(get_video_name(0), read_sample_frames(100, 480, 854) * (frame_count // 100))
    for index in range(1, video_count):
        os.link(get_video_name(0), get_video_name(index))
    write_synthetic_table(
        str(directory / "out"),
        get_video_name,
        video_count,
        frame_count,
        SHARD_FRAMES,
        compute_fingerprint(find_source(get_video_name(0))),
    )
    start_time = time.perf_counter()
    with run_review_server(directory / "out") as server:
        page.goto(server.url)
        page.wait_for_selector(".card img")
        print(f"first thumbnail {time.perf_counter() - start_time:.1f} s (target 3)")
        page.wait_for_selector("#count:has-text('sorted by doubt')", timeout=600_000)
        print(f"sorted by doubt {time.perf_counter() - start_time:.1f} s")


def write_one_hour_video(directory, keyframe_interval):
    """Write one hour of 1080p video by looping part of the sample clip, and return its path."""
    options = {"g": str(keyframe_interval), "sc_threshold": "0", "crf": "23"}
    loop_path = write_video(
        directory / "loop.mp4",
        read_sample_frames(LOOP_FRAMES, *SIZE_1080P[::-1]),
        frame_rate=FRAME_RATE,
        options=options,
    )
    with (
        av.open(str(loop_path)) as reader,
        av.open(str(path := directory / "hour.mp4"), "w") as writer,
    ):
        output_stream = writer.add_stream_from_template(input_stream := reader.streams.video[0])
        packets = [packet for packet in reader.demux(video=0) if packet.size]
        for repeat_index in range(3600 * FRAME_RATE // LOOP_FRAMES):
            for packet in packets:
                output_packet = av.Packet(bytes(packet))
                offset = repeat_index * input_stream.duration
                output_packet.pts = packet.pts + offset
                output_packet.dts = packet.dts + offset
                output_packet.time_base = packet.time_base
                output_packet.is_keyframe = packet.is_keyframe
                output_packet.stream = output_stream
                writer.mux(output_packet)
    return str(path)


@main.command("watch")
@click.option(
    "--keyframes",
    "keyframe_interval",
    default=50,
    show_default=True,
    help="The H.264 keyframe interval, in frames.",
)
@click.pass_obj
def benchmark_playback(resources, keyframe_interval):
    directory, page = resources
    video = write_one_hour_video(directory, keyframe_interval)
    table_uri = str(directory / "out")
    frame_count = 3600 * FRAME_RATE
    templates = [
        create_mask_row(video, 1, create_blob_mask(10 * step, *SIZE_1080P[::-1]))
        for step in range(10)
    ]
    shard_starts = tuple(range(0, frame_count, SHARD_FRAMES))
    for first_frame in shard_starts:
        frame_indices = range(first_frame, min(first_frame + SHARD_FRAMES, frame_count))
        rows = [
            replace(templates[index // 30 % 10], frame=index, pts=index, time_s=index / FRAME_RATE)
            for index in frame_indices
        ]
        write_file(get_shard_uri(table_uri, video, first_frame), encode_rows(rows, METADATA))
    plan = records.ShardPlan(
        "",
        compute_fingerprint(find_source(video)),
        (*shard_starts, frame_count),
        shard_starts,
        3600,
    )
    write_video_record(table_uri, records.VideoRecord(video, video, None, "done", plan=plan))
    with run_review_server(table_uri) as server:
        page.goto(server.url)
        page.wait_for_selector("#count:has-text('sorted by doubt')")
        page.wait_for_selector(".card img")
        start_time = time.perf_counter()
        page.goto(f"{server.url}/#v={quote(video)}")
        page.wait_for_selector("#clock:has-text('frame')")
        print(f"opening the video: {time.perf_counter() - start_time:.1f} s")
        seek_times_s = []
        for fraction in np.random.default_rng(0).uniform(0.05, 0.95, 20):
            page.wait_for_timeout(400)
            seek_times_s.append(page.evaluate(MEASURE_SEEK_MS_SCRIPT, fraction) / 1000)
        print(
            f"seek: median {median(seek_times_s):.2f} s, max {max(seek_times_s):.2f} s (target 0.5)"
        )
        print(
            f"playback: {page.evaluate(MEASURE_PLAYBACK_FPS_SCRIPT):.1f} frames/s displayed, "
            f"of {FRAME_RATE}"
        )


if __name__ == "__main__":
    main()
