"""Query and export benchmarks. The masks are synthetic, so no model is needed.

python -m benchmarks.answers query     query 10 million rows in 10,000 videos
python -m benchmarks.answers compact   compact one hour of a live recording from 720 files
python -m benchmarks.answers overlay   overlay speed vs. re-encode and cutout, at 480p, 1080p, 4K
python -m benchmarks.answers cutout    alpha error vs. that of the binary mask, at 1080p
python -m benchmarks.answers edge DIR  the same on the ground truth of Rhemann et al. (2009)
python -m benchmarks.answers report    load a report of 1,000 videos in Chromium
"""

import os
import subprocess
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import av
import click
import cv2
import numpy as np

from benchmarks.harness import (
    RESOLUTIONS,
    SIZE_1080P,
    UVOS_COMMAND,
    JobHarness,
    time_call,
    time_command,
)
from tests.browser import find_chromium
from tests.clips import read_sample_frames, write_video
from tests.tables import METADATA, create_mask_row, write_video_masks, write_video_record
from uvos_stream.export.matte import AlphaMatter
from uvos_stream.export.run import export
from uvos_stream.export.video_writer import H264
from uvos_stream.masks import records
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.statistics import backfill_statistics
from uvos_stream.masks.writer import encode_rows
from uvos_stream.structures import compute_iou
from uvos_stream.video.fingerprint import Fingerprint


@click.group(help=__doc__.replace("\n\n", "\n\n\b\n"))
@click.pass_context
def main(context):
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))


def measure_median_time(*command):
    """Return the median wall time, in seconds, of three runs of `command`."""
    return median(time_command(*command) for _ in range(3))


def create_blob_mask(frame_index, height, width, error_px=0.0):
    """Return a bool mask (`height`, `width`) of a moving five-lobed shape on 10% of the frame.

    `error_px` is the amplitude of a sinusoidal error that is added to the contour.
    """
    angles = np.linspace(0, 2 * np.pi, 720)
    radii = height * (0.23 + 0.05 * np.sin(5 * angles)) + error_px * np.sin(
        23 * angles + 2 * frame_index
    )
    x = width * (0.5 + 0.2 * np.sin(frame_index / 40)) + radii * np.cos(angles)
    contour = np.stack([x, height / 2 + radii * np.sin(angles)], 1).round().astype(np.int32)
    return cv2.fillPoly(np.zeros((height, width), np.uint8), [contour], 1).view(bool)


def write_file(path, data):
    """Write `data` to `path`, without the fsync that a job performs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def create_synthetic_rows(video, frame_count):
    templates = [
        create_mask_row(video, 0, create_blob_mask(10 * step, 480, 854, step / 9))
        for step in range(40)
    ]
    return [
        replace(templates[index % 40], frame=index, pts=index, time_s=index / 24)
        for index in range(frame_count)
    ]


def write_synthetic_table(
    table_uri, get_video_name, video_count, frame_count, shard_frames, fingerprint=None
):
    """Write a table of `video_count` videos, and return the CPU seconds spent on its statistics.

    `get_video_name` maps an index to a video's name. All names must have the same length.
    """
    rows = create_synthetic_rows(get_video_name(0), frame_count)
    shards = {
        start: encode_rows(rows[start : start + shard_frames], METADATA)
        for start in range(0, frame_count, shard_frames)
    }
    plan = records.ShardPlan(
        "",
        fingerprint or Fingerprint(1, 1, "0" * 32, "0" * 16),
        (*shards, frame_count),
        (*shards,),
        frame_count / 24,
    )
    record = records.VideoRecord(get_video_name(0), get_video_name(0), None, "done", plan=plan)
    write_video_record(table_uri, record)
    for video in map(get_video_name, range(video_count)):
        for first_frame, data in shards.items():
            # Parquet stores a name this short uncompressed, so it can be replaced in the bytes.
            write_file(
                get_shard_uri(table_uri, video, first_frame),
                data.replace(get_video_name(0).encode(), video.encode()),
            )
        write_file(
            records.get_record_uri(table_uri, video),
            records.encode_record(replace(record, video=video, uri=video)),
        )
    start_time = time.process_time()
    assert backfill_statistics(table_uri) == (video_count, [])
    return time.process_time() - start_time


@main.command("query")
@click.option("--videos", "video_count", default=10_000, show_default=True)
@click.option("--frames", "frame_count", default=1000, show_default=True, help="Frames per video.")
@click.option(
    "--shard", "shard_frames", default=1024, show_default=True, help="Rows per file, as in a job."
)
@click.pass_obj
def benchmark_query(directory, video_count, frame_count, shard_frames):
    """Time `uvos query` end to end, with the files in the page cache."""
    table_uri = str(directory)
    get_video_name = "/footage/{:07d}.mp4".format
    statistics_cpu_s = write_synthetic_table(
        table_uri, get_video_name, video_count, frame_count, shard_frames
    )
    command = *UVOS_COMMAND, "query", table_uri, "--format", "csv"
    video_sql = f"SELECT * FROM masks WHERE video = '{get_video_name(video_count // 2)}'"
    assert subprocess.check_output([*command, video_sql]).count(b"\n") == frame_count + 1
    print(f"{video_count * frame_count:,} rows in {video_count:,} videos")
    print(
        f"{'computing statistics':22} "
        f"{statistics_cpu_s / video_count / frame_count * 1e6:6.2f} µs/row  under 10"
    )
    for label, target, sql in [
        ("all of `videos`", "under 1 s", "SELECT * FROM videos"),
        ("all of `subjects`", "", "SELECT * FROM subjects"),
        ("filter on area", "under 1.5 s", "SELECT count(*) FROM masks WHERE area > 39000"),
        ("rows of one video", "under 2 s", video_sql),
    ]:
        print(f"{label:22} {measure_median_time(*command, sql):6.2f} s  {target}")


@main.command("compact")
@click.pass_obj
def benchmark_compaction(directory):
    """Time `uvos compact` end to end, on a recording at 24 frames/s with one file every 5 s."""
    table_uri = str(directory)
    video = "live://door/20300101T000000Z-0123abcd"
    rows = create_synthetic_rows(video, 24 * 3600)
    start_time = datetime(2030, 1, 1, tzinfo=UTC)
    for first_frame in range(0, len(rows), 120):
        shard_rows = rows[first_frame : first_frame + 120]
        timestamps = [start_time + timedelta(seconds=row.time_s) for row in shard_rows]
        write_file(
            get_shard_uri(table_uri, video, first_frame),
            encode_rows(shard_rows, METADATA, timestamps),
        )
    elapsed_s = time_command(*UVOS_COMMAND, "compact", table_uri)
    [merged_path] = directory.glob("v-*/*")
    print(f"{elapsed_s:.1f} s, to one file of {merged_path.stat().st_size / 1e6:.0f} MB")


def reencode_video(source_path, output_path):
    with (
        av.open(str(source_path)) as reader,
        av.open(str(output_path), "w", container_options=H264.container_options) as writer,
    ):
        output_stream = writer.add_stream(H264.codec, 24, H264.options)
        input_stream = reader.streams.video[0]
        encoder = output_stream.cctx
        decoder = input_stream.cctx
        encoder.width, encoder.height = decoder.width, decoder.height
        encoder.thread_type = "AUTO"
        for frame in reader.decode(input_stream):
            frame.pict_type = 0
            writer.mux(output_stream.encode(frame))
        writer.mux(output_stream.encode(None))


@main.command("overlay")
@click.option(
    "--frames",
    "max_frame_count",
    default=240,
    show_default=True,
    help="Frames at 480p. 1080p uses half as many, and 4K a quarter.",
)
@click.pass_obj
def benchmark_overlay(directory, max_frame_count):
    """Measure the export throughput for one video, in frames/s, excluding start-up."""
    for index, (label, size) in enumerate(RESOLUTIONS.items()):
        source_path = JobHarness(directory).create_sample_clip(max_frame_count >> index, size)
        frame_count = len(
            write_video_masks(directory / label, source_path, create_blob_mask, shard_frames=1000)
        )
        reencode_fps = frame_count / time_call(reencode_video, source_path, directory / "plain.mp4")
        overlay_fps = frame_count / time_call(
            export, directory / label, "overlay", directory / f"{label}-to"
        )
        print(
            f"{label:6}{overlay_fps:7.1f} vs. {reencode_fps:6.1f} for a re-encode: "
            f"{overlay_fps / reencode_fps:.0%}, at least 70%"
        )
        cutout_fps = frame_count / time_call(
            export, directory / label, "cutout", directory / f"{label}-cut"
        )
        print(
            f"      {cutout_fps:7.1f} for a cutout: "
            f"{overlay_fps / cutout_fps:.2f} times as long, at most 1.5"
        )


@main.command("cutout")
@click.option("--frames", "frame_count", default=6, show_default=True)
@click.pass_obj
def benchmark_cutout(directory, frame_count):
    """Measure the alpha error on a synthetic composite, after H.264 and then ProRes encoding.

    The composite is a tinted region of the sample clip over another region of it.
    """
    shape = SIZE_1080P[::-1]
    background = read_sample_frames(1, *shape)[0]
    foreground = np.flip(background, (0, 1)) * (0.7, 0.5, 0.3) + (70, 20, 0)
    print("edge blur    mask error  alpha / binary mask error (at most 0.5)  IoU (above 0.93)")
    for sigma in (2, 5):
        gt_alphas = [
            cv2.GaussianBlur(np.float32(create_blob_mask(index, *shape)), (0, 0), sigma)
            for index in range(frame_count)
        ]
        frames = (
            np.uint8(background + alpha[..., None] * (foreground - background))
            for alpha in gt_alphas
        )
        source_path = write_video(directory / f"{sigma}.mp4", frames)
        for error_px in (0, 4):
            table_path = directory / f"{sigma}-{error_px}"
            rows = write_video_masks(
                table_path,
                source_path,
                lambda *arguments, error_px=error_px: create_blob_mask(*arguments, error_px),
            )
            with av.open(str(export(table_path, "cutout", f"{table_path}-to").path)) as container:
                alphas = [
                    frame.to_ndarray(format="rgba")[..., 3] / 255
                    for frame in container.decode(video=0)
                ]
            masks = [row.mask() for row in rows]
            error_ratio = (
                np.abs(np.subtract(alphas, gt_alphas)).sum()
                / np.abs(np.subtract(masks, gt_alphas)).sum()
            )
            iou = np.mean(
                [compute_iou(alpha > 0.5, mask) for alpha, mask in zip(alphas, masks, strict=True)]
            )
            print(f"{sigma:6} px {error_px:10} px {error_ratio:26.2f} {iou:31.3f}")


@main.command("edge")
@click.argument("alphas", type=click.Path(exists=True, path_type=Path))
def benchmark_matting(alphas):
    """Measure the alpha error on ALPHAS/input_training_lowres and ALPHAS/gt_training_lowres."""
    for name, sigma in (("ground truth >= 0.5", 0.1), ("smoothed by 4 px", 4)):
        errors = []
        for path in sorted((alphas / "gt_training_lowres").glob("*.png")):
            gt_alpha = cv2.imread(path, cv2.IMREAD_GRAYSCALE) / np.float32(255)
            image = cv2.imread(alphas / "input_training_lowres" / path.name, cv2.IMREAD_COLOR_RGB)
            mask = cv2.GaussianBlur(gt_alpha, (0, 0), sigma) >= 0.5
            box, _, cropped_alpha = AlphaMatter().extract_foreground(cv2.split(image), mask)
            alpha = np.zeros_like(gt_alpha)
            alpha[box] = cropped_alpha
            errors.append([np.abs(estimate - gt_alpha).sum() / 1000 for estimate in (mask, alpha)])
        mask_error, alpha_error = np.mean(errors, 0)
        print(
            f"mask: {name:24} SAD in thousands: binary {mask_error:.2f}, cutout {alpha_error:.2f}"
        )


@main.command("report")
@click.option("--videos", "video_count", default=1000, show_default=True)
@click.pass_obj
def benchmark_report(directory, video_count):
    """Time the report export, and Chromium from launch to a screenshot of the loaded page."""
    table_uri = str(directory / "out")
    source_path = directory / "0.mp4"
    rows = write_video_masks(
        table_uri,
        write_video(source_path, read_sample_frames(200, 216, 384)),
        create_blob_mask,
        shard_frames=1000,
    )
    record = records.read_record(table_uri, str(source_path))
    for video in (str(directory / f"{index}.mp4") for index in range(1, video_count)):
        os.link(source_path, video)
        write_file(
            get_shard_uri(table_uri, video, 0),
            encode_rows([replace(row, video=video) for row in rows], METADATA),
        )
        write_file(
            records.get_record_uri(table_uri, video),
            records.encode_record(replace(record, video=video, uri=video)),
        )
    report_path = directory / "report.html"
    export_s = time_call(export, table_uri, "report", report_path)
    print(
        f"{video_count:,} videos: {report_path.stat().st_size / 1e6:.1f} MB, "
        f"exported in {export_s:.1f} s"
    )
    command = [find_chromium(), "--headless", "--no-sandbox", "--window-size=1280,900"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [
        f"--user-data-dir={directory / 'profile'}",
        f"--screenshot={directory / 'page.png'}",
    ]
    print(
        f"Chromium, report      {measure_median_time(*command, report_path.as_uri()):5.2f} s"
        "  under 3 s"
    )
    print(f"Chromium, blank page  {measure_median_time(*command, 'about:blank'):5.2f} s")


if __name__ == "__main__":
    main()
