"""CPU cost of an empty, noisy fixed camera at 720p: `python -m benchmarks.quiet FOOTAGE`.

The cost is the CPU time of `iter_rows` on one thread, after loading, divided by that of decoding.
A second clip measures recall on a pedestrian who repeatedly appears for half a second.
"""

import tempfile
import time
from pathlib import Path

import av
import click
import cv2
import numpy as np

from benchmarks.subjects.clips import ClipCatalogue
from tests.clips import read_first_frames, write_video
from tests.trackers import composite_scene
from uvos_stream import iter_rows
from uvos_stream.structures import BoxXYXY, compute_iou, resize_image

FRAME_RATE = 24
DURATION_S = 24
VISIT_FRAMES = 12
VISIT_START_FRAMES = range(20, 400, 49)
"""The visits start at every offset from the detection keyframes, and cross block boundaries."""


def write_noisy_video(path, frames, noise_std):
    rng = np.random.default_rng(0)
    noise = rng.normal(0, noise_std, (2 * 720, 1280, 1)).astype(np.int16)
    noisy_frames = ((frame + noise[rng.integers(720) :][:720]).clip(0, 255) for frame in frames)
    options = {"crf": "23", "g": "48"}
    return write_video(
        path,
        (frame.astype(np.uint8) for frame in noisy_frames),
        frame_rate=FRAME_RATE,
        options=options,
    )


def measure_iteration_cpu_s(items):
    start_time = time.process_time()
    for _ in items:
        pass
    return time.process_time() - start_time


def load_pedestrian_cutout(footage_directory, height):
    """Return the person in DAVIS's `hike` as a uint8 RGBA image (`height`, W, 4)."""
    mask = ClipCatalogue(footage_directory, None, None).open_ground_truth("davis16", "hike")[0]
    frame = read_first_frames(footage_directory / "davis16/train/hike.mp4", 1)[0]
    cutout = BoxXYXY.from_mask(mask > 0).crop_image(np.dstack([frame, 255 * mask]))
    return resize_image(cutout, (height * cutout.shape[1] // len(cutout), height))


@click.command(help=__doc__)
@click.argument("footage", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--noise",
    "noise_std",
    default=4.0,
    show_default=True,
    help="The standard deviation of the noise, on a scale of 0 to 255.",
)
@click.option("--preset", default="balanced", show_default=True)
def main(footage, noise_std, preset):
    cv2.setNumThreads(1)
    background = read_first_frames(footage / "everyday/room.mp4", 1, 720, 1280)[0]
    with tempfile.TemporaryDirectory() as directory:
        empty_path = write_noisy_video(
            Path(directory) / "empty.mp4", [background] * FRAME_RATE * DURATION_S, noise_std
        )
        with av.open(str(empty_path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            decode_cpu_s = measure_iteration_cpu_s(container.decode(video=0))
        segment_cpu_s = measure_iteration_cpu_s(iter_rows(empty_path, preset=preset, threads=1))
        decode_ms_per_frame = 1000 * decode_cpu_s / FRAME_RATE / DURATION_S
        bitrate_mbps = empty_path.stat().st_size * 8e-6 / DURATION_S
        print(
            f"{segment_cpu_s / decode_cpu_s:.1f}x decoding (target 4): "
            f"{decode_ms_per_frame:.1f} ms, at {bitrate_mbps:.1f} Mbit/s"
        )

        trajectory = [((400 + 14 * index, 300),) for index in range(VISIT_FRAMES)]
        visit_frames, gt_id_maps = composite_scene(
            trajectory, [load_pedestrian_cutout(footage, 200)], background
        )
        frames = [background] * (VISIT_START_FRAMES[-1] + 2 * VISIT_FRAMES)
        for start in VISIT_START_FRAMES:
            frames[start : start + VISIT_FRAMES] = visit_frames
        visits_path = write_noisy_video(Path(directory) / "visited.mp4", frames, noise_std)
        rows = list(iter_rows(visits_path, preset=preset))
    detection_counts = [
        sum(
            compute_iou(rows[start + offset].mask(), gt_id_maps[offset] > 0) > 0.5
            for offset in range(VISIT_FRAMES)
        )
        for start in VISIT_START_FRAMES
    ]
    false_positive_count = sum(bool(row.area) for row in rows if frames[row.frame] is background)
    print(
        f"Frames detected, of {VISIT_FRAMES} in each visit: {detection_counts}. "
        f"Empty frames with a mask: {false_positive_count}."
    )


if __name__ == "__main__":
    main()
