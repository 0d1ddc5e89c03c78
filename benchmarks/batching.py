"""Batch sizes in the torch runtime: `python -m benchmarks.batching VIDEO...`.

The videos are decoded first, and then tracked by as many worker slots as share one model actor on a
GPU. Without a GPU the batch sizes are the same, but the throughput is not representative.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import click
import cv2
import numpy as np

from tests.clips import open_reader
from uvos_stream.config import parse_overrides
from uvos_stream.job.settings import JobSettings
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.models.file import find_model
from uvos_stream.models.gpu import TorchRuntime
from uvos_stream.models.load import resolve_device


@click.command(help=__doc__)
@click.argument("videos", nargs=-1, required=True)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE")
def main(videos, assignments):
    cv2.setNumThreads(1)
    settings = JobSettings.from_options(None, parse_overrides(assignments))
    model = find_model(settings.model)
    device = resolve_device(settings.device)
    runtime = TorchRuntime(model, device, 1)
    batch_sizes = []
    runtime.encoder.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))

    def prepare_video(video):
        """Return a tracker for `video`, and its decoded frames."""
        with open_reader(video) as reader:
            schedule = LookSchedule(model, settings, reader.frame_rate)
            frame_count = len(reader)
            frames = list(schedule.read(reader, 0, frame_count))
        return BatchTracker(runtime, schedule, 0, frame_count, frame_count), frames

    def run_tracker(tracker, frames):
        return len(tracker.push(frames) + tracker.finish())

    trackers, frames_by_video = zip(*map(prepare_video, videos), strict=True)
    slot_count = settings.workers.gpu_lanes // settings.workers.gpu_models
    start_time = time.perf_counter()
    with ThreadPoolExecutor(slot_count) as pool:
        frame_count = sum(pool.map(run_tracker, trackers, frames_by_video))
    print(
        f"{frame_count / (time.perf_counter() - start_time):.1f} frames/s on {device}, "
        f"with {slot_count} worker slots"
    )
    print(f"Mean encoder batch size: {np.mean(batch_sizes):.1f} (target 16)")
    print(f"Mean weighted by views: {np.average(batch_sizes, weights=batch_sizes):.1f}")


if __name__ == "__main__":
    main()
